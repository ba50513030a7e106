"""Finds each tensor's role, and how many of its past rows must outlast a call.

A node computes a row as soon as all its operands have theirs. An operand that is ahead of that, or
that a window looks back on, keeps a tail. So windows and the delays of branches are the same thing.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

import numpy as np

from ..ir import Graph, Loop, Node, Require, Value
from ..ir import sizes as sz
from ..ir.control import size_symbols
from ..ir.indexing import is_axis
from ..ops.concatenation import Concat
from ..ops.elementwise import Iota
from ..ops.views import View, base_of
from .axes import result_axis
from .bands import NO_BAND
from .clock import Clock, Progress, existing, horizon
from .roles import Early, Late, Layout, Role, Stream, name_of, refuse
from .views import ROW, Reach, Reading, extremes, has_clamps, read_fixed, read_growing


@dataclass(frozen=True)
class Padding:
    """A concatenation along time: `width` rows in `front`, a stream, and what follows its end."""

    front: list[Value]
    width: int
    stream: Value
    back: list[Value]


class Analysis:
    def __init__(self, clock: Clock, roles: Mapping[Value, Role], least: int = 0) -> None:
        """Nothing is ready before the stream has the length `least`."""
        self.clock, self.roles, self.least = clock, dict(roles), least
        self.arriving: dict[Value, Progress] = {}  # Inputs, whose rows may come before their use.
        self.readings: dict[Value, Reading] = {}
        self.reaches: dict[Value, Reach] = {}  # Of the views that move along a stream.
        self.paddings: dict[Value, Padding] = {}
        self.bodies: dict[Graph, Analysis] = {}  # Those that take time for one more batch axis.
        self.paces: dict[Node, Stream] = {}  # What a loop or a branch takes from its operands.
        self.tails = defaultdict[Value, int](int)
        self.heads = defaultdict[Value, int](int)  # The first rows, which are kept for good.

    def run(self, graph: Graph) -> None:
        for node in graph.nodes:
            if not isinstance(node.op, Require):
                self._visit(node)

    def stream(self, x: Value) -> Stream | None:
        return role if isinstance(role := self.roles.get(x), Stream) else None

    def is_uniform(self, x: Value) -> bool:
        """Whether it is one row that is broadcast along time."""
        reading = self.readings.get(x) if self.stream(x) and not self.stream(base_of(x)) else None
        return reading is not None and reading.is_uniform

    def keep(self, x: Value, used: Progress) -> None:
        """Notes that the rows of `x` are done with only as far as `used`."""
        base, reach = base_of(x), self.reaches.get(x)
        if x is not base and reach is None:
            return
        settling = self.readings[x].settling if reach else 0
        period = used.period * (reach.period if reach else 1)
        at = horizon(used, self._computed(base)[1], settling=settling, period=period)
        rows = used.table(at)
        self._keep_from(
            base, at, np.where(at >= settling, reach.lowest(rows), 0) if reach else rows
        )

    def _computed(self, x: Value) -> tuple[int, Progress]:
        """The rows that `x` has from the outset, and those that calls add."""
        padding = self.paddings.get(x)
        stream = self.stream(padding.stream if padding else x)
        assert stream
        return padding.width if padding else 0, self.arriving.get(x, stream.ready)

    def _keep_from(self, x: Value, at: np.ndarray, lowest: np.ndarray) -> None:
        given, added = self._computed(x)
        self.tails[x] = max(self.tails[x], int((given + added.table(at) - lowest).max()))

    def _visit(self, node: Node) -> None:
        clock, op = self.clock, node.op
        if clock.symbol not in size_symbols(node) and self.roles.keys().isdisjoint(node.reads()):
            return
        for x in node.outputs:
            if clock.degree(x.count) > 1:
                refuse(node, NO_BAND)
        streams = [x for x in node.reads() if self.stream(x)]
        grows = any(clock.growing_axes(x.shape) for x in node.outputs)
        if isinstance(op, View) and (grows or streams):
            self.roles[node.output] = self._view(node) if grows else self._end(node)
        elif isinstance(op, Concat) and clock.grows(node.output.shape[op.axis]):
            self.roles[node.output] = self._concat(node, op.axis)
        elif isinstance(op, Loop) and clock.is_in(op.trips or 0):
            self._scan(node, op)
        elif isinstance(op, Iota) and grows:
            self.roles[node.output] = self._positions(node, op)
        elif node.bodies and streams:
            self._batched(node, streams)
        elif streams or grows:
            self.roles[node.output] = self._row_by_row(node, streams)
        else:
            self.roles.update(dict.fromkeys(node.outputs, self._fixed(node)))

    def _fixed(self, node: Node) -> Early | Late:
        """Of a node that has no time axis on either side."""
        if node.op.defines():
            refuse(node, "gives a size that depends on the stream")
        roles = [self.roles.get(x) for x in node.reads()]
        if late := next((role for role in roles if isinstance(role, Late)), None):
            return late
        inner = Graph(nodes=[node]).walk()
        sizes = [
            n for y in inner for n in (*y.op.sizes(), *(m for x in y.outputs for m in x.shape))
        ]
        if self.clock.is_in(*map(self.clock.steady, sizes)):
            return Late(node)
        starts = (role.start for role in roles if isinstance(role, Early))
        return Early(max(self.clock.settling(*sizes), *starts, 0))

    def _gate(self, node: Node, operands: Iterable[Value]) -> int:
        """The length from which those of a node's operands that are no streams are known."""
        roles = [self.roles.get(x) for x in operands]
        for role in roles:
            if isinstance(role, Late):
                source = "" if role.cause.origin == node.origin else f" of {name_of(role.cause)}"
                refuse(node, f"needs a result{source} that only the end of the stream decides")
        return max([self.least, *(role.start for role in roles if isinstance(role, Early))])

    def _positions(self, node: Node, op: Iota) -> Stream:
        if sz.symbols(op.count) != {self.clock.symbol} or self.clock.is_in(op.start):
            refuse(node, "counts positions from the end of the stream, or across a batch")
        return Stream(Layout(0), op.count, existing(self.clock, op.count).after(self.least))

    def _view(self, node: Node) -> Stream:
        clock, x, (base,) = self.clock, node.output, node.inputs
        (axis,), source = clock.growing_axes(x.shape), self.stream(base)
        if clock.is_in(*x.shape[:axis], *x.shape[axis + 1 :]):
            refuse(node, "has a window whose size depends on the length of the stream")
        layout, length, reading = read_growing(clock, node, axis, source)
        self.readings[x] = reading
        ready = existing(clock, length).after(max(reading.settling, self._gate(node, [base])))
        if source is None:
            return Stream(layout, length, ready)
        index = reading.steady[source.layout.time]
        if ROW not in sz.symbols(index):
            return Stream(layout, length, ready.after(self._head(node, source, reading)))
        reach = Reach(index)
        if has_clamps(index) or not all(map(is_axis, sz.symbols(*extremes(index)))):
            refuse(node, "moves along time by steps that are not fixed")
        if reach.step <= 0 or (reached := reach.ready(source.ready)).rate != ready.rate:
            refuse(node, "takes a part of the stream that depends on its whole length")
        self.reaches[x] = reach
        return Stream(layout, length, reached & ready)

    def _end(self, node: Node) -> Early | Late:
        """Of a view of a stream's first rows, or of its last."""
        clock, x, (base,) = self.clock, node.output, node.inputs
        source = self.stream(base)
        assert source
        reading = self.readings[x] = read_fixed(clock, node, source)
        low, _ = extremes(reading.steady[source.layout.time])
        if not clock.is_in(*reading.steady, *map(clock.steady, x.shape)):
            return Early(max(self._head(node, source, reading), clock.settling(*x.shape)))
        if sz.symbols(low) != {clock.symbol} or clock.rate(low) != source.ready.rate:
            refuse(node, "reads frames whose places depend on the length of the stream")
        at = horizon(self._computed(base)[1], settling=reading.settling, period=clock.period(low))
        self._keep_from(base, at, np.where(at >= reading.settling, clock.table(low, at), 0).clip(0))
        self.tails[base] = max(self.tails[base], int(clock.table(source.length - low, clock.far)))
        return Late(node)

    def _head(self, node: Node, source: Stream, reading: Reading) -> int:
        """Keeps the first rows of a view's operand. Gives the length at which they are there."""
        (base,), (_, last) = node.inputs, extremes(reading.steady[source.layout.time])
        if not isinstance(last, int):
            refuse(node, "reads frames whose places are not fixed")
        unsettled = self.clock.table(source.length, np.arange(reading.settling)).max(initial=0)
        self.heads[base] = max(self.heads[base], last + 1, int(unsettled))
        self.keep(base, source.ready)
        return max(replace(source.ready, rows=source.ready.rows - last).start, reading.settling)

    def _concat(self, node: Node, axis: int) -> Stream:
        clock = self.clock
        place, *others = (k for k, x in enumerate(node.inputs) if clock.grows(x.shape[axis]))
        front, x, back = node.inputs[:place], node.inputs[place], node.inputs[place + 1 :]
        stream, extent = self.stream(x), sum(y.shape[axis] for y in front)
        width, length = clock.steady(extent), node.output.shape[axis]
        if others or not stream:
            refuse(node, "puts one whole stream after another")
        gate = max(self._gate(node, front), clock.settling(extent))
        if not isinstance(width, int) or clock.largest(extent) > width:
            refuse(node, "puts a number of frames before the stream that is not fixed")
        if stream.layout.is_merged or sz.symbols(length) != {clock.symbol}:
            refuse(node, "extends time by a number of frames that is not fixed")
        self.paddings[node.output] = Padding(front, width, x, back)
        self.keep(x, stream.ready)
        ready = Progress(clock, stream.ready.rows + width, max(gate, stream.ready.gate))
        return Stream(stream.layout, length, ready)

    def _pace(self, node: Node, operands: Sequence[Value]) -> Stream:
        """The rows that operands of one length all have."""
        streams = {x: stream for x in operands if (stream := self.stream(x))}
        varied = [stream for x, stream in streams.items() if not self.is_uniform(x)]
        first, *others = varied or streams.values()
        if any(
            x.layout[1:] != first.layout[1:] or x.ready.rate != first.ready.rate for x in others
        ):
            refuse(node, "combines tensors in which time lies differently")
        gate = max(self._gate(node, node.reads()), *(x.ready.gate for x in streams.values()))
        ready = reduce(and_, (x.ready for x in others), first.ready).after(gate)
        for x in streams:
            self.keep(x, ready)
        return replace(first, ready=ready)

    def _row_by_row(self, node: Node, streams: list[Value]) -> Stream:
        axes = [stream.layout.axis if (stream := self.stream(x)) else None for x in node.inputs]
        axis, pace = result_axis(node, axes), self._pace(node, streams)
        if self.clock.is_in(
            *node.op.sizes(), *pace.layout._replace(axis=axis).shape(node.output.shape, 1)
        ):
            refuse(node, "depends on the length of the stream")
        return replace(pace, layout=pace.layout._replace(axis=axis))

    def _scan(self, node: Node, loop: Loop) -> None:
        """A loop over time."""
        (body,), trips, scanned = node.bodies, loop.trips or 0, node.inputs[loop.carried :]
        if loop.reverse:
            refuse(node, "runs backwards in time, so its first result needs the whole future")
        if loop.conditional or loop.varying:
            refuse(node, "is a loop over time that may end early, or whose carried values grow")
        inner = frozenset().union(*map(size_symbols, body.nodes))
        whole = any(map(self.stream, [*node.inputs[: loop.carried], *body.captures()]))
        if whole or self.clock.symbol in inner or not self.clock.grows(trips):
            refuse(node, "is a loop over time whose trips read or write the whole sequence")
        if sz.symbols(trips) != {self.clock.symbol} or any(
            stream.layout != Layout(0) for x in scanned if (stream := self.stream(x))
        ):
            refuse(node, "is a loop over time and another axis at once")
        ready = existing(self.clock, trips).after(self._gate(node, node.reads()))
        ready = ready & self._pace(node, scanned).ready if scanned else ready
        for x in scanned:
            self.keep(x, ready)
        self.paces[node] = Stream(Layout(0), trips, ready)
        self.roles.update(dict.fromkeys(node.outputs[: loop.carried], Late(node)))
        self.roles.update(dict.fromkeys(node.outputs[loop.carried :], self.paces[node]))

    def _batched(self, node: Node, streams: list[Value]) -> None:
        """A loop over another axis, or a branch. Its bodies must work on each frame by itself."""
        if node.op.defines() or self.clock.is_in(*node.op.sizes()):
            refuse(node, "is a loop or a branch that decides the length of a stream")
        pace = self.paces[node] = self._pace(node, streams)

        def paced(x: Value, shift: int = 0) -> Stream:
            (axis,) = self.clock.growing_axes(x.shape)
            return replace(pace, layout=pace.layout._replace(axis=axis + shift))

        for body in node.bodies:
            given = [x for x in body.inputs + body.captures() if self.clock.growing_axes(x.shape)]
            inner = self.bodies[body] = Analysis(self.clock, {x: paced(x) for x in given})
            inner.run(body)
            results = [stream for x in body.outputs if (stream := inner.stream(x))]
            for x in filter(inner.stream, body.outputs):
                inner.keep(x, pace.ready)
            is_local = not any(inner.tails.values()) and not inner.heads and not inner.paddings
            in_step = all(
                (x.ready & pace.ready) == pace.ready and x.layout[1:] == pace.layout[1:]
                for x in results
            )
            is_timeless = not any(isinstance(role, Late) for role in inner.roles.values())
            if not (
                is_local and in_step and is_timeless and not inner.paces.keys() - _nested(inner)
            ):
                refuse(node, "is a loop or a branch whose body looks across frames")
        for x in node.outputs:
            grows = self.clock.growing_axes(x.shape)
            self.roles[x] = paced(x) if grows else Early(self._gate(node, node.reads()))


def _nested(analysis: Analysis) -> set[Node]:
    """The loops and branches that do not run over time."""
    return {node for node in analysis.paces if node.bodies[0] in analysis.bodies}
