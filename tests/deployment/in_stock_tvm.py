"""Runs libraries in TVM alone. test_stock_tvm.py has put them in the working folder."""

import ctypes
import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

sys.modules["roulade"] = sys.modules["torch"] = None

import tvm  # noqa: E402
import tvm_ffi  # noqa: E402
from tvm import relax  # noqa: E402

tensor, equal = tvm.runtime.tensor, np.testing.assert_array_equal


def machine(name):
    return relax.VirtualMachine(tvm.runtime.load_module(f"{name}.so"), tvm.cpu())


def threads():
    return len(list(Path("/proc/self/task").iterdir()))


def test_a_loop_is_bytecode_and_runs_on_a_team():
    text = tvm.runtime.load_module("recurrent.so")["as_text"]()
    assert re.search(r"\bIf .*\bgoto +-", text, re.S)
    main, weight = machine("recurrent")["main"], np.load("weight.npy")
    before = threads()
    for length in 1, 7:
        x, rows = np.random.default_rng(0).random((length, 1, 512), "float32"), [np.zeros((1, 512))]
        for row in x:
            rows.append(np.tanh(rows[-1] @ weight + row))
        result = main(tensor(x))
        assert isinstance(result, tvm.runtime.Tensor)
        np.testing.assert_allclose(result.numpy(), rows[1:], atol=1e-4)
    assert threads() == before + 1


def test_several_results_whose_sizes_depend_on_data():
    main, calls = machine("positives")["main"], []
    for x in [3, -1, 1, 2], [-1], [], range(5000):
        calls.append((x := np.float32(x), main(tensor(x))))
    del main
    for x, (y, total, places) in calls:  # Results outlast later calls, and the VM.
        equal(y.numpy(), x[x > 0] - 1, strict=True)
        equal(total.numpy(), x.sum(), strict=True)
        equal(places.numpy(), np.argwhere(x > 0), strict=True)


def test_each_vm_has_a_state_of_its_own():
    def call(vm, *ids):
        return vm["main"](tensor(np.array(ids))).numpy().tolist()

    module = tvm.runtime.load_module("history.so")
    one, other = (relax.VirtualMachine(module, tvm.cpu()) for _ in range(2))
    assert [call(one, 2, 3), call(other, 5), call(one, 4)] == [[4, 9], [25], [4, 9, 16]]
    with pytest.raises(IndexError, match="index 10 is out of range for an axis of 10"):
        call(other, 1, 10)
    one["reset"]()
    assert [call(one, 1), call(other, 1)] == [[1], [25, 1]]

    def stream(number):
        vm = machine("history")
        return [call(vm, number % 10) for _ in range(20)][-1]

    with ThreadPoolExecutor(3) as pool:  # Later VMs get the addresses of those that have ended.
        assert list(pool.map(stream, range(30))) == [[(k % 10) ** 2] * 20 for k in range(30)]


def test_nothing_leaks():
    class Heap(ctypes.Structure):
        _fields_ = (("numbers", ctypes.c_size_t * 10),)

    def used():
        gc.collect()
        heap = mallinfo().numbers
        return heap[4] + heap[7]  # hblkhd and uordblks.

    mallinfo, module = ctypes.CDLL(None).mallinfo2, tvm.runtime.load_module("positives.so")
    mallinfo.restype, x, sizes = Heap, tensor(np.ones(20_000, "float32")), []
    for _ in range(2):
        for _ in range(100):
            relax.VirtualMachine(module, tvm.cpu())["main"](x)
        sizes.append(used())
    assert sizes[1] - sizes[0] < 100_000  # One call's results take 240,000.


def test_a_written_argument():
    arguments = (
        tensor(np.zeros((4, 3), "f")),
        tensor(np.array([2])),
        tensor(np.float32([[1, 2, 3]])),
    )
    equal(machine("put")["main"](*arguments).numpy(), [1, 2, 3])
    equal(arguments[0].numpy()[2], [1, 2, 3])


def test_the_stateful_interface_and_the_timer():
    vm, x = machine("positives"), tensor(np.float32([2, -2, 5]))
    vm.set_input("main", x0=x)
    vm.invoke_stateful("main")
    equal(vm.get_outputs("main")[0].numpy(), [1, 4])
    assert vm.time_evaluator("main", tvm.cpu(), number=2)(x).mean > 0


def test_an_error_in_the_midst_of_the_bytecode_comes_out():
    def instrument(function, name, before, *rest):
        if name == "vm.builtin.invoke_closure":
            raise KeyError("stop")

    vm = machine("history")
    vm.set_instrument(instrument)
    with pytest.raises(KeyError, match="stop"):
        vm["main"](tensor(np.array([1])))
    vm.set_instrument(lambda *_: None)
    equal(vm["main"](tensor(np.array([3]))).numpy(), [9])


CACHE, AT, ROWS = np.zeros((4, 3), "f"), np.array([0, 1]), np.ones((2, 3), "f")
UNALIGNED = np.frombuffer(bytearray(25), "f", offset=1).reshape(2, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((CACHE, AT, 1.5), TypeError, "input 'x2' must be a tensor of float32$"),
        ((CACHE, AT > 0, ROWS), TypeError, "input 'x1' must be a tensor of int64, got bool"),
        ((CACHE, AT, ROWS[0]), ValueError, r"'x2' must have the shape \[T, 3\], got \[3\]"),
        ((CACHE[:3], AT, ROWS), ValueError, r"the shape \[4, 3\], got \[3, 3\]"),
        ((CACHE, AT, ROWS[:1]), ValueError, r"got \[1, 3\], where T is 2 in input 'x1'"),
        ((CACHE, AT[:0], ROWS[:0]), ValueError, "T must be at least 1, got 0"),
        ((CACHE, AT, np.ones((3, 2), "f").T), ValueError, "input 'x2' must be dense"),
        ((CACHE, AT, UNALIGNED), ValueError, "input 'x2' must be aligned"),
        ((CACHE, AT, CACHE[2:]), ValueError, "input 'x2' overlaps input 'x0'"),
        ((CACHE, AT), Exception, r"expects 3 arguments \(x0, x1, x2\)"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message):
    tensors = [tvm_ffi.from_dlpack(x) if isinstance(x, np.ndarray) else x for x in arguments]
    with pytest.raises(error, match=message):
        machine("put")["main"](*tensors)
