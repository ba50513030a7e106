"""Operators that walk along an axis: running totals, sorting, and picking out by a mask."""

import math
from dataclasses import dataclass

from ..ir import Node, Size, Type, Value, emit
from ..ir.sizes import product
from .checks import axis_of
from .concatenation import pad, stack
from .elementwise import apply, arange, cast, where
from .flow import data_dim
from .lookups import put, take_along
from .loops import scan
from .primitive import Kind, Primitive
from .reductions import identity, reduce, running_dtype, sum_of, widened
from .terms import is_float
from .views import copy, full, move_axis, narrow, reshape, unsqueeze

_STEPS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
_FEW_OF = 64  # A `top_k` of at most one in so many does not sort them all.


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The indices that sort each row of a matrix, stably. NaN is the largest value.

    The matrix is no view, and its dtype has 64 bits.
    """

    descending: bool
    kind = Kind.OPAQUE

    def infer(self, node: Node) -> list[Type]:
        return [Type(node.inputs[0].shape, "int64")]

    def flops(self, node: Node) -> Size:
        return 100 * node.output.count


def cumulative(
    function: str, x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    """A running "sum", "prod", "max" or "min". An exclusive one leaves each element itself out."""
    rows = move_axis(x, axis, 0)
    dtype = running_dtype(rows, 0) if function == "prod" else widened(x).dtype
    if function == "sum" and is_float(dtype):
        dtype = "float64"  # As in PyTorch.

    def step(total: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        after = apply(_STEPS[function], total[0], cast(row[0], dtype))
        return [after], [cast(total[0] if exclusive else after, x.dtype)]

    start = full(rows.shape[1:], identity(function, dtype), dtype)
    return move_axis(scan(step, [start], [rows], rows.shape[0], reverse)[1][0], 0, axis)


def sort(x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    """The sorted values, and where each came from. Equal values keep their order."""
    axis = axis_of(axis, x.rank)
    rows = move_axis(x, axis, -1)
    if 0 in x.shape or x.shape[axis] == 1:
        return x, full(x.shape, 0, "int64")
    wide = "float64" if is_float(x.dtype) else "uint64" if x.dtype == "uint64" else "int64"
    matrix = copy(cast(reshape(rows, (product(rows.shape[:-1]), rows.shape[-1])), wide))
    order = move_axis(reshape(emit(ArgSort(descending), [matrix])[0], rows.shape), -1, axis)
    return take_along(x, order, axis), order


def top_k(x: Value, k: Size, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """The first `k` of `sort`.

    The k largest lie in the k blocks with the largest maxima, so the other blocks are not sorted.
    """
    rows = move_axis(x, axis, -1)
    *batch, count = rows.shape
    is_few = isinstance(k, int) and isinstance(count, int) and 0 < k <= count // _FEW_OF
    if not (is_few and largest and is_float(x.dtype)):
        values, order = sort(x, axis, largest)
        return narrow(values, axis, 0, k), narrow(order, axis, 0, k)
    assert isinstance(k, int) and isinstance(count, int)
    width = 1 << math.isqrt(count // k).bit_length() - 1
    padded = pad(rows, [*((0, 0) for _ in batch), (0, -count % width)], fill=-math.inf)
    best = sort(reduce("max", reshape(padded, (*batch, -(-count // width), width)), -1), -1, True)
    blocks = sort(narrow(best[1], -1, 0, k), -1)[0]  # In their order, which settles ties.
    places = reshape(unsqueeze(blocks, -1) * width + arange(width), (*batch, k * width))
    values, order = (narrow(y, -1, 0, k) for y in sort(take_along(padded, places, -1), -1, True))
    return move_axis(values, -1, axis), move_axis(take_along(places, order, -1), -1, axis)


def nonzero(x: Value) -> Value:
    """The indices of the elements that are not 0, as [count, rank]. The count depends on data."""
    found = reshape(cast(x, "bool"), (x.count,))
    ones = cast(found, "int64")
    count = data_dim(sum_of(ones))
    # Each position moves to its rank among those found, and all the others to one spare slot.
    slots = where(found, cumulative("sum", ones, 0, exclusive=True), x.count)
    flat = narrow(put(full((x.count + 1,), 0, "int64"), [slots], arange(x.count)), 0, 0, count)
    if x.rank == 0 or count == 0:
        return full((count, x.rank), 0, "int64")
    columns = [apply("fmod", flat / product(x.shape[k + 1 :]), n) for k, n in enumerate(x.shape)]
    return stack(columns, 1)
