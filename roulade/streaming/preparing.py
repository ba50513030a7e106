"""Restates an offline graph so that views alone move along time."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from .. import ops
from ..ir import Graph, If, Node, Require, Size, Symbol, Value
from ..ir import sizes as sz
from ..simplify import eliminate_common_subexpressions, remove_dead
from .bands import narrow_to_bands
from .clock import FAR, Clock
from .copying import Copier
from .roles import refuse
from .subscripts import restate_subscripts


class Prepared(NamedTuple):
    graph: Graph
    clock: Clock
    least: int  # The length from which `graph` computes what the offline one does.


def prepare(offline: Graph, time: Symbol) -> Prepared:
    clock = Clock(Symbol(time.name, 1, _longest(offline, time)))
    copier = _Steady(clock, time)
    graph = copier.body(offline)
    remove_dead(graph)
    for stage in restate_subscripts, narrow_to_bands:
        stage(graph, clock)
        remove_dead(graph)
    eliminate_common_subexpressions(graph)
    remove_dead(graph)
    return Prepared(graph, clock, copier.least)


def _longest(graph: Graph, time: Symbol) -> Size | None:
    """A rule may end the stream, as that of a table of positions does."""
    clock, high = Clock(time), time.high
    for guard in (node.op.guard for node in graph.nodes if isinstance(node.op, Require)):
        if sz.symbols(guard) == {time} and clock.rate(guard) < 0:
            broken = bisect_left(range(FAR), True, key=lambda n: sz.evaluate(guard, {time: n}) < 0)
            high = broken - 1 if high is None else sz.minimum(high, broken - 1)
    return high


class _Steady(Copier):
    """Of a branch that the length decides, keeps the side that a long stream takes."""

    def __init__(self, clock: Clock, time: Symbol) -> None:
        super().__init__({time: clock.symbol.size}, {})
        self.clock, self.least = clock, max(int(time.interval[0]), 1)

    def node(self, node: Node) -> Sequence[Value]:
        truth = ops.known_size(self[node.inputs[0]]) if isinstance(node.op, If) else None
        if truth is None or not self.clock.is_in(truth):
            return super().node(node)
        if not isinstance(steady := self.clock.steady(truth), int):
            refuse(
                node, f"branches on the length of the stream, {self.clock.symbol}, at any length"
            )
        self.least = max(self.least, self.clock.settling(truth))
        return self.branch(node, bool(steady))
