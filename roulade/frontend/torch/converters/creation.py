"""Operators that make tensors, copy them, or change their dtype."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from .... import ops
from ....errors import UnsupportedError
from ....ir import Expr, Size, Value
from ....ir.sizes import ceildiv, maximum
from ....ops.bits import round_to_bfloat16
from ..registry import converts
from ..scalars import Operand, Scalar, as_size, as_tensor, calculate, dtype_of


@converts("clone", "alias", "contiguous", "detach", "detach_", "lift_fresh_copy", "lift_fresh")
@converts("resolve_conj", "resolve_neg", "alias_copy", "detach_copy", "positive")
def identity(x: Value) -> Value:
    return x


@converts("feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Value, p: float, train: bool) -> Value:
    """One of these that has an effect is refused before any converter runs."""
    return x


@converts("_to_copy", "to.dtype", "to.dtype_layout", "to.device", "to.other", "type_as")
def to(x: Value, other: Value | None = None, *, dtype: str, node: Node) -> Value:
    """A cast to bfloat16 rounds, though arithmetic on its result does not."""
    before, after = (v.meta["val"].dtype for v in (node.all_input_nodes[0], node))
    y = ops.cast(x, dtype)
    return round_to_bfloat16(y) if before != after == torch.bfloat16 else y


@converts("copy")
def copy(x: Value, source: Operand) -> Value:
    return filled(x.shape, source, dtype=x.dtype)


@converts("full")
def filled(shape: Sequence[Size], fill: Operand, *, dtype: str) -> Value:
    for extent in shape:
        ops.require(0, extent, f"a tensor cannot have the shape {list(shape)}")
    value = as_tensor(fill, dtype)
    return ops.broadcast_to(ops.squeeze(value, range(value.rank - len(shape))), shape)


@converts("zeros", "empty.memory_format", "empty_strided", "empty_permuted")
def zeros(shape: Sequence[Size], strides: Sequence[Size] = (), *, dtype: str) -> Value:
    return filled(shape, 0, dtype=dtype)


@converts("ones")
def ones(shape: Sequence[Size], *, dtype: str) -> Value:
    return filled(shape, 1, dtype=dtype)


@converts("new_full", "new_zeros", "new_empty")
def new_full(x: Value, shape: Sequence[Size], fill: Operand = 0, *, dtype: str) -> Value:
    return filled(shape, fill, dtype=dtype)


@converts("new_empty_strided")
def new_empty(x: Value, shape: Sequence[Size], strides: Sequence[Size], *, dtype: str) -> Value:
    return filled(shape, 0, dtype=dtype)


@converts("new_ones")
def new_ones(x: Value, shape: Sequence[Size], *, dtype: str) -> Value:
    return filled(shape, 1, dtype=dtype)


@converts("full_like", "zeros_like", "empty_like", "fill.Scalar", "fill.Tensor", "zero")
def full_like(x: Value, fill: Operand = 0, *, dtype: str) -> Value:
    return filled(x.shape, fill, dtype=dtype)


@converts("ones_like")
def ones_like(x: Value, *, dtype: str) -> Value:
    return filled(x.shape, 1, dtype=dtype)


@converts("scalar_tensor")
def scalar_tensor(number: Scalar, *, dtype: str) -> Value:
    return as_tensor(number, dtype)


@converts("arange")
def arange_to(end: Scalar, *, dtype: str) -> Value:
    return arange(0, end, dtype=dtype)


@converts("arange.start", "arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: str) -> Value:
    fractional = any(isinstance(x, float) and not x.is_integer() for x in (start, end, step))
    if fractional and not ops.is_float(dtype):
        raise UnsupportedError(f"a range of {dtype} must have whole bounds and steps")
    span = calculate("sub", end, start)
    whole = all(dtype_of(x) == "int64" for x in (start, end, step))
    if whole and isinstance(step, int):
        count = maximum(ceildiv(as_size(span) * (1 if step > 0 else -1), abs(step)), 0)
    else:
        count = maximum(as_size(calculate("ceil", calculate("truediv", span, step))), 0)
    if step == 1 and isinstance(start, int | Expr):
        return ops.arange(count, start, dtype)
    exact = "int64" if whole else "float64"
    steps = ops.arange(count, 0, exact) * as_tensor(step, exact)
    return ops.cast(as_tensor(start, exact) + steps, dtype)
