"""Moves into a loop the sums over its stacked states, so that those need not be stored.

`(stack(states) * c).sum(-1)` reads a tensor of steps x channels x states. It becomes a scan output
of the loop itself, whose rows are `(state * c[t]).sum(-1)`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .. import ops
from ..ir import Graph, Index, Loop, Node, Shape, Size, Value, building, emit
from ..ir import sizes as sz
from ..ir.control import is_fence
from ..ir.graph import append, originating
from ..ir.indexing import any_index, broadcast_index, map_index
from ..ir.rewrite import rewrite
from ..ops.contraction import Contract
from ..ops.elementwise import Pointwise
from ..ops.flow import induction_symbol
from ..ops.reductions import Reduce
from ..ops.views import Copy, View, base_of, source_of

_MOST_READERS = 32


class _OtherTrip(Exception):
    """A reader needs the rows of several trips at once."""


def last_state(node: Node) -> list[Value] | None:
    """A rule: the last of the stacked states is what the loop carries out."""
    maker = node.inputs[0].node if isinstance(node.op, View) else None
    if maker is None or not isinstance(loop := maker.op, Loop) or loop.trips is None:
        return None
    (body,), place = maker.bodies, maker.outputs.index(node.inputs[0])
    if loop.conditional or loop.varying or place < loop.carried:
        return None
    (t, *source), row, shape = source_of(node.output), body.outputs[place], node.output.shape
    states = body.outputs[: loop.carried]
    if t != (0 if loop.reverse else loop.trips - 1) or row not in states:
        return None
    last = maker.outputs[states.index(row)]
    return [ops.view(last, shape, lambda *index: map_index(tuple(source), shape, index))]


def absorb_readouts(graph: Graph, loop: Node, accepts: Callable[[Node], bool]) -> None:
    """`loop` is a node of `graph`. It is replaced, if the loop with its readouts is accepted."""
    assert isinstance(loop.op, Loop)
    place = graph.nodes.index(loop)
    later, readers = graph.nodes[place + 1 :], defaultdict[Value, list[Node | None]](list)
    for node in (n for n in later if not isinstance(n.op, View)):
        for x in node.reads():
            readers[base_of(x)].append(node)
    for x in graph.outputs:
        readers[base_of(x)].append(None)
    found = [_sums_of(x, readers) for x in loop.outputs[loop.op.carried :]]
    if not (sums := dict.fromkeys(node for some in found for node in some)):
        return
    # The loop waits for the other operands of the sums, and so must all that reads its results.
    dependent, waiting, free = set(loop.outputs), list[Node](), list[Node]()
    end = max(map(later.index, sums)) + 1
    for node in later[:end]:
        if dependent.isdisjoint(node.reads()):
            free.append(node)
        else:
            waiting.append(node)
            dependent.update(node.outputs)
    if any(map(is_fence, waiting)):
        return
    extended = _Extended(loop, dependent)
    try:
        layouts = [extended.add(node) for node in sums]
    except _OtherTrip:
        return
    if not accepts(extended.node):
        return
    graph.nodes = graph.nodes[:place] + free
    with building(graph), originating(loop.origin):
        results = emit(extended.node.op, loop.inputs, extended.node.bodies)
        replaced = dict(zip(loop.outputs, results, strict=False))
        for node, layout, whole in zip(sums, layouts, results[len(loop.outputs) :], strict=True):
            replaced[node.output] = ops.view(whole, node.output.shape, layout.stacked)
        for node in (n for n in (*waiting, *later[end:]) if n not in sums):
            append(node)
    rewrite(graph, lambda _: None, replaced)


def _sums_of(whole: Value, readers: dict[Value, list[Node | None]]) -> list[Node]:
    """The sums that a scan output ends in, or none if anything else needs it."""
    sums, pending, seen = list[Node](), list(readers[whole]), set[Node]()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        if node is None or len(seen) == _MOST_READERS:
            return []
        seen.add(node)
        if isinstance(node.op, Pointwise | Copy) and not node.op.may_fail(node):
            pending += readers[node.output]
        elif type(node.op) in (Reduce, Contract) and sz.at_most(2 * node.output.count, whole.count):
            sums.append(node)
        else:
            return []
    return sums


@dataclass(frozen=True)
class _Layout:
    """Where the trips lie in a result: one axis is `before` x trips x `after`."""

    axis: int
    before: Size
    trips: Size
    after: Size

    def row(self, x: Value, t: Size) -> tuple[Shape, Index]:
        """The shape of one trip's part of a value that has this axis, and its index map."""
        axis = self.axis
        shape = (*x.shape[:axis], self.before, self.after, *x.shape[axis + 1 :])
        i = any_index(shape)
        at = (i[axis] * self.trips + t) * self.after + i[axis + 1]
        return shape, source_of(x, (*i[:axis], at, *i[axis + 2 :]))

    def stacked(self, *i: Size) -> Index:
        """The index in the scan output of an element of the result."""
        rest, after = sz.divide(i[self.axis], self.after)
        before, t = sz.divide(rest, self.trips)
        return t, *i[: self.axis], before, after, *i[self.axis + 1 :]


class _Extended:
    """A copy of a loop, aside, that gains rows. It shares the nodes that the body had."""

    def __init__(self, node: Node, dependent: set[Value]) -> None:
        loop, (old,) = node.op, node.bodies
        assert isinstance(loop, Loop) and loop.trips is not None
        index = loop.index or induction_symbol(loop.trips)
        self._trips, self._t, self._dependent = loop.trips, index.size, dependent
        self._rows = dict(list(zip(node.outputs, old.outputs, strict=True))[loop.carried :])
        self._body = Graph(list(old.inputs), list(old.nodes), list(old.outputs))
        self._known: dict[tuple[Value, Shape, Index], Value] = {}
        self.node = Node(replace(loop, index=index), node.inputs, [self._body])

    def add(self, node: Node) -> _Layout:
        for layout in self._layouts(node):
            try:
                with building(self._body), originating(node.origin):
                    self._body.outputs.append(self._sum(node, layout))
                return layout
            except _OtherTrip:
                continue
        raise _OtherTrip

    def _layouts(self, node: Node) -> Iterator[_Layout]:
        """A batched matmul has often merged the trips with the axes beside them."""
        op, shape = node.op, node.output.shape
        assert isinstance(op, Reduce | Contract)
        shapes = [row.shape for row in self._rows.values()]
        runs = (x[i:j] for x in shapes for j in range(len(x) + 1) for i in range(j))
        afters = dict.fromkeys([1, *map(sz.product, runs)])
        for axis, extent in enumerate(shape[: -op.depth if isinstance(op, Reduce) else op.batch]):
            for after in afters:
                before, rest = sz.divide(extent, self._trips * after)
                if rest == 0 and before * self._trips * after == extent:
                    yield _Layout(axis, before, self._trips, after)

    def _sum(self, node: Node, layout: _Layout) -> Value:
        operands = [self._part(base_of(x), *layout.row(x, self._t)) for x in node.inputs]
        op = Contract(node.op.batch + 1) if isinstance(node.op, Contract) else node.op
        return emit(op, operands)[0]

    def _part(self, base: Value, shape: Shape, source: Index) -> Value:
        key = base, shape, source
        if key not in self._known:
            self._known[key] = self._new_part(*key)
        return self._known[key]

    def _new_part(self, base: Value, shape: Shape, source: Index) -> Value:
        if base in self._rows and source[0] == self._t:
            base, source = self._rows[base], source[1:]
        elif base in self._dependent:
            if not (base.node and isinstance(base.op, Pointwise | Copy)):
                raise _OtherTrip
            reads = ((x, broadcast_index(source, x.shape)) for x in base.node.inputs)
            operands = [self._part(base_of(x), shape, source_of(x, index)) for x, index in reads]
            with originating(base.node.origin):
                return operands[0] if isinstance(base.op, Copy) else emit(base.op, operands)[0]
        return ops.view(base, shape, lambda *index: map_index(source, shape, index))
