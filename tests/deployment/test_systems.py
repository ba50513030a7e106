"""What `system=` and `static=True` mean and refuse. tests/systems links and runs the libraries."""

import json
import sys

import onnx
import pytest
import torch
from c_programs import build, needs, run

import roulade
from roulade import InputError, UnsupportedError
from roulade.cli import main
from roulade.codegen import make_target

X = torch.ones(3)


def untraceable(x):
    pytest.fail("it was traced first")


def test_the_default_target_is_the_system_s_usual_cpu():
    machines = [make_target(system=name) for name in ("windows", "macos", "android", "ios")]
    assert [x.architecture for x in machines] == ["x86_64", "aarch64", "aarch64", "aarch64"]
    assert machines[0].features == make_target("x86-64-v3").features
    assert ["dotprod" in x.features for x in machines[1:]] == [True, False, False]


@pytest.mark.parametrize(
    ("system", "target", "error", "message"),
    [
        ("Windows", "cpu", InputError, "system must be one of.*'windows'.*got 'Windows'"),
        (["linux"], "cpu", InputError, "system must be one of"),
        ("windows", "cuda", UnsupportedError, "cuda.*only for Linux.*'windows'"),
        ("android", "opencl", UnsupportedError, "opencl.*only for Linux.*'android'"),
        ("ios", "x86-64-v3", UnsupportedError, "iOS runs only on aarch64"),
        ("macos", ["aarch64", "x86-64", "x86-64-v3"], InputError, "one x86-64 level"),
        ("windows", ["aarch64", "x86-64"], InputError, "got 'aarch64'"),
        ("macos", "cpu", roulade.RouladeError, r"macOS needs zig.*pip install 'roulade\[cross\]'"),
    ],
)
def test_what_cannot_be_built_is_refused_before_tracing(
    monkeypatch, system, target, error, message
):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(error, match=message):
        roulade.compile(untraceable, (X,), system=system, target=target)


def test_a_loaded_library_cannot_be_static(tmp_path):
    roulade.compile(torch.exp, (X,)).export(tmp_path / "net.so")
    with pytest.raises(InputError, match="static=True needs the model as `compile` returns it"):
        roulade.load(tmp_path / "net.so").export(tmp_path / "net.a", static=True)
    assert not (tmp_path / "net.a").exists()


@needs("cc", "ar")
def test_an_archive_from_the_command_line_needs_no_zig(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.chdir(tmp_path)
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    expected = {"format": 1, "system": "linux", "architectures": ["x86_64"], "static": True}
    for words in "compile net.onnx -o net.a --static --json", "inspect net.a --json":
        assert main(words.split()) == 0
        assert json.loads(capsys.readouterr().out).items() >= expected.items()
    source = (
        "int main(void) { float x[] = {1, 2}; return net_run(net_create(), x, x) || x[1] != -2; }"
    )
    build(tmp_path, f'#include "net.h"\n{source}', "net.a", "-lm", "-lpthread")
    run(tmp_path, "./main")
    for words, code, message in (
        ("compile net.onnx -o net.dll --system windows", 5, "needs zig"),
        ("compile net.onnx -o net.a --static --target opencl", 2, "--static is for a CPU"),
        ("bench net.onnx --system ios", 2, "cannot run here"),
        ("bench net.a", 3, "static library"),
    ):
        assert main(words.split()) == code and message in capsys.readouterr().err
