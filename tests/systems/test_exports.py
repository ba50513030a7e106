"""What an export writes, under which names, and what it refuses."""

import copy
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from machines import PRELUDE, needs, needs_zig, run, zig_cc
from torch import nn
from two_models import PROGRAM, assert_right

import roulade
from roulade import compiler
from roulade.backend import library
from roulade_runtime.library import Library, checksums

X = torch.tensor([1.0, 2, 3])
MAGIC = {"linux": b"\x7fELF", "windows": b"MZ", "macos": b"\xcf\xfa\xed\xfe", "static": b"!<arch>"}


def scaling(factor=2.0, **options):
    """The models differ only in their weights."""
    layer = nn.Linear(3, 3, bias=False).eval()
    layer.weight.data = torch.eye(3) * factor + 1
    return roulade.compile(layer, (X,), **options)


def program_for(folder, header, name):
    """It prints the first result for X, which is `factor` + 6."""
    (folder / "model.h").write_bytes((folder / header).read_bytes())
    (folder / "main.c").write_text(f"""{PRELUDE}#include "model.h"
    int main(void) {{
      float x[] = {{1, 2, 3}};
      CHECK(!{name}_run({name}_create(), x, x));
      return !printf("%g", x[0]);
    }}""")
    return "main.c"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@needs_zig
@pytest.mark.parametrize(
    ("system", "file", "static", "kind", "others"),
    [
        ("windows", "net.dll", False, "windows", "net.h net.lib netConfig.cmake"),
        ("windows", "net.so", False, "windows", "net.h net.lib netConfig.cmake"),
        ("windows", "net.lib", False, "windows", "net.h net.lib.lib netConfig.cmake"),
        ("windows", "net.lib", True, "static", "net.h netConfig.cmake"),
        ("macos", "net.dll", False, "macos", "net.h netConfig.cmake"),
        ("android", "libnet.a", False, "static", "libnet.h libnetConfig.cmake"),
        ("linux", "net.so", True, "static", "net.h netConfig.cmake"),
        ("linux", "net.dll", False, "linux", "net.dll.h net_dllConfig.cmake"),
    ],
)
def test_the_system_chooses_the_format(tmp_path, system, file, static, kind, others):
    model = scaling(system=system, check=False)
    for _ in range(2):  # Our own files are replaced.
        model.export(tmp_path / file, static=static)
    assert contents(tmp_path).keys() == {file, *others.split()}
    assert (tmp_path / file).read_bytes().startswith(MAGIC[kind]) and checksums(tmp_path / file)
    assert Library(tmp_path / file).description["system"] == system


@needs("cmake", "cc")
@pytest.mark.parametrize(
    ("file", "static", "name"),
    [
        ("""it's "my" modèl ${x} @y@ #.a""", True, "it_s__my__modu00e8l___x___y___"),
        ("my modèl.so", False, "my_modu00e8l"),
        ("-o.a", True, "model__o"),
    ],
)
def test_odd_names_reach_cmake_as_text(tmp_path, file, static, name):
    scaling().export(tmp_path / file, static=static)
    source = program_for(tmp_path, f"{file.rpartition('.')[0]}.h", name)
    (tmp_path / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.13)
    project(user C)
    find_package({name} CONFIG REQUIRED PATHS ${{CMAKE_SOURCE_DIR}})
    configure_file(${{{name}_LIBRARY}} copied COPYONLY)
    add_executable(main {source})
    target_link_libraries(main {name}::{name})""")
    run(tmp_path, "cmake", "-B", "build")
    assert (tmp_path / "build/copied").read_bytes() == (tmp_path / file).read_bytes()
    if '"' not in file:  # CMake's makefiles cannot depend on such a file.
        run(tmp_path, "cmake", "--build", "build")
        assert run(tmp_path, "build/main") == "8"


@needs_zig
@needs("wine")
def test_a_dll_of_an_odd_name_has_its_own_weights(tmp_path, wine):
    """zig's cache must not serve the weights of the first model for the second."""
    for factor in 2, 5:
        scaling(factor, system="windows", check=False).export(tmp_path / "it's my, net.v2.dll")
        source = program_for(tmp_path, "it's my, net.v2.h", "it_s_my__net_v2")
        cc = zig_cc("x86_64-windows-gnu")
        run(tmp_path, *cc, source, "it's my, net.v2.lib", "-o", "main.exe")
        assert run(tmp_path, *wine, "main.exe") == str(factor + 6)


@needs_zig
def test_no_file_of_the_user_is_replaced(tmp_path, caplog):
    model = scaling(system="windows", check=False)
    for theirs in "net.h", "net.lib":
        (tmp_path / theirs).write_text("mine")
        with pytest.raises(roulade.RouladeError, match=f"{theirs}.*Roulade did not write"):
            model.export(tmp_path / "net.dll")
        assert contents(tmp_path) == {theirs: b"mine"}
        (tmp_path / theirs).unlink()
    (tmp_path / "netConfig.cmake").write_text("mine")
    model.export(tmp_path / "net.dll")
    assert contents(tmp_path)["netConfig.cmake"] == b"mine" and "stays as it is" in caplog.text


@needs_zig
def test_a_failed_export_changes_nothing(tmp_path, monkeypatch):
    scaling(system="windows", check=False).export(tmp_path / "net.dll")
    before, model, synced = contents(tmp_path), scaling(5, system="windows", check=False), []

    def full_at_the_last(descriptor):
        if synced.append(descriptor) or len(synced) == len(before):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_at_the_last)
    with pytest.raises(roulade.RouladeError, match="No space left"):
        model.export(tmp_path / "net.dll")
    assert contents(tmp_path) == before


@needs_zig
@needs("cc")
@pytest.mark.parametrize("system", ["linux", "ios"])
def test_the_cache_and_copies_keep_the_parts(tmp_path, monkeypatch, system):
    first = scaling(system=system)
    monkeypatch.setattr(library, "link", lambda *_: pytest.fail("it was built again"))
    cached, exports = scaling(system=system), []
    for model in first, cached, copy.deepcopy(cached), pickle.loads(pickle.dumps(cached)):
        model.export(tmp_path / "net.a", static=True)
        exports.append(contents(tmp_path))
        assert model.report == first.report
    assert all(files == exports[0] for files in exports)


@needs_zig
@needs("cc")
def test_another_system_is_checked_and_tuned_on_linux(tmp_path, monkeypatch):
    layer, x = nn.Linear(64, 64).eval(), torch.randn(16, 64)
    roulade.compile(layer, (x,), system="windows", tune=roulade.Tuning(trials=3), threads=1)
    linux = roulade.compile(layer, (x,), target="x86-64-v3", threads=1)
    assert linux.report.tasks[0].source != "default"

    def difference(original, model, plan):
        torch.testing.assert_close(model(x), layer(x))
        return "somewhere"

    monkeypatch.setattr(compiler, "difference", difference)
    with pytest.warns(roulade.RouladeWarning, match="differs from PyTorch somewhere"):
        model = roulade.compile(layer, (x,), system="windows", threads=1)
    with pytest.raises(roulade.RouladeError, match="exported, but not run: it is for windows"):
        model(x)


ALONE = """
import roulade, torch
from two_models import export
layer, x = torch.nn.Linear(64, 64).eval(), torch.randn(16, 64)
model = roulade.compile(layer, (x,), tune=roulade.Tuning(trials=3), threads=2)
assert model.report.tasks[0].trials
torch.testing.assert_close(model(x), layer(x))
model.export("first.so")
roulade.load("first.so").export("second.so")
torch.testing.assert_close(roulade.load("second.so", verify=True)(x), layer(x))
export(__import__("pathlib").Path(), ".so")
export(__import__("pathlib").Path(), ".a", static=True)
"""


@needs_zig
@needs("cc", "musl-gcc")
def test_zig_serves_a_machine_with_no_c_compiler(tmp_path):

    bare = {k: x for k, x in os.environ.items() if k != "CC"}
    bare |= {"PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, env=bare, timeout=600)
    assert done.returncode == 0 and b"libgomp" not in (tmp_path / "net.so").read_bytes()
    assert b"second_run\0" in (tmp_path / "second.so").read_bytes()
    for cc, suffix in ("cc", ".so"), ("cc", ".a"), ("musl-gcc", ".a"):
        run(tmp_path, cc, "-I.", PROGRAM, f"./net{suffix}", f"./smoother{suffix}", "-lm", "-omain")
        assert_right(run(tmp_path, "./main"))


def test_one_model_under_two_names_in_one_program(tmp_path):
    """Even with the name that our own functions have."""
    model = scaling()
    for name in "copy", "roulade":
        model.export(tmp_path / f"{name}.a", static=True)
    (tmp_path / "main.c").write_text("""#include "copy.h"
    #include "roulade.h"
    int main(void) {
      float x[] = {1, 2, 3};
      return copy_run(copy_create(), x, x) || roulade_run(roulade_create(), x, x) || x[0] != 46;
    }""")
    run(
        tmp_path,
        "cc",
        "main.c",
        "-Wl,--whole-archive",
        "copy.a",
        "roulade.a",
        "-Wl,--no-whole-archive",
        "-lm",
        "-omain",
    )
    run(tmp_path, "./main")


def test_a_gpu_has_no_archive(tmp_path):
    with pytest.raises(roulade.UnsupportedError, match=r"static=True is for CPUs.*opencl"):
        scaling(target="opencl", check=False).export(tmp_path / "net.a", static=True)
    assert not contents(tmp_path)


@needs_zig
def test_the_code_on_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/systems.md").read_text()
    exec(*re.findall(r"```python\n(.*?)```", page, re.DOTALL), {})
    assert {"gru.dll", "gru.h", "gru.lib", "gruConfig.cmake", "phone_gru.a"} < {*contents(tmp_path)}


@needs("cc")
def test_an_archive_of_several_levels_after_a_cache_hit(tmp_path):
    for _ in range(2):
        model = scaling(target=["x86-64", "x86-64-v3"])
    model.export(tmp_path / "net.a", static=True)
    run(tmp_path, "cc", program_for(tmp_path, "net.h", "net"), "net.a", "-lm", "-omain")
    assert run(tmp_path, "./main") == "8"
