"""The template for elementwise kernels and reductions: all for one row, then all for the next.

Vectors lie along the row. Where it is the rows that are neighbours in memory, as in pooling, each
lane takes a row of its own. An elementwise kernel is that second case, with rows of one element.
Long rows that are too few for the threads are taken one at a time, by all threads together.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial, reduce
from typing import TypeAlias

from ...codegen import Builder
from ...ir import Node, Shape, Size, Value
from ...ir.indexing import flatten
from ...ir.sizes import Binary, Expr, at_most, ceildiv, minimum
from ...ops.reductions import COMBINE, Reduce
from ...ops.terms import Term
from ...ops.views import View, base_of
from ..segments import accumulator
from ..template import Knobs, Template
from .loops import Lanes, longest_run, pausing, portion, shared, sweep
from .totals import Running, Totals

_KEPT_BYTES = 1 << 17  # The most memory for computed rows that a later pass reads again.
_SHARED_LENGTH = 1 << 15  # The shortest row that is worth sharing between threads.
_SHORTEST_RUN = 8  # Of a part of an axis that is worth vectors of its own.
ENOUGH_UNITS = 8  # For each thread, so that one more than another has matters little.

Way: TypeAlias = Callable[[], None]


class Rows(Template):
    @cached_property
    def reductions(self) -> list[Node]:
        return [node for node in self.task.graph.nodes if isinstance(node.op, Reduce)]

    @cached_property
    def rows(self) -> Value:
        """A value with one element for each row."""
        return self.reductions[0].output if self.reductions else self.task.graph.outputs[-1]

    @cached_property
    def periods(self) -> list[int]:
        """After so many elements a view may jump, as one does that merges transposed heads."""
        views = (node.op for node in self.task.graph.nodes if isinstance(node.op, View))
        atoms = (x for op in views for i in op.source if isinstance(i, Expr) for x in i.atoms)
        found = {x.b for x in atoms if isinstance(x, Binary) and x.operator in ("//", "%")}
        return sorted((n for n in found if isinstance(n, int) and n >= _SHORTEST_RUN), reverse=True)

    def choices(self) -> dict[str, list[int]]:
        return super().choices() | {"vectors": [1, 2, 4]}

    def guess(self) -> Knobs:
        return super().guess() | {"vectors": 2 if self.reductions else 1}

    def write(self, code: Builder, knobs: Knobs) -> None:
        width = self.target.lanes(self.rows.dtype) * knobs["vectors"]
        run, gathers = self._run(code, self.rows.shape, lambda row: self._row(code, row, 1))
        if self.reductions:
            (x,) = self.reductions[0].inputs
            along = self._run(code, x.shape, lambda at: code.read_flat(x, at), self._width(x))
            if along[1] <= gathers or run == 1:
                self._lengthwise(code, self._width(x), width, knobs)
                return
        self._crosswise(code, run, width, knobs)

    def shares(self, units: Size, threads: int) -> int:
        """Into how many shares to cut each unit of work, so that all threads have as much."""
        return threads if self.task.typical(units) < ENOUGH_UNITS * threads else 1

    def _lengthwise(self, code: Builder, length: Size, width: int, knobs: Knobs) -> None:
        rows, threads = self.rows.count, knobs["threads"]

        def apart() -> None:
            with shared(code, rows, threads) as row:
                self._row(code, row, width)

        def together() -> None:
            with code.loop(rows) as row:
                self._row(code, row, width, threads)

        self._either(code, rows, length, threads, together, apart)

    def _crosswise(self, code: Builder, run: Size, width: int, knobs: Knobs) -> None:
        outers, threads = self.rows.count // run, knobs["threads"]

        def write(among: int, each: int) -> None:
            """The rows are shared `among` so many threads, or `each` row is."""
            shares = self.shares(outers, among)
            with shared(code, outers * shares, among) as unit:
                first, share = code.name(unit % outers, 0, outers - 1) * run, unit // outers
                sweep(
                    code,
                    run,
                    width,
                    lambda at: self._row(code, first + at.column, 1, each),
                    (share, shares),
                )

        length = self._width(self.reductions[0].inputs[0]) if self.reductions else 0
        ways = partial(write, 1, threads), partial(write, threads, 1)
        self._either(
            code, outers * ceildiv(run, width), length * minimum(run, width), threads, *ways
        )

    def _either(
        self, code: Builder, units: Size, length: Size, threads: int, together: Way, apart: Way
    ) -> None:
        """Threads take units of this length `together` if they are long, and would not go round."""
        even = units % threads == 0 or self.shares(units, threads) == 1
        if even or self.task.typical(length) < _SHARED_LENGTH // 8:
            apart()
        else:
            code.if_at_most(_SHARED_LENGTH, length, together, apart)

    def _run(
        self,
        code: Builder,
        shape: Shape,
        touch: Callable[[Size], object],
        within: Size | None = None,
    ) -> tuple[Size, int]:
        return longest_run(code, shape, touch, within, self.periods)

    def _width(self, x: Value) -> Size:
        return x.count // self.rows.count

    def _row(self, code: Builder, row: Size, width: int, threads: int = 1) -> None:
        """With a `width` of 1, the caller has the lanes."""
        try:
            for node in self.reductions:
                total = (
                    self._along(code, node, row, width, threads)
                    if width > 1
                    else self._across(code, node, row, threads)
                )
                result = code.keep(total.to(node.output.dtype))
                code.computed[node.output] = lambda _, result=result: result  # type: ignore[misc]
            outputs = self.task.graph.outputs
            for extent in dict.fromkeys(map(self._width, outputs)):
                alike = [x for x in outputs if self._width(x) == extent]
                self._write(code, alike, row, width, threads)
        finally:
            code.computed.clear()

    def _write(
        self, code: Builder, outputs: list[Value], row: Size, width: int, threads: int
    ) -> None:
        def write(position: Size) -> None:
            for x in outputs:
                code.write(x, position)

        extent = self._width(outputs[0])
        if width == 1 or extent == 1:
            with code.loop(extent) as column:
                write(row * extent + column)
            return
        run, _ = self._run(code, outputs[0].shape, write, extent)
        outers = extent // run
        shares = self.shares(outers, threads)
        with shared(code, outers * shares, threads) as unit:
            first = row * extent + code.name(unit % outers, 0, outers - 1) * run
            sweep(code, run, width, lambda at: write(first + at.column), (unit // outers, shares))

    def _across(self, code: Builder, node: Node, row: Size, threads: int) -> Term:
        assert isinstance(node.op, Reduce)
        (x,), function, length = node.inputs, node.op.function, self._width(node.inputs[0])
        dtype, window = accumulator(node.output, length), x.shape[-node.op.depth :]

        def part(begin: Size, count: Size) -> Term:
            totals = Running(code, node, dtype)
            with ExitStack() as loops:
                if threads == 1 and totals.pause is None:
                    column = flatten([loops.enter_context(code.loop(n)) for n in window], window)
                else:
                    i = loops.enter_context(pausing(code, count, totals.pause))
                    column = code.name(begin + i, 0, length - 1)
                totals.add(code.read_flat(x, row * length + column))
            return totals.result()

        return _in_parts(
            code, function, dtype, threads, lambda k: part(*portion(code, length, k, threads))
        )

    def _along(self, code: Builder, node: Node, row: Size, width: int, threads: int) -> Term:
        """So many threads each take a share of the row."""
        assert isinstance(node.op, Reduce)
        (x,), extent = node.inputs, self._width(node.inputs[0])
        run, _ = self._run(code, x.shape, lambda at: code.read_flat(x, at), extent)
        width = min(width, run) if isinstance(run, int) else width
        dtype, outers = accumulator(node.output, extent // width), extent // run
        keeps = isinstance(extent, int) and self._keeps(node)
        kept = code.stack(x.dtype, self.task.typical(extent)) if keeps else None

        def part(begin: Size, count: Size, shares: int) -> Term:
            totals = Totals(code, node, dtype, width)

            def add(at: Lanes) -> None:
                element = code.keep(code.read_flat(x, row * extent + outer * run + at.column))
                if kept:
                    code.store(kept, outer * run + at.column, element)
                totals.add(at, element)

            with code.loop(count) as i:
                outer, share = code.name((begin + i) % outers, 0, outers - 1), (begin + i) // outers
                sweep(code, run, width, add, (share, shares), pause=totals.pause)
            return totals.result()

        def recall(position: Size) -> Term | None:
            column = position - row * extent
            inside = at_most(0, column) and at_most(column + 1, extent)
            return code.load(kept, column) if kept and inside else None

        def own(thread: Size) -> Term:
            shares = self.shares(outers, threads)
            return part(*portion(code, outers * shares, thread, threads), shares)

        total = _in_parts(code, node.op.function, dtype, threads, own)
        code.computed.setdefault(x, recall)
        return total

    def _keeps(self, node: Node) -> bool:
        """Whether to keep a reduction's operand, which something else would compute again."""
        (x,), graph = node.inputs, self.task.graph
        readers = [other for other in graph.nodes if other is not node and x in other.inputs]
        fits = at_most(x.nbytes // self.rows.count, _KEPT_BYTES // len(self.reductions))
        return fits and base_of(x).node is not None and bool(readers or x in graph.outputs)


def _in_parts(
    code: Builder, function: str, dtype: str, threads: int, part: Callable[[Size], Term]
) -> Term:
    """Combines what each thread has reduced."""
    if threads == 1:
        return part(0)
    parts, width = code.stack(dtype, threads * code.width), code.width
    lane = list(code.ramps)[-1].size if code.ramps else 0
    with code.loop(threads, parallel=True) as thread:
        code.store(parts, thread * width + lane, part(thread))
    return reduce(COMBINE[function], (code.load(parts, k * width + lane) for k in range(threads)))
