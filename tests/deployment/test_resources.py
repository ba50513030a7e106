"""Only a `RouladeError` comes out when memory, the disk or TVM is missing."""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from c_programs import needs, run
from graphs import T, compiled

import roulade
from roulade import ops

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_a_result_too_large(executor):
    def function(x):
        return -ops.broadcast_to(ops.sum_of(x, 0), (T, T, T, T))

    model = compiled(function, (T,), executor=executor)
    for length in 5000, 40_000, 1 << 16, 1 << 22:  # From 2^51 bytes, past 2^63 and 2^64.
        with pytest.raises(roulade.RouladeError, match="not enough memory"):
            model(np.ones(length, "float32"))
    np.testing.assert_array_equal(model(np.ones(2, "float32")), np.full((2, 2, 2, 2), -2))


def test_an_input_too_large_to_copy():
    with pytest.raises(roulade.RouladeError, match="not enough memory"):
        compiled(ops.tanh, (T,))(np.broadcast_to(np.float32(1), 1 << 50))


def with_files_below(size, work):
    """The writes really fail."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        return work()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def many_kernels():
    def function(x):
        for width in range(17, 25):
            x = ops.tanh(ops.matmul(x, ops.full((x.shape[1], width), 0.1, "float32")))
        return x

    return compiled(function, (T, 16))


def test_a_full_disk_while_compiling(tmp_path, monkeypatch):
    """At the weights, the runtime's object, LLVM's and the linker's."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for size in 100, 4000, 24_000:
        with pytest.raises(roulade.RouladeError, match=r"cannot write|C compiler.*failed"):
            with_files_below(size, many_kernels)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_while_exporting(tmp_path):
    model = compiled(ops.tanh, (3,))
    model.export(tmp_path / "net.so")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for size in 100, 5000:
        with pytest.raises(roulade.RouladeError, match=r"cannot write.*net\.(so|h).*too large"):
            with_files_below(size, lambda: model.export(tmp_path / "net.so"))
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@needs()
def test_without_tvm(tmp_path):
    compiled(ops.nonzero, np.array([True]), executor="graph").export(tmp_path / "graph.so")
    compiled(ops.nonzero, np.array([True]), executor="vm").export(tmp_path / "vm.so")
    script = f"""import sys
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
import numpy as np, roulade
for name in "graph.so", "vm.so":
    print(roulade.load(name)(np.array([True])).tolist())
for work in lambda: roulade.compile, lambda: roulade.load({str(STORED / "format-1-vm.so")!r}):
    try:
        work()
    except roulade.RouladeError as error:
        print(str(error)[:17])"""
    lines = run(tmp_path, sys.executable, "-c", script).splitlines()
    assert lines == ["[[0]]"] * 2 + ["cannot import TVM"] * 2
