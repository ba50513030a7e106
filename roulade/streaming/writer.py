"""Writes the graph of one call: each node on the rows that the call makes ready.

A stream's rows lie in a buffer: its tail, which is state, and then the new ones. Views read the
buffer directly. The last call, which flushes, differs only in that all rows become ready, and that
the stream's length is known.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from .. import ops
from ..ir import Graph, Loop, Node, Require, Size, Value, building, emit, originating
from ..ir import sizes as sz
from ..ir.indexing import with_axis
from ..ops.elementwise import Iota
from ..ops.views import View, base_of
from .analysis import Analysis, Padding
from .clock import horizon
from .copying import Copier
from .ledger import Ledger, cut
from .roles import Layout, Stream

IndexMap: TypeAlias = Callable[..., Sequence[Size]]


class Span(NamedTuple):
    """Rows of a stream. `size` is a name for `number`."""

    start: Size
    number: Size
    size: Size


class RowBuffer(NamedTuple):
    rows: Value  # With merged axes split.
    first: Size  # The place in the stream of its first row.


class Writer:
    def __init__(self, analysis: Analysis, ledger: Ledger, chunk: Size | None) -> None:
        """`chunk` is the number of new frames, or None at the stream's end."""
        self.analysis, self.clock, self.ledger, self.chunk = analysis, analysis.clock, ledger, chunk
        # Until the end, what needs the length gets a long one, at which all sizes are steady.
        self.length = ledger.age if chunk is None else self.clock.far
        self.values: dict[Value, Value] = {}
        self.copier = Copier({self.clock.symbol: self.length}, self.values)
        self.buffers: dict[Value, RowBuffer] = {}
        self.heads: dict[Value, Value] = {}
        self._names: dict[str, int] = {}

    def feed(self, x: Value, name: str, chunk: Value | None) -> None:
        """Gives a streamed input its new rows."""
        stream, start = self._stream(x), self.analysis.arriving[x].at(self.ledger.age)
        if chunk is None:
            chunk = ops.full(stream.layout.shape(x.shape, 0), 0, x.dtype)
        self._store(x, name, chunk, start, chunk.shape[stream.layout.axis])

    def graph(self, graph: Graph) -> list[Value]:
        for node in graph.nodes:
            with originating(node.origin):
                self._node(node)
        return [self._result(x) for x in graph.outputs]

    def span(self, stream: Stream) -> Span:
        """The rows that this call makes ready."""
        ready, age = stream.ready, self.ledger.age
        start = ready.at(age)
        if self.chunk is None:
            length, period = stream.length, self.clock.period(stream.length)
            at = horizon(ready, settling=self.clock.settling(length), period=period)[1:]
            most: Size = max(int((self.clock.table(length, at) - ready.table(at)).max()), 0)
            count = self.clock.at(length, age) - start if most else 0
            # It is in that range unless the stream is too short, and then nothing runs.
            return Span(start, count, self.ledger.unknown(count, most))
        count = ready.at(age + self.chunk) - start
        at, (top, bottom) = horizon(ready), ready.rate.as_integer_ratio()
        # A chunk makes its average of rows ready, plus at most the largest rise over that average.
        lead = ready.table(at) * bottom - at * top
        most = (self.chunk * top + int((lead - np.minimum.accumulate(lead)).max())) // bottom
        return Span(start, count, self.ledger.count(count, most))

    def rows(self, x: Value, span: Span, like: Layout | None = None) -> Value:
        """A broadcast row takes the layout of the operands that it is `like`."""
        if (stream := self.analysis.stream(x)) is None:
            return self.copier[x]
        layout = like._replace(axis=stream.layout.axis) if like else stream.layout
        shape = layout.shape(x.shape, span.size)

        def place(*index: Size) -> tuple[Size, ...]:
            index = stream.layout.split(index, span.size)
            return with_axis(index, stream.layout.time, index[stream.layout.time] + span.start)

        if x in self.buffers:
            buffer, time = self.buffers[x], layout.time
            return self._read(buffer.rows, shape, place, time, buffer.first)
        return self._view(x, shape, place)

    def _view(self, x: Value, shape: Sequence[Size], place: IndexMap) -> Value:
        reading, base = self.analysis.readings[x], base_of(x)
        source = reading.source if self.chunk is None else reading.steady

        def at(*index: Size) -> tuple[Size, ...]:
            values = dict(zip(reading.axes, place(*index), strict=True))
            return tuple(sz.substitute(i, values | self.copier.sizes) for i in source)

        if (stream := self.analysis.stream(base)) is None:
            return self._read(self.copier[base], shape, at)
        buffer, time = self.buffers[base], stream.layout.time
        if x in self.analysis.reaches:
            return self._read(buffer.rows, shape, at, time, buffer.first)
        if not self.clock.is_in(*reading.steady):
            return self._read(self.heads[base], shape, at)
        # Until the end, the latest rows stand in for the last ones.
        first = self.copier.size(stream.length) - buffer.rows.shape[time]
        return self._read(
            buffer.rows, shape, at, time, buffer.first if self.chunk is None else first
        )

    def _read(
        self, x: Value, shape: Sequence[Size], source: IndexMap, time: int = 0, first: Size = 0
    ) -> Value:
        def shifted(*index: Size) -> list[Size]:
            return [
                self.ledger.index(i - first * (k == time)) for k, i in enumerate(source(*index))
            ]

        return ops.view(x, shape, shifted)

    def _result(self, x: Value) -> Value:
        stream = self.analysis.stream(x)
        return self.rows(x, self.span(stream)) if stream else self.copier[x]

    def _node(self, node: Node) -> None:
        analysis, op = self.analysis, node.op
        if isinstance(op, Require):
            if self.chunk is None or not self.clock.is_in(op.guard):
                self.copier.nodes([node])
            elif self.clock.rate(op.guard) < 0:  # More frames could not mend it.
                length = self.ledger.age + self.chunk
                Copier({self.clock.symbol: length}, {}).nodes([node])
        elif node in analysis.paces:
            write = self._batched if node.bodies[0] in analysis.bodies else self._scan
            write(node, analysis.paces[node])
        elif len(node.outputs) == 1 and (stream := analysis.stream(node.output)):
            if padding := analysis.paddings.get(node.output):
                self._pad(node, padding)
            elif not isinstance(op, View):
                self._row_by_row(node, stream)
        elif isinstance(op, View) and node.output in analysis.readings:
            shape = tuple(map(self.copier.size, node.output.shape))
            self.values[node.output] = self._view(node.output, shape, lambda *index: index)
        elif isinstance(op, Iota) and self.chunk is not None:  # The length as a number, so far.
            start = self.clock.at(op.start, self.ledger.age + self.chunk)
            is_late = self.clock.is_in(self.clock.steady(op.start))
            start = self.ledger.index(start) if is_late else self.copier.size(op.start)
            self.values[node.output] = ops.arange(self.copier.size(op.count), start)
        else:
            self.copier.nodes([node])

    def _row_by_row(self, node: Node, stream: Stream) -> None:
        span = self.span(stream)
        if isinstance(node.op, Iota):
            new = ops.arange(span.size, self.ledger.index(node.op.start + span.start))
        else:
            (new,) = emit(node.op, [self.rows(x, span, stream.layout) for x in node.inputs])
        self._store(node.output, node.origin, new, span.start, span.size)

    def _pad(self, node: Node, padding: Padding) -> None:
        """The rows in front are what the tail starts with, so they cost a call nothing."""
        x, stream = node.output, self._stream(padding.stream)
        span, axis, kept = self.span(stream), stream.layout.axis, self.analysis.tails[x]
        front = [self.copier[y] for y in padding.front]
        width = sum(y.shape[axis] for y in front)
        blank = ops.full(with_axis(x.shape, axis, kept), 0, x.dtype)
        arrays = [ops.known(y) for y in (blank, *front)]
        if all(array is not None for array in arrays):  # However large, it is to be a constant.
            whole = ops.constant(np.concatenate(arrays, axis))  # type: ignore[arg-type]
        else:
            whole = ops.concat([blank, *front], axis)
        parts = [self.rows(padding.stream, span)]
        parts += [self.copier[y] for y in padding.back] if self.chunk is None else []
        self._extend(x, node.origin, cut(whole, axis, width, kept), parts, span.start, width)

    def _scan(self, node: Node, pace: Stream) -> None:
        loop, span = node.op, self.span(pace)
        assert isinstance(loop, Loop)
        names = [self._name(node.origin, "carried") for _ in range(loop.carried)]
        carried = [
            ops.select(
                self.ledger.rows(name, ops.unsqueeze(self.copier[x], 0), 0, span.start), 0, 0
            )
            for name, x in zip(names, node.inputs, strict=False)
        ]
        scanned = [self.rows(x, span) for x in node.inputs[loop.carried :]]
        if span.size == 0:
            empty = (ops.full((0, *x.shape[1:]), 0, x.dtype) for x in node.outputs[loop.carried :])
            results = [*carried, *empty]
        else:
            op = self.copier.indexed(replace(loop, trips=span.size), self.ledger.index(span.start))
            results = emit(op, [*carried, *scanned], [self.copier.body(node.bodies[0])])
        for name, x, last in zip(names, node.outputs, results, strict=False):
            self.values[x], self.ledger.next[name] = last, ops.unsqueeze(last, 0)
        for x, new in list(zip(node.outputs, results, strict=True))[loop.carried :]:
            self._store(x, node.origin, new, span.start, span.size)

    def _batched(self, node: Node, pace: Stream) -> None:
        span, bodies = self.span(pace), []
        for body in node.bodies:
            inner = Writer(self.analysis.bodies[body], self.ledger, self.chunk)
            given = {x: self.rows(x, span, pace.layout) for x in body.captures()}
            for x in body.inputs:
                stream = inner.analysis.stream(x)
                given[x] = Value(
                    stream.layout.shape(x.shape, span.size) if stream else x.shape, x.dtype
                )
            with building(copy := Graph([given[x] for x in body.inputs])):
                for x, new in given.items():
                    if inner.analysis.stream(x):
                        inner._store(x, "", new, span.start, span.size)
                    else:
                        inner.values[x] = new
                inner.graph(Graph(nodes=body.nodes))
                copy.outputs = [inner.rows(x, span, pace.layout) for x in body.outputs]
            bodies.append(copy)
        results = emit(node.op, [self.rows(x, span, pace.layout) for x in node.inputs], bodies)
        for x, new in zip(node.outputs, results, strict=True):
            if self.analysis.stream(x):
                self._store(x, node.origin, new, span.start, span.size)
            else:
                self.values[x] = new

    def _store(self, x: Value, origin: str, new: Value, start: Size, count: Size) -> None:
        layout = self._stream(x).layout
        split = layout.split_shape(x.shape, count)
        new = ops.view(new, split, lambda *index: layout.merge(index, count))
        blank = ops.full(with_axis(split, layout.time, self.analysis.tails[x]), 0, x.dtype)
        self._extend(x, origin, blank, [new], start)

    def _extend(
        self,
        x: Value,
        origin: str,
        initial: Value,
        parts: list[Value],
        start: Size,
        given: Size = 0,
    ) -> None:
        """Puts new rows behind the tail. `start` came in earlier calls, after `given` others."""
        stream, kept = self._stream(x), self.analysis.tails[x]
        time = stream.layout.time
        if kept:
            name = self._name(origin, "tail")
            rows = ops.concat([self.ledger.rows(name, initial, time, start), *parts], time)
            self.ledger.next[name] = cut(rows, time, rows.shape[time] - kept, kept)
        else:
            rows = ops.concat(parts, time)
        self.buffers[x] = RowBuffer(rows, given + start - kept)
        if wanted := self.analysis.heads[x]:
            self._gather_head(x, self._name(origin, "head"), wanted)

    def _gather_head(self, x: Value, name: str, wanted: int) -> None:
        stream, buffer, ledger = self._stream(x), self.buffers[x], self.ledger
        span, time = self.span(stream), stream.layout.time
        had, has = (sz.minimum(n, wanted) for n in (span.start, span.start + span.number))
        start = ledger.index(had - buffer.first)
        had, has = ledger.count(had, wanted), ledger.count(has, wanted)
        shape = with_axis(buffer.rows.shape, time, wanted)
        old, blank = ledger.read(name, shape, x.dtype), ops.full(shape, 0, x.dtype)
        parts = cut(old, time, 0, had), cut(buffer.rows, time, start, has - had)
        head = ops.concat([*parts, cut(blank, time, 0, wanted - has)], time)
        self.heads[x] = ledger.next[name] = head

    def _name(self, origin: str, kind: str) -> str:
        name = f"{origin}.{kind}" if origin else kind
        self._names[name] = number = self._names.get(name, -1) + 1
        return f"{name}_{number}" if number else name

    def _stream(self, x: Value) -> Stream:
        stream = self.analysis.stream(x)
        assert stream
        return stream
