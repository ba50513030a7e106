"""Undoes concatenations of pieces that already lie side by side.

A Python loop collects its results by `stack`, by `cat` onto the results so far, or by writing them
into a buffer. Once the loop is rolled, each of these comes down to one view of a scan output.
"""

from itertools import accumulate

from .. import ops
from ..ir import Graph, Index, Node, Value
from ..ir.indexing import any_index, flatten, strides, with_axis
from ..ir.rewrite import rewrite
from ..ir.sizes import symbols
from ..ops.concatenation import FAN_IN, Concat
from ..ops.primitive import static
from ..ops.views import base_of, constant_shift, source_of

# A view that needs divisions is slower to read than a copy of so few pieces is to make.
_FEW_PIECES = 4


def merge_concats(graph: Graph) -> None:
    rewrite(graph, _merge)


def _merge(node: Node) -> list[Value] | None:
    if not isinstance(node.op, Concat):
        return None
    axis = node.op.axis
    for pieces in [p for x in node.inputs for p in _pieces(x, axis)], node.inputs:
        merged = pieces[:1]
        for x in pieces[1:]:
            whole = _joined(merged[-1], x, axis, len(pieces) > _FEW_PIECES)
            merged[-1:] = [merged[-1], x] if whole is None else [whole]
        if len(merged) <= FAN_IN:
            break
    return None if merged == node.inputs else [ops.concat(merged, axis)]


def _pieces(x: Value, axis: int) -> list[Value]:
    """`x` as parts of the operands of an earlier concatenation, if it is a range of that."""
    base = base_of(x)
    if base.node is None or base.op != Concat(axis) or base.rank != x.rank:
        return [x]
    shift = constant_shift(any_index(x.shape), source_of(x))
    ends = list(accumulate(part.shape[axis] for part in base.node.inputs))
    others = [k for k in range(x.rank) if k != axis]
    if shift is None or any(shift[k] != 0 or x.shape[k] != base.shape[k] for k in others):
        return [x]
    low, high = shift[axis], shift[axis] + x.shape[axis]
    if not (isinstance(low, int) and isinstance(high, int)) or symbols(*ends):
        return [x]
    ranges = zip(base.node.inputs, static((0, *ends)), static(tuple(ends)), strict=False)
    return [
        ops.slice_axis(part, axis, max(low - start, 0), high - start)
        for part, start, end in ranges
        if start < high and low < end
    ]


def _joined(a: Value, b: Value, axis: int, may_divide: bool) -> Value | None:
    """One view that shows `a` and then `b`: either `a` goes on as it began, or it repeats."""
    base, period = base_of(a), a.shape[axis]
    if base is not base_of(b) or a is base or not isinstance(period, int):
        return None
    shape = with_axis(a.shape, axis, period + b.shape[axis])
    shift = constant_shift(source_of(a), source_of(b)) if a.shape == b.shape else None

    def continued(index: Index) -> Index:
        return source_of(a, index)

    def repeated(index: Index) -> Index:
        first = source_of(a, with_axis(index, axis, index[axis] % period))
        return tuple(i + index[axis] // period * d for i, d in zip(first, shift or (), strict=True))

    def earlier(index: Index) -> Index:
        return source_of(b, with_axis(index, axis, index[axis] - period))

    second = any_index(b.shape)
    second = with_axis(second, axis, second[axis] + period)
    for source in [continued] if shift is None else [continued, repeated]:
        even = may_divide or strides(flatten(source(any_index(shape)), base.shape), shape)
        if even and source(second) == source_of(b):
            return ops.view(base, shape, lambda *index: source(index))  # noqa: B023
    # A single row has no stride to go on with, but what follows it may have one to go back by.
    first = with_axis(any_index(a.shape), axis, 0)
    fits = period == 1 and earlier(first) == source_of(a, first)
    if fits and strides(flatten(earlier(any_index(shape)), base.shape), shape):
        return ops.view(base, shape, lambda *index: earlier(index))
    return None
