"""`out[t] = y`, into a carried tensor that the body does not read, becomes a scan output."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from .. import ops
from ..ir import Graph, Index, Loop, Node, Size, Symbol, Value, building, emit
from ..ir import sizes as sz
from ..ir.indexing import (
    any_index,
    broadcast_index,
    flatten,
    inverse,
    strides,
    unflatten,
    with_axis,
)
from ..ir.ranges import is_within
from ..ir.rewrite import rewrite
from ..ops.appends import end_to_end, unreshaped
from ..ops.concatenation import Concat
from ..ops.counters import uncopied
from ..ops.elementwise import Elementwise
from ..ops.lookups import Scatter
from ..ops.views import base_of, source_of
from .subscripts import Subscripts


class _Write(NamedTuple):
    """Element `index` of `part` goes to `target(index)`. The rest of the tensor stays."""

    part: Value
    target: Callable[[Index], Index]


class _Tiling(NamedTuple):
    """Boxes that the trips write side by side along `axis`. The first has its `corner` here."""

    part: Value
    order: tuple[int, ...]  # The box with its axes in this order is `part`, reshaped.
    box: tuple[Size, ...]
    corner: Index
    axis: int
    backwards: bool

    def result(self, first: Value, rows: Value) -> Value:
        rows = ops.reshape(rows, (rows.shape[0], *(self.box[k] for k in self.order)))
        rows = ops.transpose(rows, (0, *(k + 1 for k in inverse(self.order))))
        whole, axis = end_to_end(rows, self.axis, self.backwards), self.axis
        start = self.corner[axis] + self.backwards * (self.box[axis] - whole.shape[axis])
        # A loop with no trips may start anywhere.
        start = sz.minimum(sz.maximum(start, 0), first.shape[axis] - whole.shape[axis])
        return _overwritten(first, with_axis(self.corner, axis, start), whole)


def stack_writes(graph: Graph) -> None:
    rewrite(graph, _stack_writes)


def _stack_writes(node: Node) -> list[Value] | None:
    loop = node.op
    if not isinstance(loop, Loop) or loop.index is None or loop.conditional or loop.reverse:
        return None
    (body,), subscripts, count = node.bodies, Subscripts(), len(node.outputs)
    inner = {loop.index, *(s for n in (node, *body.nodes) for s in n.op.defines())}
    tilings = {}
    for k, (x, after) in enumerate(zip(body.inputs[: loop.carried], body.outputs, strict=False)):
        with building(body):
            write = None if loop.resizes(x) else _write_of(x, uncopied(after), subscripts)
        tiling = write and _tiling(write, x, loop, inner)
        if tiling and not _is_read(body, k, tiling.part):
            tilings[k], body.outputs[k] = tiling, x
            body.outputs.append(unreshaped(tiling.part))
    if not tilings:
        return None
    results = emit(loop, node.inputs, [body])
    for (k, tiling), rows in zip(tilings.items(), results[count:], strict=True):
        results = [*results[:k], tiling.result(node.inputs[k], rows), *results[k + 1 :]]
    return results[:count]


def _write_of(x: Value, after: Value, subscripts: Subscripts) -> _Write | None:
    made = base_of(after).node
    if made and made.op == Scatter("replace"):
        return _scattered(x, after, made, subscripts)
    if after.node and after.op == Elementwise("where") and after.node.inputs[2] is x:
        mask, new, _ = after.node.inputs
        return _masked(after, mask, new, subscripts)
    write = _Write(after, lambda index: index)
    while (narrower := _spliced(x, write)) is not None:
        write = narrower
    return write


def _scattered(x: Value, after: Value, node: Node, subscripts: Subscripts) -> _Write | None:
    """The table must be `x` rearranged, and `after` the result put back."""
    table, rows, updates = node.inputs
    if base_of(table) is not x or table.count != x.count:
        return None
    if source_of(table, source_of(after)) != any_index(x.shape):
        return None
    if subscripts.at(rows, any_index(rows.shape)) is None:
        return None

    def target(index: Index) -> Index:
        row = subscripts.at(rows, index[:1])
        return source_of(table, (-1 if row is None else row, index[1]))

    return _Write(updates, target)


def _masked(after: Value, mask: Value, new: Value, subscripts: Subscripts) -> _Write | None:
    """`where(arange(n) == t, new, x)`, if `t` is proven to be among those."""
    test, shape = base_of(mask).node, after.shape
    if test is None or test.op != Elementwise("equal"):
        return None
    index = source_of(mask, broadcast_index(any_index(shape), mask.shape))
    a, b = (subscripts.at(y, broadcast_index(index, y.shape)) for y in test.inputs)
    line = None if a is None or b is None else strides(a - b, shape)
    if line is None or [step for step in line[1] if step != 0] not in ([1], [-1]):
        return None
    offset, steps = line
    axis, place = next((k, -offset * step) for k, step in enumerate(steps) if step != 0)
    if not is_within(place, shape[axis]):
        return None
    part = ops.narrow(ops.broadcast_to(new, shape), axis, place, 1)
    return _Write(part, lambda index: with_axis(index, axis, place))


def _spliced(x: Value, write: _Write) -> _Write | None:
    """A smaller write, if the part is a concatenation in which all pieces but one stay put."""
    joined = unreshaped(write.part)
    if joined.node is None or not isinstance(joined.op, Concat):
        return None
    axis, pieces = joined.op.axis, joined.node.inputs

    def placed(piece: Value, start: Size) -> _Write:
        def target(index: Index) -> Index:
            index = with_axis(index, axis, start + index[axis])
            if joined is not write.part:
                index = unflatten(flatten(index, joined.shape), write.part.shape)
            return write.target(index)

        return _Write(piece, target)

    starts = accumulate((piece.shape[axis] for piece in pieces), initial=0)
    changed = [
        new
        for new in map(placed, pieces, starts)
        if base_of(new.part) is not x
        or source_of(new.part) != new.target(any_index(new.part.shape))
    ]
    return changed[0] if len(changed) == 1 else None


def _tiling(write: _Write, x: Value, loop: Loop, inner: set[Symbol]) -> _Tiling | None:
    part, index = write.part, loop.index
    assert index and loop.trips is not None
    if inner & sz.symbols(*part.shape) or 0 in part.shape:
        return None
    low, high = write.target((0,) * part.rank), write.target(tuple(n - 1 for n in part.shape))
    moving = [k for k, i in enumerate(low) if index in sz.symbols(i)]
    if len(moving) != 1:
        return None
    (axis,), corner = moving, tuple(sz.substitute(i, {index: 0}) for i in low)
    box = tuple(j - i + 1 for i, j in zip(low, high, strict=True))
    step, others = sz.stride(low[axis], index), [k for k in range(x.rank) if k != axis]
    if step not in (box[axis], -box[axis]) or inner & sz.symbols(*box, *corner):
        return None
    fits = (is_within(i[k], x.shape[k]) for k in others for i in (low, high))
    if sz.product(box) != part.count or not (sz.at_most(1, loop.trips) or all(fits)):
        return None
    place = any_index(box)
    for order in tuple(range(x.rank)), (axis, *others):
        position = flatten([place[k] for k in order], [box[k] for k in order])
        if write.target(unflatten(position, part.shape)) == tuple(
            map(sum, zip(low, place, strict=True))
        ):
            return _Tiling(part, order, box, corner, axis, step != box[axis])
    return None


def _is_read(body: Graph, place: int, part: Value) -> bool:
    """Whether anything but its own write needs a carried value."""
    needed = {part, *body.outputs[:place], *body.outputs[place + 1 :]}
    for node in reversed(body.nodes):
        if node.bodies or node.op.defines() or not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
    return body.inputs[place] in needed


def _overwritten(x: Value, corner: Index, part: Value) -> Value:
    axis = next((k for k in range(x.rank) if x.shape[k] != part.shape[k]), None)
    if axis is None:
        return part
    start, count = corner[axis], part.shape[axis]
    middle = _overwritten(ops.narrow(x, axis, start, count), corner, part)
    after = ops.narrow(x, axis, start + count, x.shape[axis] - start - count)
    return ops.concat([ops.narrow(x, axis, 0, start), middle, after], axis)
