"""Operators that make a tensor from attributes and sizes."""

import numpy as np

from .... import ops
from ....errors import ModelError
from ....ir import Value
from ....ir.sizes import at_most
from ..partial_evaluation import known_size, measured, tensor_of
from ..registry import Count, Sizes, converts
from ..tensors import dtype_of


@converts("Constant")
def constant(
    *,
    value: np.ndarray | None = None,
    sparse_value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    choices = (
        *((value, None), (sparse_value, None)),
        *((value_float, "float32"), (value_floats, "float32")),
        *((value_int, "int64"), (value_ints, "int64")),
    )
    given = [ops.constant(data, dtype) for data, dtype in choices if data is not None]
    if len(given) != 1:
        raise ModelError(f"it must have one value, but has {len(given)}")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: np.ndarray | None = None) -> Value:
    for extent in shape:
        ops.require(0, extent, f"{shape} is not a shape")
    fill = np.float32(0) if value is None else value.reshape(())
    return ops.full(shape, fill, fill.dtype.name)


@converts("Shape")
def shape(data: Value, *, start: int = 0, end: int | None = None) -> Value:
    return tensor_of(data.shape[start:end])


@converts("Size")
def size(data: Value) -> Value:
    return ops.reshape(tensor_of([data.count]), ())


@converts("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = wide = start.dtype
    if dtype == "float16":
        wide = dtype_of(stash_type)
    elif not ops.is_float(dtype):
        wide = "int64"
    start, limit, delta = (ops.reshape(ops.cast(x, wide), ()) for x in (start, limit, delta))
    if (step := ops.known(delta)) is not None and step == 0:
        raise ModelError("a range cannot have a step of 0")
    if ops.is_float(dtype):
        steps = ops.cast(limit - start, "float64") / ops.cast(delta, "float64")
        count = ops.cast(ops.apply("ceil", steps), "int64")
    else:
        count = (limit - start + delta - ops.clamp(delta, -1, 1)) / delta
    length, first = measured(ops.maximum(count, 0)), known_size(start)
    if step == 1 and first is not None and at_most(0, first):
        return ops.arange(length, first, dtype)
    return ops.cast(start + ops.arange(length, dtype=wide) * delta, dtype)


@converts("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise ModelError(f"expected a matrix, got {x.type}")
    diagonal = ops.equal(ops.positions(x.shape, 0) + k, ops.positions(x.shape, 1))
    return ops.cast(diagonal, x.dtype if dtype is None else dtype_of(dtype))


@converts("OneHot")
def one_hot(indices: Value, depth: Count, values: Value, *, axis: int = -1) -> Value:
    ops.require(0, depth, f"{depth} is not a number of classes")
    classes = ops.unsqueeze(ops.cast(indices, "int64"), -1)
    hot = ops.equal(ops.where(classes < 0, classes + depth, classes), ops.arange(depth))
    off, on = ops.split(values, 0, [1, 1])
    return ops.move_axis(ops.where(hot, on, off), -1, axis)
