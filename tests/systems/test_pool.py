"""The threads of a library without OpenMP. pool.c has the scenarios."""

from pathlib import Path

import pytest
import torch
from machines import needs, needs_zig, run, zig_cc

import roulade

SOURCE = Path(__file__).with_name("pool.c")
EVERYWHERE = ["share", "at-once", "reserve", "unload", "exit"]


def doubling(system):
    options = {"threads": 3, "system": system, "target": "x86-64-v2"}
    model = roulade.compile(lambda x: x * 2, (torch.ones(1 << 18),), **options)
    assert model.description["threads"] == 3
    return model


@pytest.fixture(scope="module", params=["linux", pytest.param("android", marks=needs_zig)])
def linux(request, tmp_path_factory):
    """Android's archive runs here too, since it needs nothing in which the C libraries differ."""
    folder = tmp_path_factory.mktemp(request.param)
    doubling(request.param).export(folder / "net.a", static=True)
    shared = "cc", "-shared", "-fPIC", "-I."
    run(folder, *shared, "-Wl,-u,net_run", "net.a", "-lm", "-o", "net.so")
    run(folder, *shared, "-DPLUG_IN", SOURCE, "net.a", "-lm", "-o", "plug.so")
    run(folder, "cc", "-O1", "-I.", SOURCE, "-pthread", "-ldl", "-o", "pool")
    return folder


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("windows"), doubling("windows")
    model.export(folder / "net.dll")
    model.export(folder / "net.a", static=True)
    cc = *zig_cc("x86_64-windows-gnu"), "-O1", "-I.", SOURCE
    (folder / "plug.def").write_text("EXPORTS\nplay")
    for name, library in ("plug.dll", "net.lib"), ("whole.dll", "net.a"):
        run(folder, *cc, "-shared", "-DPLUG_IN", library, "plug.def", "-o", name)
    run(folder, *cc, "-o", "pool.exe")
    return folder


@needs("cc")
@pytest.mark.parametrize(
    ("library", "scenario"),
    [*(("net", x) for x in [*EVERYWHERE, "fork", "no-threads"]), ("plug", "plug-in")],
)
def test_on_linux(linux, library, scenario):
    assert run(linux, "./pool", f"./{library}.so", scenario) == scenario


@needs_zig
@needs("wine")
@pytest.mark.parametrize(
    ("library", "scenario"),
    [*(("net", x) for x in [*EVERYWHERE, "retire"]), ("plug", "plug-in"), ("whole", "plug-in")],
)
def test_on_windows(windows, wine, library, scenario):
    assert run(windows, *wine, "pool.exe", f"{library}.dll", scenario) == scenario
