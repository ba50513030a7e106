"""Makes views of the reads and writes whose indices move with time.

These are a loop's `x[t]`, a lookup of frames, and an overlap-add such as the inverse STFT's.
"""

from collections import defaultdict
from functools import reduce
from operator import add

from .. import ops
from ..ir import Expr, Graph, Loop, Node, Size, Symbol, Value
from ..ir import sizes as sz
from ..ir.control import size_symbols
from ..ir.indexing import any_index, axis_symbols, broadcast_index, is_axis, map_index, with_axis
from ..ir.ranges import bounds
from ..ir.rewrite import rewrite
from ..ops.concatenation import Concat
from ..ops.lookups import Gather, Scatter
from ..ops.views import View, base_of
from .clock import Clock
from .elements import reader


def restate_subscripts(graph: Graph, clock: Clock) -> None:
    readers = defaultdict[Value, list[Node | None]](list, {x: [None] for x in graph.outputs})
    for node in graph.walk():
        for x in node.inputs + [y for body in node.bodies for y in body.outputs]:
            readers[x].append(node)

    def rule(node: Node) -> list[Value] | None:
        match node.op:
            case Loop(trips=Expr() as trips) as loop if clock.grows(trips):
                _scan_subscripts(node, loop, clock)
            case Gather(axis=axis) if clock.grows(node.inputs[0].shape[axis]):
                return _window(node, axis)
            case Scatter(combine="add") if clock.grows(node.inputs[1].shape[0]):
                return _overlap_add(node, clock)
            case Concat(axis=axis) if clock.grows(node.inputs[-1].shape[axis]):
                return _with_less_padding(node, axis, readers[node.output], clock)
        return None

    rewrite(graph, rule)


def _scan_subscripts(node: Node, loop: Loop, clock: Clock) -> None:
    """What a trip reads of a whole sequence becomes its row of a scan input."""
    (body,), index, trips = node.bodies, loop.index, loop.trips or 0
    outer = {x for x in body.captures() if clock.is_in(*base_of(x).shape)}
    for inner in list(body.nodes) if index else ():
        if not (isinstance(op := inner.op, View) and index and inner.inputs[0] in outer):
            continue
        x = inner.output
        if index not in size_symbols(inner) or index in sz.symbols(*x.shape):
            continue

        def source(t: Size, *place: Size, op: View = op, index: Symbol = index) -> list[Size]:
            moved = dict(zip(axis_symbols(op.shape), place, strict=True)) | {index: t}
            return [sz.substitute(i, moved) for i in op.source]

        node.inputs.append(ops.view(inner.inputs[0], (trips, *x.shape), source))
        body.nodes.remove(inner)
        x.node = None
        body.inputs.append(x)


def _window(node: Node, axis: int) -> list[Value] | None:
    (x, places), shape = node.inputs, node.output.shape
    index = any_index(shape)
    place = reader()(places, broadcast_index(index, places.shape))
    if not isinstance(place, int | Expr):
        return None
    source = with_axis(broadcast_index(index, x.shape), axis, place)
    return [ops.view(x, shape, lambda *index: map_index(source, shape, index))]


def _overlap_add(node: Node, clock: Clock) -> list[Value] | None:
    """Frame `t` is added from row `t * hop` on. So each hop is a sum of a few frames' parts."""
    table, rows, updates = node.inputs
    place = reader()(rows, any_index(rows.shape))
    if not isinstance(place, Expr):
        return None
    (k,), (count,), (total, width) = axis_symbols(rows.shape), rows.shape, table.shape
    size = 1
    for atom in place.atoms:
        if isinstance(atom, sz.Binary) and atom.a == k.size and isinstance(atom.b, int):
            size = atom.b
    frames = count // size
    t, j = any_index((frames, size))
    first, hop = (sz.substitute(place, {k: n}) for n in (0, size))
    if first != 0 or not isinstance(hop, int) or hop < 1 or frames * size != count:
        return None
    if sz.substitute(place, {k: t * size + j}) != t * hop + j:
        return None
    parts = -(-size // hop)
    whole = ops.pad(
        ops.reshape(updates, (frames, size, width)),
        [(parts - 1, parts - 1), (0, parts * hop - size)],
    )
    hops = frames + parts - 1
    shifted = (
        ops.narrow(ops.narrow(whole, 0, parts - 1 - part, hops), 1, part * hop, hop)
        for part in reversed(range(parts))
    )
    added = ops.reshape(reduce(add, shifted), (hops * hop, width))
    if not sz.at_most(total, hops * hop):
        added = ops.pad(added, [(0, sz.maximum(total - hops * hop, 0))])
    added = ops.narrow(added, 0, 0, total)
    start = base_of(table).data
    return [added if start is not None and not start.any() else table + added]


def _with_less_padding(
    node: Node, axis: int, readers: list[Node | None], clock: Clock
) -> list[Value] | None:
    """A tensor is padded by a whole length and then cut, to fit it to a length. Less will do."""
    *parts, last = node.inputs
    if base_of(last).count != 1 or not all(x and isinstance(x.op, View) for x in readers):
        return None
    needed = [0]
    for view in (x.op for x in readers if x and isinstance(x.op, View)):
        end = view.source[axis] + 1 - sum(x.shape[axis] for x in parts)
        for symbol in filter(is_axis, sz.symbols(end)):
            end = bounds(end, symbol)[1]
        if not sz.symbols(end) <= {clock.symbol} or clock.grows(end):
            return None
        needed.append(clock.largest(end))
    margin = ops.view(last, with_axis(last.shape, axis, max(needed)), lambda *_: [0] * last.rank)
    return [ops.concat([*parts, margin], axis)]
