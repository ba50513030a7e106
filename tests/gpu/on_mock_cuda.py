"""CUDA's host side, on mock_cuda.c. test_cuda.py runs this in a process that has that driver."""

import ctypes
import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from graphs import T, close, compiled, normal

import roulade
from roulade import ops
from roulade.codegen import make_target
from roulade.ir import Value

TAG = 1 << 60


class Mock(ctypes.Structure):
    names = "launches uploads downloads waits allocations modules streams stream refusal room"
    _fields_ = [(name, ctypes.c_long) for name in names.split()]


mock = Mock.in_dll(ctypes.CDLL("libcuda.so.1"), "mock")


class OnDevice(torch.Tensor):
    """Passes for a CUDA tensor, with an address of the mock's."""

    is_cuda, device = True, torch.device("cuda:0")

    def data_ptr(self):
        return super().data_ptr() | TAG


def weight(x):
    return normal(x.shape[-1], x.shape[-1]) / x.shape[-1]


def recurrent(x, index):
    def step(state, row):
        after = [ops.tanh(ops.matmul(state[0], ops.constant(weight(x))) + row[0])]
        return after, after

    return ops.scan(step, [ops.take(x, index)], [x], T)[1][0]


def expected(x):
    rows = [x[0]]
    for row in x:
        rows.append(np.tanh(rows[-1] @ weight(x) + row))
    return np.stack(rows[1:])


def build(executor="graph", width=8):
    return compiled(recurrent, (T, 1, width), Value((), "int64"), target="cuda", executor=executor)


def counted(call):
    names = "launches", "uploads", "downloads", "waits"
    before = [getattr(mock, name) for name in names]
    call()
    return {name: getattr(mock, name) - n for name, n in zip(names, before, strict=True)}


def test_the_architecture_is_the_device_s():
    assert make_target("cuda").tvm.attrs["arch"] == "sm_86"


@pytest.mark.parametrize(
    ("executor", "width", "launches"), [("graph", 400, 1), ("vm", 400, 1), ("graph", 8, 0)]
)
def test_a_step_is_at_most_one_launch_and_nothing_else(executor, width, launches):
    model, x = build(executor, width), normal(60, 1, width)
    close(model(x, 0), expected(x))
    short, long = counted(lambda: model(x[:10], 0)), counted(lambda: model(x, 0))
    assert long == short | {"launches": short["launches"] + 50 * launches}
    assert (long["uploads"], long["downloads"]) == (2, 2)  # The inputs; the fault and the result.
    model = None
    gc.collect()
    assert (mock.allocations, mock.modules, mock.streams) == (0, 0, 0)


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_cuda_tensors_pass_by_address_on_the_current_stream(executor, monkeypatch):
    empty, model, x = torch.empty, build(executor), normal(6, 1, 16)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
    monkeypatch.setattr(torch, "empty", lambda n, dtype, device: OnDevice(empty(n, dtype=dtype)))
    given, results = OnDevice(torch.tensor(x))[..., ::2], []
    model(normal(6, 1, 8), 0)
    assert mock.stream >= 1000
    counts = counted(lambda: results.append(model(given, 0)))
    assert (counts["uploads"], counts["downloads"], mock.stream) == (1, 1, 77)  # Index and fault.
    assert results[0].is_cuda
    close(results[0].numpy(), expected(x[..., ::2]))
    with pytest.raises(roulade.InputError, match="must be a tensor of float32, got float64"):
        model(given.double(), 0)
    monkeypatch.setattr(OnDevice, "device", torch.device("cuda:1"))
    with pytest.raises(roulade.InputError, match="on cuda:1"):
        model(given, 0)


def test_the_driver_s_refusals_are_errors_that_pass():
    model, x = build(), normal(4000, 1, 8)
    mock.room = 1
    with pytest.raises(roulade.RouladeError, match="no room for"):
        model(x, 0)
    mock.room = 10_000
    with pytest.raises(roulade.RouladeError, match="not enough memory"):
        model(x, 0)
    mock.room, mock.refusal = 0, 701
    with pytest.raises(roulade.RouladeError, match="cuLaunchKernel failed with error 701"):
        model(x, 0)
    close(model(x[:5], 0), expected(x[:5]))


def test_a_call_leaves_the_thread_on_its_own_device():
    driver, model, context = ctypes.CDLL("libcuda.so.1"), build(), ctypes.c_void_p(1234)
    driver.cuCtxSetCurrent(context)
    close(model(normal(2, 1, 8), 0), expected(normal(2, 1, 8)))
    driver.cuCtxGetCurrent(ctypes.byref(context))
    assert context.value == 1234


def test_a_forked_child_is_refused():
    model, x = build(), normal(2, 1, 8)
    model(x, 0)
    if (child := os.fork()) == 0:
        try:
            model(x, 0)
        except roulade.RouladeError as error:
            os._exit("fork" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
