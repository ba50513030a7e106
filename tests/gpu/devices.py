"""Which devices this machine has, and a program that tries all of one."""

import os
from functools import cache

import numpy as np
import pytest
from graphs import compiled, normal

import roulade
from roulade import ops
from roulade.ops.bits import bit_cast


@cache
def absence(target):
    """Why nothing runs on the target, or None. Any other failure is left to the tests."""
    try:
        compiled(lambda x: x, (1,), target=target)(normal(1))
    except roulade.RouladeError as error:
        if any(words in str(error) for words in ("there is no", "no CUDA device", "needs nvcc")):
            return str(error)
    return None


def lacking(reason):
    """For what CI installs."""
    (pytest.fail if os.environ.get("ROULADE_TEST_ALL") else pytest.skip)(reason)


def need(target):
    if reason := absence(target):
        (lacking if target == "opencl" else pytest.skip)(reason)
    return target


def every_kind(x, rows, integers):
    """Has each template, each dtype and each function that kernels call."""
    yield ops.softmax(ops.matmul(x, ops.constant(normal(37, 50))), -1)
    yield ops.sort(x, 1, descending=True)[1]
    yield ops.put(x, [rows], ops.take(x, rows), "add")
    large = x * 100
    yield from (ops.cast(large, dtype) for dtype in ("float16", "float64", "uint8", "int64"))
    yield ops.cast(ops.cast(large, "float64") / 3, "float16") * ops.cast(large, "float16")
    yield ops.cast(bit_cast(ops.where(large < 1, large, 1.0), "int32"), "uint16") * 60001
    yield bit_cast(bit_cast(ops.cast(large, "float64"), "int64") + 1, "float64")
    wide = integers + 1
    small = ops.cast(wide, "int8")
    yield from (small * 77 < small, ~small, small / (small | 1), wide * wide + 1 > wide)
    yield ops.apply("pow", wide, wide & 3)
    binary = "atan2", "copysign", "fmod", "pow", "maximum"
    names = [n for n, f in ops.elementwise.FUNCTIONS.items() if f.accepts == "f" or n in binary]
    for some in names[::2], names[1::2]:  # Each has a row, so that they share a kernel.
        ys = ops.broadcast_to(x, (len(some), *x.shape))
        for k, name in enumerate(some):
            y = ops.apply(name, ys, *[ops.flip(x, 1)] * (name in binary))
            ys = ops.where(ops.reshape(ops.constant(np.arange(len(some)) == k), (-1, 1, 1)), y, ys)
        yield ys


def every_kind_of_input():
    x = normal(5, 37)
    x[4, :7] = np.nan, np.inf, -np.inf, 0.0, -0.0, 1e30, x[4, 8]
    return x, np.array([1, -2, 1]), np.array([0, 5, -7, 100, 2**63 - 1, -(2**63)])
