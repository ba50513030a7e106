"""Sorting, selecting, searching, and picking out by a mask."""

import math
from dataclasses import dataclass

from ..ir import Node, Size, Type, Value, emit
from ..ir.sizes import ceildiv, minimum, product
from .bits import bit_cast
from .checks import axis_of, require
from .concatenation import pad, stack
from .elementwise import apply, arange, as_value, cast, clamp, fmod, is_nan, where
from .flow import data_dim
from .lookups import Gather, take_along
from .loops import while_loop
from .primitive import Kind, Primitive
from .reductions import identity, reduce, sum_of, widened
from .terms import is_float
from .views import copy, full, move_axis, narrow, reshape, unsqueeze

_FEW_OF = 64  # A `top_k` of at most one in so many looks at the maxima of blocks first.
_BLOCK = 64  # Their width, where the length is symbolic.


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The indices that sort each row of a matrix, stably. NaN is the largest value.

    The matrix is no view, and its dtype has 64 bits.
    """

    descending: bool
    kind = Kind.OPAQUE

    def infer(self, node: Node) -> list[Type]:
        return [Type(node.inputs[0].shape, "int64")]

    def wanted(self, node: Node) -> Size:
        """How many indices of each row must be in their places."""
        return node.output.shape[1]

    def flops(self, node: Node) -> Size:
        return 20 * node.output.count + 80 * node.output.shape[0] * self.wanted(node)


@dataclass(frozen=True)
class ArgSelect(ArgSort):
    """An `ArgSort` of which only the first `count` indices of each row are read."""

    count: Size

    def wanted(self, node: Node) -> Size:
        return self.count


@dataclass(frozen=True)
class Compact(Primitive):
    """The positions of the first `count` true elements of a vector, or 0 for those it lacks."""

    count: Size
    kind = Kind.OPAQUE

    def infer(self, node: Node) -> list[Type]:
        return [Type((self.count,), "int64")]

    def flops(self, node: Node) -> Size:
        return node.inputs[0].count


def sort(x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    """The sorted values, and where each came from. Equal values keep their order."""
    return _first(x, x.shape[axis_of(axis, x.rank)], axis, descending)


def top_k(x: Value, k: Size, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """The first `k` of `sort`, in time linear in the length.

    The k largest lie in the k blocks with the largest maxima, which are found in vectors. So do the
    least, with minima.
    """
    rows = move_axis(x, axis, -1)
    *batch, count = rows.shape
    require(k, count, f"{k} elements cannot be taken from {count}")
    is_few = isinstance(k, int) and k > 0 and (not isinstance(count, int) or k * _FEW_OF <= count)
    if not is_few or x.dtype == "bool":
        return _first(x, k, axis, largest)
    assert isinstance(k, int)
    width = 1 << math.isqrt(count // k).bit_length() - 1 if isinstance(count, int) else _BLOCK
    number = ceildiv(count, width)
    kept = minimum(k, number)
    last = identity("max", x.dtype) if largest else _greatest(x.dtype)
    padded = pad(rows, [*((0, 0) for _ in batch), (0, number * width - count)], fill=last)
    padded = narrow(padded, -1, 0, number * width)
    keys = _ranks(padded) if is_float(x.dtype) and not largest else padded
    best = reduce("max" if largest else "min", reshape(keys, (*batch, number, width)), -1)
    blocks = sort(_first(best, kept, -1, largest)[1], -1)[0]  # In their order, which settles ties.
    places = reshape(unsqueeze(blocks, -1) * width + arange(width), (*batch, kept * width))
    values, order = _first(take_along(padded, places, -1), k, -1, largest)
    return move_axis(values, -1, axis), move_axis(take_along(places, order, -1), -1, axis)


def _greatest(dtype: str) -> float:
    return math.nan if is_float(dtype) else identity("min", dtype)


def _ranks(x: Value) -> Value:
    """Integers that sort as the floats do. A minimum of floats would be NaN, which sorts last."""
    wide = widened(x)
    pattern = bit_cast(wide, wide.dtype.replace("float", "int"))
    top = identity("min", pattern.dtype)
    return where(is_nan(wide), top, where(pattern < 0, -(pattern & top), pattern))


def _first(x: Value, k: Size, axis: int, descending: bool) -> tuple[Value, Value]:
    rows = move_axis(x, axis, -1)
    *batch, count = rows.shape
    if 0 in x.shape or count == 1:
        return narrow(x, axis, 0, k), narrow(full(x.shape, 0, "int64"), axis, 0, k)
    wide = "float64" if is_float(x.dtype) else "uint64" if x.dtype == "uint64" else "int64"
    matrix = copy(cast(reshape(rows, (product(batch), count)), wide))
    op = ArgSort(descending) if k == count else ArgSelect(descending, k)
    order = move_axis(narrow(reshape(emit(op, [matrix])[0], rows.shape), -1, 0, k), -1, axis)
    return take_along(x, order, axis), order


def search_sorted(edges: Value, x: Value, right: bool = False) -> Value:
    """Where each of `x` belongs in the last axis of `edges`, by binary search.

    `edges` is a vector, or has the leading axes of `x`. The probes are PyTorch's, so the two agree
    even on NaN.
    """
    count = edges.shape[-1]
    if count == 0:
        return full(x.shape, 0, "int64")
    values = reshape(x, (x.count,)) if edges.rank == 1 else x

    last = as_value(count - 1, "int64")

    def halve(low: Value, high: Value) -> list[Value]:
        middle = apply("shift_right", low + high, 1)
        edge = emit(Gather(edges.rank - 1), [edges, clamp(middle, None, last)])[0]
        is_before = (high <= low) | (values < edge if right else values <= edge)
        return [where(is_before, low, middle + 1), where(is_before, middle, high)]

    bounds = [full(values.shape, 0, "int64"), full(values.shape, 0, "int64") + count]
    if isinstance(count, int):
        for _ in range(count.bit_length()):
            bounds = halve(*bounds)
    else:

        def step(_: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            left, *bounds = carried
            return left > 1, [left / 2, *halve(*bounds)], []

        left = as_value(count, "int64")
        bounds = while_loop(step, left > 0, [left, *bounds], 64)[0][1:]
    return reshape(bounds[0], x.shape)


def nonzero(x: Value) -> Value:
    """The indices of the elements that are not 0, as [count, rank]. The count depends on data."""
    found = reshape(cast(x, "bool"), (x.count,))
    narrowest = "int32" if isinstance(x.count, int) and x.count < 2**31 else "int64"
    count = data_dim(sum_of(cast(found, narrowest)))
    if x.rank == 0 or count == 0:
        return full((count, x.rank), 0, "int64")
    flat = emit(Compact(count), [found])[0]
    columns = [*(flat / product(x.shape[k:]) for k in range(1, x.rank)), flat]
    return stack([columns[0], *map(fmod, columns[1:], x.shape[1:])], 1)
