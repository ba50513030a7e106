"""The template for elementwise kernels and reductions: all for one row, then all for the next.

Vectors lie along the row. Where it is the rows that are neighbours in memory, as in pooling, each
lane takes a row of its own. An elementwise kernel is that second case, with rows of one element.
"""

from contextlib import ExitStack
from functools import cached_property

from ...codegen import Builder
from ...codegen.statements import Variable
from ...ir import Node, Size, Value
from ...ir.indexing import flatten
from ...ir.sizes import at_most
from ...ops.reductions import COMBINE, Reduce, identity
from ...ops.terms import Term, literal
from ...ops.views import base_of
from ..template import Knobs, Template
from .loops import Lanes, longest_run, shared, sweep

_KEPT_BYTES = 1 << 17  # The most stack for computed rows that a later pass reads again.
FLOAT32_LENGTH = 256  # The most elements that one lane adds in float32. More take float64.


class Rows(Template):
    @cached_property
    def reductions(self) -> list[Node]:
        return [node for node in self.task.graph.nodes if isinstance(node.op, Reduce)]

    @cached_property
    def rows(self) -> Value:
        """A value with one element for each row."""
        return self.reductions[0].output if self.reductions else self.task.graph.outputs[-1]

    def choices(self) -> dict[str, list[int]]:
        return super().choices() | {"vectors": [1, 2, 4]}

    def guess(self) -> Knobs:
        return super().guess() | {"vectors": 2 if self.reductions else 1}

    def write(self, code: Builder, knobs: Knobs) -> None:
        width = self.target.lanes(self.rows.dtype) * knobs["vectors"]
        run, gathers = longest_run(code, self.rows.shape, lambda row: self._row(code, row, 1))
        if self.reductions:
            (x,) = self.reductions[0].inputs
            along = longest_run(code, x.shape, lambda at: code.read_flat(x, at), self._width(x))
            if along[1] <= gathers or run == 1:
                with shared(code, self.rows.count, knobs["threads"]) as row:
                    self._row(code, row, width)
                return
        outers = self.rows.count // run
        shares = knobs["threads"] if self.task.typical(outers) < 8 * knobs["threads"] else 1
        with shared(code, outers * shares, knobs["threads"]) as unit:
            outer, share = code.name(unit % outers, 0, outers - 1), unit // outers
            sweep(
                code,
                run,
                width,
                lambda at: self._row(code, outer * run + at.column, 1),
                (share, shares),
            )

    def _width(self, x: Value) -> Size:
        return x.count // self.rows.count

    def _row(self, code: Builder, row: Size, width: int) -> None:
        """With a `width` of 1, the caller has the lanes."""
        try:
            for node in self.reductions:
                total = (
                    self._along(code, node, row, width)
                    if width > 1
                    else self._across(code, node, row)
                )
                result = code.keep(total.to(node.output.dtype))
                code.computed[node.output] = lambda _, result=result: result  # type: ignore[misc]
            outputs = self.task.graph.outputs
            for extent in dict.fromkeys(map(self._width, outputs)):
                self._write(code, [x for x in outputs if self._width(x) == extent], row, width)
        finally:
            code.computed.clear()

    def _write(self, code: Builder, outputs: list[Value], row: Size, width: int) -> None:
        def write(position: Size) -> None:
            for x in outputs:
                code.write(x, position)

        extent = self._width(outputs[0])
        if width == 1 or extent == 1:
            with code.loop(extent) as column:
                write(row * extent + column)
            return
        run, _ = longest_run(code, outputs[0].shape, write, extent)
        with code.loop(extent // run) as outer:
            sweep(code, run, width, lambda at: write(row * extent + outer * run + at.column))

    def _across(self, code: Builder, node: Node, row: Size) -> Term:
        assert isinstance(node.op, Reduce)
        (x,), function = node.inputs, node.op.function
        dtype, window = _accumulator(node, self._width(x)), x.shape[-node.op.depth :]
        total = Variable(code, dtype, code.width)
        total.set(literal(code, identity(function, dtype), dtype))
        with ExitStack() as loops:
            column = flatten([loops.enter_context(code.loop(extent)) for extent in window], window)
            element = code.read_flat(x, row * self._width(x) + column)
            total.set(COMBINE[function](total.get(), element.to(dtype)))
        return total.get()

    def _along(self, code: Builder, node: Node, row: Size, width: int) -> Term:
        assert isinstance(node.op, Reduce)
        (x,), combine = node.inputs, COMBINE[node.op.function]
        extent = self._width(x)
        run, _ = longest_run(code, x.shape, lambda at: code.read_flat(x, at), extent)
        width = min(width, run) if isinstance(run, int) else width
        dtype = _accumulator(node, extent // width)
        nothing = literal(code, identity(node.op.function, dtype), dtype)
        totals = code.stack(dtype, width)
        with code.lanes(0, width, 0, width - 1) as (_, lane):
            code.store(totals, lane, nothing)
        kept = (
            code.stack(x.dtype, extent) if isinstance(extent, int) and self._keeps(node) else None
        )

        def add(at: Lanes) -> None:
            column = outer * run + at.column
            element = code.keep(code.read_flat(x, row * extent + column))
            if kept:
                code.store(kept, column, element)
            term = (
                element.to(dtype) if at.fresh is None else at.fresh.pick(element.to(dtype), nothing)
            )
            code.store(totals, at.lane, combine(code.load(totals, at.lane), term))

        def recall(position: Size) -> Term | None:
            column = position - row * extent
            inside = at_most(0, column) and at_most(column + 1, extent)
            return code.load(kept, column) if kept and inside else None

        with code.loop(extent // run) as outer:
            sweep(code, run, width, add)
        code.computed.setdefault(x, recall)
        while width > 1:
            half, width = width // 2, width - width // 2
            with code.lanes(0, half, 0, half - 1) as (_, lane):
                code.store(
                    totals, lane, combine(code.load(totals, lane), code.load(totals, width + lane))
                )
        return code.load(totals, 0)

    def _keeps(self, node: Node) -> bool:
        """Whether to keep a reduction's operand, which something else would compute again."""
        (x,), graph = node.inputs, self.task.graph
        readers = [other for other in graph.nodes if other is not node and x in other.inputs]
        fits = at_most(x.nbytes // self.rows.count, _KEPT_BYTES // len(self.reductions))
        return fits and base_of(x).node is not None and bool(readers or x in graph.outputs)


def _accumulator(node: Node, length: Size) -> str:
    assert isinstance(node.op, Reduce)
    drifts = node.op.function == "sum" and not at_most(length, FLOAT32_LENGTH)
    return "float64" if drifts and node.output.dtype == "float32" else node.output.dtype
