"""Takes back into a loop the first trips that were traced apart from it.

Python code often starts from `None` or from 0, so its first trip is traced by itself, and then
turns out to compute what the body does. The body at index -1 is unified with the nodes that give
the loop's first values. That finds what the carried values would have been one trip earlier.
"""

from collections import defaultdict

from .. import ops
from ..ir import Graph, Loop, Node, Require, Size, Value, building
from ..ir import sizes as sz
from ..ir.ranges import is_within
from ..ir.rewrite import replay, rewrite
from ..ops.appends import unreshaped
from ..ops.concatenation import Concat
from ..ops.elementwise import Pointwise
from ..ops.primitive import Primitive, identity_of
from ..ops.speculation import is_speculable
from ..ops.views import base_of, source_of
from ..simplify import remove_dead
from .repeats import definition, viewed

_MOST = 2  # Trips that are taken back into one loop.


def absorb_peeled(graph: Graph) -> None:
    for _ in range(_MOST):
        if not sum(map(_absorb_in, graph.with_bodies())):
            return
        remove_dead(graph)


def _absorb_in(graph: Graph) -> bool:
    loops = {node for node in graph.nodes if _is_plain(node)}
    if not loops:
        return False
    guards = {node.op.guard for node in graph.nodes if isinstance(node.op, Require)}
    # For a scan output, the concatenations that put something before it.
    concats = defaultdict[Value, list[tuple[Node, int]]](list)
    for node in graph.nodes:
        for k, x in enumerate(node.inputs if isinstance(node.op, Concat) else ()):
            concats[base_of(x)] += [(node, k - 1)] * (k > 0)
    order = {x: k for k, node in enumerate(graph.nodes) for x in node.outputs}
    replaced: dict[Value, Value] = {}

    def is_ready(x: Value, whole: Value) -> bool:
        return base_of(x) not in replaced and order.get(base_of(x), -1) < order[whole]

    def rule(node: Node) -> list[Value] | None:
        if node not in loops or not isinstance(node.op, Loop):
            return None
        trip, carried = _EarlierTrip(node, node.op), node.op.carried
        if not all(map(trip.gives, range(carried), node.inputs)) or not trip.computes():
            return None
        before = [
            (concat, k, place)
            for place, whole in enumerate(node.outputs[carried:])
            for concat, k in concats[whole]
            if is_ready(concat.inputs[k], whole) and trip.gives(carried + place, concat.inputs[k])
        ]
        if not trip.is_safe(guards):
            return None
        last, wholes = trip.longer_loop()
        for concat, k, place in before:
            concat.inputs[k] = ops.reshape(ops.select(wholes[place], 0, 0), concat.inputs[k].shape)
        return last + [ops.narrow(x, 0, 1, x.shape[0] - 1) for x in wholes]

    rewrite(graph, rule, replaced)
    return bool(replaced)


def _is_plain(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Loop) or op.conditional or op.reverse or op.varying or not op.carried:
        return False
    # Extents that follow the index might be negative one trip earlier.
    extents = (n for inner in node.bodies[0].nodes for x in inner.outputs for n in x.shape)
    flat = op.index not in sz.symbols(*extents) and all(
        isinstance(inner.op, Primitive | Require) for inner in node.bodies[0].nodes
    )
    return flat and len(node.inputs) == op.carried


class _EarlierTrip:
    """The body at index -1, and what has been found of it before the loop."""

    def __init__(self, node: Node, loop: Loop) -> None:
        self.node, self.loop = node, loop
        self.trip = Graph([Value(*x.type) for x in node.bodies[0].inputs])
        with building(self.trip):
            self.trip.outputs = self._replay(self.trip.inputs, -1)
        self.own = {*self.trip.inputs, *(x for inner in self.trip.nodes for x in inner.outputs)}
        self.found: dict[Value, Value] = {}

    def gives(self, place: int, outer: Value) -> bool:
        """Whether an output of the trip is a value from before the loop, in any shape."""
        x, found = self.trip.outputs[place], dict(self.found)
        if x.count != outer.count or x.dtype != outer.dtype:
            return False
        pending = [(x, ops.reshape(_at_its_source(outer), x.shape))]
        while pending:
            if (more := self._unify(*pending.pop(), found)) is None:
                return False
            pending += more
        self.found = found
        return True

    def computes(self) -> bool:
        """Whether any work was found. What only passes values on matches anything."""
        return any(x.node for x in self.found)

    def is_safe(self, guards: set[Size]) -> bool:
        """Whether all of it either ran before the loop, as these checks did, or cannot fail."""
        ran = {y for x in self.found if x.node for y in (x, *x.node.inputs)}
        return all(
            node.op.guard in guards or sz.at_most(0, node.op.guard)
            if isinstance(node.op, Require)
            else node.output in ran or is_speculable(node)
            for node in self.trip.nodes
        )

    def longer_loop(self) -> tuple[list[Value], list[Value]]:
        def step(index: Size, carried: list[Value]) -> tuple[list[Value], list[Value]]:
            outputs = self._replay(carried, index - 1)
            return outputs[: len(carried)], outputs[len(carried) :]

        pairs = zip(self.trip.inputs, self.node.inputs, strict=True)
        starts = [self.found.get(x, first) for x, first in pairs]
        return ops.for_loop(step, starts, (self.loop.trips or 0) + 1)

    def _unify(
        self, x: Value, outer: Value, found: dict[Value, Value]
    ) -> list[tuple[Value, Value]] | None:
        """What else must be the same for two values of one type to be, or None if they are not."""
        own, other = viewed(x), viewed(outer)
        base = own.base
        if base not in self.own:
            return [] if _are_same(x, outer) else None
        if base in self.trip.inputs and unreshaped(x) is base:
            match = ops.reshape(outer, base.shape)
        elif base in self.trip.inputs and other.base.count == 1:
            match = ops.broadcast_to(ops.reshape(other.base, ()), base.shape)
        elif (own.source, base.type) == (other.source, other.base.type):
            match = other.base
        else:
            return None
        if base in found:
            return [] if _are_same(found[base], match) else None
        found[base] = match
        if base.node is None:
            return []
        made = definition(match)
        if made is None or made.op != base.op or len(made.inputs) != len(base.node.inputs):
            return None
        pairs = list(zip(base.node.inputs, made.inputs, strict=True))
        if isinstance(made.op, Pointwise):  # A start of 0 is a scalar.
            pairs = [(a, ops.broadcast_to(b, a.shape) if b.count == 1 else b) for a, b in pairs]
        return pairs if all(a.type == b.type for a, b in pairs) else None

    def _replay(self, carried: list[Value], index: Size) -> list[Value]:
        (body,), sizes = self.node.bodies, {self.loop.index: index} if self.loop.index else {}
        values = dict(zip(body.inputs, carried, strict=True))
        replay(body.nodes, values, sizes)
        return [values.get(x, x) for x in body.outputs]


def _at_its_source(x: Value) -> Value:
    """A new view for `x`, whose own may come after the loop. It sees into the head of a buffer."""
    base = base_of(x)
    if base.node and isinstance(base.op, Concat):
        head, axis = base.node.inputs[0], base.op.axis
        base = head if is_within(source_of(x)[axis], head.shape[axis]) else base
    return ops.view(base, x.shape, lambda *index: source_of(x, index))


def _are_same(a: Value, b: Value) -> bool:
    if viewed(a) == viewed(b):
        return True
    x, y = (base_of(value) if base_of(value).count == 1 else value for value in (a, b))
    if x.data is None or y.data is None:
        return False
    return identity_of(x.data.squeeze()) == identity_of(y.data.squeeze())
