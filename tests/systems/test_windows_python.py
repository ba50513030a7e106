"""`roulade_runtime` in a Windows CPython, under wine, with the oldest versions that it allows."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from deployment import damage
from machines import needs, needs_zig, run

import roulade
import roulade_runtime

PYTHON, NUMPY = "3.10", "1.21.6"

pytestmark = [
    needs_zig,
    needs("wine"),
    pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba, to get Python"),
]


class Summing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 256)
        self.register_buffer("total", torch.zeros(256))

    def forward(self, x, calls):
        y = self.layer(x).tanh() + self.total
        self.total.copy_(y[-1])
        calls += 1
        return y

    def forget(self):
        self.total.zero_()


@pytest.fixture
def python(tmp_path):
    home = tmp_path / "python"
    source = "--override-channels", "-c", "conda-forge", "--platform", "win-64"
    places = "--root-prefix", tmp_path / "mamba", "--prefix", home
    run(tmp_path, "micromamba", "create", "-qy", *places, *source, f"python={PYTHON}")
    shutil.rmtree(home / "lib", ignore_errors=True)  # Unix's place for pip. It would hide `Lib`.
    packages = home / "Lib/site-packages"
    wheel = "--platform=win_amd64", f"--python-version={PYTHON}", "--only-binary=:all:"
    wheel += ("--ignore-requires-python",)  # An older pip compares that with its own Python.
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", packages
    run(tmp_path, *pip, *wheel, f"numpy=={NUMPY}")
    shutil.copytree(Path(roulade_runtime.__file__).parent, packages / "roulade_runtime")
    return "env", f"WINEPATH={home / 'Library/bin'}", home / "python.exe"


@torch.no_grad()
def test_dlls_from_python_on_windows(wine, python, tmp_path):
    model, x, calls = Summing(), torch.randn(200, 256), torch.tensor(0)
    options = {"system": "windows", "target": "x86-64", "threads": 2}
    shapes, methods = ({0: torch.export.Dim("T")}, None), {"forget": roulade.Method(())}
    compiled = roulade.compile(model, (x, calls), dynamic_shapes=shapes, methods=methods, **options)
    compiled.export(tmp_path / "net.dll")
    damage.compiled(**options).export(other := tmp_path / "other.dll")
    damage.flip(shutil.copy(other, tmp_path / "damaged.dll"), damage.weights_in(other))
    shutil.copy(Path(__file__).parents[1] / "stored/format-3-graph.so", tmp_path / "linux.so")
    results = {"first": model(x, calls), "second": model(x[:7], calls), "total": model.total}
    np.savez(tmp_path / "expected.npz", x=x, other=damage.Lookup()(x[:1, :8]), **results)

    *settings, program = python
    command = (
        *settings,
        "LC_ALL=C.UTF-8",
        *wine,
        program,
        "-I",
        Path(__file__).parent / "on_windows.py",
    )
    printed = run(tmp_path, *command, stdin=subprocess.DEVNULL)
    assert printed.split() == f"passed with roulade_runtime on 3 10 {NUMPY}".split()
