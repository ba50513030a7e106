"""Libraries for other CPUs, run under emulation."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from c_programs import build, call, needs, run
from torch import nn

import roulade
from roulade.codegen import make_target, target
from roulade.scheduler.records import Store

ARM_COMPILER = "aarch64-linux-gnu-gcc"
ARM = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"
on_arm, on_x86 = needs(ARM_COMPILER, "qemu-aarch64"), needs("qemu-x86_64")
X = torch.ones(3)


class Sampler(nn.Module):
    """Matmuls, a loop, reductions, and what CPUs do differently: NaN, casts and rounding."""

    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(5, 12, 3), nn.LSTM(12, 70)

    def forward(self, x, odd):
        y = self.lstm(self.conv(x.T).T.relu())[0].softmax(-1)
        edges = odd.relu(), odd.tanh(), odd.round(), odd.half().float(), odd.amax()[None]
        tests = odd.isnan(), odd < 1, odd >= 1, odd != odd, odd.nan_to_num(0, 9, -9).int()
        return y, y.argsort(-1)[:, -1], torch.cat([*edges, *(test.float() for test in tests)])


@pytest.mark.parametrize(
    ("name", "compiler", "launcher"),
    [
        pytest.param("aarch64", ARM_COMPILER, (*ARM, "cortex-a53"), marks=on_arm),
        pytest.param("x86-64", "cc", ("qemu-x86_64", "-cpu", "qemu64"), marks=on_x86),
    ],
)
def test_a_portable_library_runs_on_the_oldest_cpu(tmp_path, name, compiler, launcher):
    net, x = Sampler().eval(), torch.randn(9, 5)
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 0.5, 1.5, 2.5, -7.3, 1e-6, 7e4])
    shapes = {0: torch.export.Dim("T", min=4)}, None
    model = roulade.compile(net, (x, odd), dynamic_shapes=shapes, target=name, threads=2)
    expected = [y.detach().numpy() for y in net(x, odd)]
    results = call(tmp_path, model, [9], [x.numpy(), odd.numpy()], expected, compiler, launcher)
    for pair in zip(results, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4)


@pytest.mark.parametrize(
    ("spec", "compiler", "launcher", "feature"),
    [
        pytest.param(
            "x86-64-v4", "cc", ("qemu-x86_64", "-cpu", "Haswell"), "avx512f", marks=on_x86
        ),
        pytest.param("x86-64-v3", "cc", ("qemu-x86_64", "-cpu", "Nehalem"), "avx2", marks=on_x86),
        pytest.param(
            "x86-64-v3", "cc", ("qemu-x86_64", "-cpu", "Haswell,-f16c"), "f16c", marks=on_x86
        ),
        pytest.param(
            {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-v1"},
            *(ARM_COMPILER, (*ARM, "cortex-a76"), "sve"),
            marks=on_arm,
        ),
    ],
)
def test_c_is_told_what_the_cpu_lacks(tmp_path, spec, compiler, launcher, feature):
    roulade.compile(torch.exp, (X,), target=spec).export(tmp_path / "net.so")
    source = """#include "net.h"
    int main(void) {
      float x[3] = {0};
      net_t *net = net_create();
      CHECK(!net && net_run(net, x, x));
      puts(net_error(net));
    }"""
    build(tmp_path, source, "./net.so", compiler=compiler)
    said = run(tmp_path, *launcher, "./main")
    assert said == f"the library uses {feature} instructions, which this CPU lacks\n"


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        pytest.param("aarch64", "aarch64", marks=on_arm),
        # AMD dropped these instructions with Zen, and Intel never had them.
        pytest.param({"kind": "llvm", "mattr": ["+tbm"]}, "tbm", marks=needs()),
    ],
)
def test_a_model_for_another_cpu_exports_but_does_not_run(tmp_path, spec, cause):
    model = roulade.compile(torch.exp, (X,), target=spec)
    assert len(model.report.kernels) == 1
    with pytest.raises(roulade.RouladeError, match=f"exported, but not run.*{cause}"):
        model(X)
    model.export(tmp_path / "net.so")
    with pytest.raises(roulade.ModelError, match=rf"net\.so.*{cause}"):
        roulade.load(tmp_path / "net.so")
    with pytest.raises(roulade.UnsupportedError, match=f"needs {cause}.*rpc"):
        roulade.compile(torch.exp, (X,), target=spec, tune=True)
    machine = make_target(spec)
    assert Store(None, machine, "a server's CPU").folder == Store(None, machine, "ours").folder


@needs()
def test_the_host_leaves_out_what_a_virtual_machine_hides(monkeypatch):
    monkeypatch.setattr(target.codegen, "llvm_get_system_cpu", lambda: "skylake-avx512")
    hidden = {name for name in target.TESTS["x86_64"] if "512" in name or name == "movbe"}
    monkeypatch.setattr(target, "host_features", lambda: target.TESTS["x86_64"].keys() - hidden)
    host = make_target("cpu")
    assert "avx2" in host.features and hidden.isdisjoint(host.features)


def test_vectors_have_the_width_of_the_registers():
    names = "x86-64", "x86-64-v3", "x86-64-v4", "aarch64"
    assert [make_target(name).vector_bytes for name in names] == [16, 32, 64, 16]


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ({"mcpu": "skylark"}, roulade.InputError, "'skylark'.*expected one of"),
        ({"mtriple": "aarch64-linux-gnu", "mcpu": "znver3"}, roulade.InputError, "no aarch64 CPU"),
        ({"mattr": ["+avx3"]}, roulade.InputError, r"'\+avx3'"),
        ({"mtriple": "riscv64-linux-gnu"}, roulade.UnsupportedError, "riscv64"),
        ({"mtriple": "aarch64-apple-darwin"}, roulade.UnsupportedError, "darwin"),
        ({"mtriple": "nonsense"}, roulade.UnsupportedError, "nonsense"),
    ],
)
def test_a_wrong_target_is_named(spec, error, message):
    with pytest.raises(error, match=message):
        roulade.compile(torch.exp, (X,), target={"kind": "llvm"} | spec)


@needs()
def test_a_missing_cross_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC_aarch64", "no-such-gcc")
    with pytest.raises(roulade.RouladeError, match=r"no-such-gcc.*gcc-aarch64-linux-gnu"):
        roulade.compile(torch.exp, (X,), target="aarch64")


@on_arm
def test_the_code_on_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/targets.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    exec(blocks["python"], {})
    Path("main.c").write_text('#include "gru.h"\nint main(void) { return !gru_create(); }')
    subprocess.run(["sh", "-ec", blocks["sh"]], check=True)
