"""The two programs of a stream: the call that takes a chunk, and the one that ends it."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from roulade_runtime.signature import Signature

from .. import ops
from ..controlflow import absorb_peeled, resolve_subscripts, stack_writes
from ..errors import UnsupportedError
from ..ir import Graph, Program, Size, Symbol, Value, building
from ..ir import sizes as sz
from ..ops.generator import Draw
from ..simplify import remove_dead
from .analysis import Analysis
from .clock import Progress, horizon, lengths
from .copying import Copier
from .ledger import Ledger, cut
from .preparing import prepare
from .roles import Layout, Stream, refuse
from .writer import Writer

_OLD = 1 << 20  # A typical age, in frames.
_LONGEST = 1 << 44  # Ten years of audio, and short enough that no index overflows.


def streamed(offline: Program) -> tuple[Program, Program]:
    """For a chunk, and for the end. `offline.time` is the size that arrives in chunks."""
    if offline.state or offline.written or offline.signature.updates:
        kept = [name for name in offline.state_names if not name.startswith("#")]
        what = f"keeps state between calls ({', '.join(kept)})" if kept else "changes an argument"
        raise UnsupportedError(f"stream= is for an offline model, but this one {what}")
    for stage in remove_dead, resolve_subscripts, stack_writes, remove_dead, absorb_peeled:
        stage(offline.graph)
    for node in offline.graph.walk():
        if isinstance(node.op, Draw):
            refuse(node, "draws random numbers, which would depend on where the chunks are cut")
    builder = _Builder(offline)
    flush, kept = builder.flush()
    return builder.step(kept), flush


class _Builder:
    def __init__(self, offline: Program) -> None:
        assert offline.time
        self.offline, self.time = offline, offline.time
        self.prepared = prepare(offline.graph, self.time)
        self.graph, self.clock, least = self.prepared
        self.inputs = dict(zip(offline.input_names, self.graph.inputs, strict=True))
        self.others = {symbol: n for symbol, n in offline.sizes.items() if symbol != self.time}
        self.analysis = analysis = Analysis(self.clock, {}, least)
        for name, x in self.inputs.items():
            if self.clock.is_in(*x.shape):
                axis, arriving = self._arrival(name, x)
                analysis.roles[x] = Stream(Layout(axis), arriving.rows, arriving.after(least))
                analysis.arriving[x] = arriving
                analysis.keep(x, arriving.after(least))
        analysis.run(self.graph)
        self.results = [stream for x in self.graph.outputs if (stream := analysis.stream(x))]
        for name, x in zip(offline.output_names, self.graph.outputs, strict=True):
            if stream := analysis.stream(x):
                if stream.layout.outer != 1:
                    raise UnsupportedError(
                        f"the model cannot be streamed: the result {name!r} merges time with an "
                        "axis in front of it, so the results of chunks could not be joined"
                    )
                analysis.keep(x, stream.ready)
        self.chunk = Symbol(self.time.name, 0)
        self.sizes = {self.chunk if s == self.time else s: n for s, n in offline.sizes.items()}
        self.age = self._typical_age()

    def step(self, kept: list[str]) -> Program:
        """`kept` are the inputs that are no streams, and that the stream's end needs."""
        ledger, chunk = Ledger(self.sizes, self.age), self.chunk.size
        writer, graph = Writer(self.analysis, ledger, chunk), Graph()
        begun, following = sz.minimum(ledger.age, 1), ledger.age + chunk
        self._limit(ledger, following)
        with building(graph):
            for name, x in self.inputs.items():
                given = Value(tuple(self.clock.at(n, chunk) for n in x.shape), x.dtype)
                graph.inputs.append(given)
                if self.analysis.stream(x):
                    writer.feed(x, name, given)
                    continue
                writer.values[x] = given
                if name in kept:
                    ledger.read(f"{name}.latest", *x.type)
                    ledger.next[f"{name}.latest"] = given
            graph.outputs = writer.graph(self.graph)
            ledger.next["frames"] = ops.as_value(following, "int64")
            for symbol, typical in self.others.items():
                before = ledger.number(f"{symbol}.size", typical)
                ledger.next[f"{symbol}.size"] = ops.as_value(symbol.size, "int64")
                with building(ledger.prologue):
                    message = f"the size {symbol} must stay the same until flush() or reset()"
                    ops.require_equal(begun * before, begun * symbol.size, message)
        ledger.check_extents(begun)
        follows = {s: t for s, t in self.offline.follows.items() if self.time not in (s, t)}
        graph.notes = self.offline.graph.notes
        program = replace(
            self.offline,
            graph=graph,
            sizes=self.sizes,
            examples={},
            follows=follows,
            time=self.chunk,
            time_axes={
                name: stream.layout.axis
                for name, x in zip(self.offline.output_names, self.graph.outputs, strict=True)
                if (stream := self.analysis.stream(x))
            },
            lookahead=max((self._lookahead(x.ready) for x in self.results), default=0),
        )
        return _with_state(program, ledger)

    def flush(self) -> tuple[Program, list[str]]:
        ledger, graph, latest = Ledger(self.others, self.age), Graph(), dict[Value, Value]()
        self._limit(ledger, ledger.age)
        for symbol, typical in self.others.items():
            size = ledger.number(f"{symbol}.size", typical)
            with building(ledger.prologue):
                message = f"the state {symbol}.size is out of range"
                ops.require(symbol.low, size, message)
                ops.require(size, size if symbol.high is None else symbol.high, message)
            ledger.define(symbol, size)

        def writing(chunk: Size | None) -> Writer:
            writer = Writer(self.analysis, ledger, chunk)
            writer.values.update(latest)
            for name, x in self.inputs.items():
                if self.analysis.stream(x):
                    writer.feed(x, name, None)
            return writer

        def whole() -> list[Value]:
            """A stream that is too short for the steady graph has been kept, all of it."""
            writer = writing(0)
            copier = Copier({self.time: ledger.age}, {})
            for x, own in zip(self.offline.graph.inputs, self.graph.inputs, strict=True):
                if stream := self.analysis.stream(own):
                    rows, axis = writer.buffers[own].rows, stream.layout.axis
                    count = copier.size(x.shape[axis])
                    copier.values[x] = cut(rows, axis, rows.shape[axis] - count, count)
                else:
                    copier.values[x] = latest[own]
            ops.require(self.time.low, ledger.age, f"the model needs {self.time.low} frames")
            return copier.graph(self.offline.graph)

        def ended() -> list[Value]:
            if self.prepared.least == 1:
                return writing(None).graph(self.graph)
            is_long = ops.as_value(ledger.age, "int64") >= self.prepared.least
            return ops.cond(is_long, lambda: writing(None).graph(self.graph), whole)

        with building(graph):
            for name, x in self.inputs.items():
                if not self.analysis.stream(x):
                    latest[x] = ledger.read(f"{name}.latest", *x.type)
            has_results = ops.as_value(ledger.age, "int64") >= self._shortest()
            graph.outputs = ops.cond(has_results, ended, lambda: writing(0).graph(self.graph))
        remove_dead(graph)
        read, names = set(graph.captures()), [n for n, x in self.inputs.items() if x in latest]
        kept = [name for name in names if ledger.state[f"{name}.latest"] in read]
        for name in set(names) - set(kept):
            del ledger.state[f"{name}.latest"]
        ledger.check_extents(1)
        ledger.next = ledger.state  # The library resets it afterwards.
        own = self.offline.signature
        signature = Signature({}, [], own.result, classes=own.classes)
        signature.bfloat16 = own.bfloat16 and own.bfloat16 | {"inputs": []}
        program = Program(graph, [], self.offline.output_names, signature, {})
        return _with_state(program, ledger), kept

    def _limit(self, ledger: Ledger, length: Size) -> None:
        most = self.clock.symbol.high or _LONGEST
        with building(ledger.prologue):
            ops.require(length, most, f"the model takes a stream of at most {most} frames")

    def _arrival(self, name: str, x: Value) -> tuple[int, Progress]:
        axis, *others = (k for k, n in enumerate(x.shape) if self.clock.is_in(n))
        if others or self.clock.at(x.shape[axis], 0) != 0:
            raise UnsupportedError(
                f"the model cannot be streamed: the input {name!r} has the shape {list(x.shape)}, "
                f"but only one axis can arrive in chunks, of {self.time} frames or a multiple"
            )
        return axis, Progress(self.clock, x.shape[axis])

    def _shortest(self) -> int:
        """The length below which a stream has no results."""
        if len(self.results) < len(self.graph.outputs):
            return 1
        at = lengths(max(stream.ready.start for stream in self.results) + 1)[1:]
        return int(at[np.any([self.clock.table(x.length, at) > 0 for x in self.results], 0)][0])

    def _typical_age(self) -> int:
        """One at which a typical chunk has results, so that every kernel has rows to tune on."""
        high, chunk = self.clock.symbol.high, self.sizes[self.chunk]
        last = max(high - chunk, 0) if isinstance(high, int) else _LONGEST
        old = min(_OLD, last // 2)
        if not self.results:
            return old
        slowest = min((x.ready for x in self.results), key=lambda ready: ready.rate)
        at = np.minimum(old + lengths(slowest.period), last)
        return int(at[(slowest.table(at + chunk) - slowest.table(at)).argmax()])

    def _lookahead(self, ready: Progress) -> int:
        """The most frames by which the last one that a row needs lies past the row's own place."""
        at = horizon(ready)[ready.start :]
        rows, rate = ready.table(at), Fraction(ready.rate)
        waiting = rows[:-1][np.diff(rows) > 0]  # The first row that each frame completes.
        frames = at[:-1][np.diff(rows) > 0]
        return int((frames - waiting * rate.denominator // rate.numerator).max(initial=0))


def _with_state(program: Program, ledger: Ledger) -> Program:
    graph, names = program.graph, list(ledger.state)
    graph.nodes[:0] = ledger.prologue.nodes
    graph.inputs += ledger.state.values()
    graph.outputs += [ledger.next[name] for name in names]
    return replace(program, state=[ledger.first[name] for name in names], state_names=names)
