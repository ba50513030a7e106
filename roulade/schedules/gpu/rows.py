"""Elementwise kernels and reductions. `lanes` work items share a row, and add up in shared memory.

With one lane, each item has a row to itself. An elementwise kernel is that, with rows of 1 element.
"""

from ...codegen import Builder
from ...codegen.grid import GridBuilder
from ...codegen.statements import Memory, Variable
from ...ir import Node, Size, Value
from ...ir.sizes import ceildiv
from ...ops.reductions import COMBINE, Reduce, identity
from ...ops.terms import Term, literal
from ..cpu.loops import longest_run
from ..cpu.rows import Rows
from ..segments import accumulator
from ..template import Knobs
from .template import BUSY_GROUPS, WARP, GridTemplate, powers

_ELEMENTS_PER_LANE = 4


class GridRows(GridTemplate, Rows):
    def choices(self) -> dict[str, list[int]]:
        lanes = powers(self.target.group_items, self._length)
        return GridTemplate.choices(self) | {"lanes": lanes, "unroll": [1, 2, 4]}

    def guess(self) -> Knobs:
        knobs = GridTemplate.guess(self)
        wanted = self._length // _ELEMENTS_PER_LANE
        if self.reductions and self._lies_across():  # Lanes then serve only to fill the device.
            rows = max(1, self.task.typical(self.rows.count))
            wanted = min(wanted, BUSY_GROUPS * knobs["items"] // rows)
        elif self._length >= WARP:
            wanted = max(wanted, WARP)
        lanes = max(n for n in self.space()["lanes"] if n <= max(1, wanted))
        return knobs | {"lanes": lanes, "unroll": 4 if self.reductions else 1}

    def valid(self, knobs: Knobs) -> bool:
        return super().valid(knobs) and knobs["lanes"] <= knobs["items"]

    @property
    def _length(self) -> int:
        return (
            self.task.typical(self._width(self.reductions[0].inputs[0])) if self.reductions else 1
        )

    def _lies_across(self) -> bool:
        """Whether the elements of a row are no neighbours in memory."""
        code, (x,) = Builder(self.task.graph, self.task.symbols), self.reductions[0].inputs
        return longest_run(code, x.shape, lambda at: code.read_flat(x, at), self._width(x))[1] > 0

    def write_grid(self, code: GridBuilder, knobs: Knobs) -> None:
        lanes, rows = knobs["lanes"], self.rows.count
        together = knobs["items"] // lanes
        each = 1 if self.reductions else knobs["unroll"]  # Rows to an item.
        group, item = code.launch(ceildiv(rows, together * each), knobs["items"])
        if lanes == 1:
            with (
                code.unrolled(each, each) as i,
                code.below((group * each + i) * together + item, rows) as row,
            ):
                self._row(code, row, 1)
            return
        team = _Team(code, item, lanes, knobs)
        place = group * together + item // lanes
        row = code.clamped(place, rows)
        for node in self.reductions:
            total = team.reduce(node, row, self._width(node.inputs[0]))
            code.computed[node.output] = lambda _, total=total: total  # type: ignore[misc]
        with code.below(place, rows):
            outputs = self.task.graph.outputs
            for extent in dict.fromkeys(map(self._width, outputs)):
                team.write([x for x in outputs if self._width(x) == extent], row, extent)


class _Team:
    """The items that share a row."""

    def __init__(self, code: GridBuilder, item: Size, lanes: int, knobs: Knobs) -> None:
        self.code, self.item, self.lanes, self.knobs = code, item, lanes, knobs
        self.lane = code.name(item % lanes, 0, lanes - 1)
        self._totals: dict[str, Memory] = {}  # By dtype.

    def reduce(self, node: Node, row: Size, extent: Size) -> Term:
        assert isinstance(node.op, Reduce)
        code, (x,), combine = self.code, node.inputs, COMBINE[node.op.function]
        dtype = accumulator(node.output, extent // self.lanes)
        total = Variable(code, dtype)
        total.set(literal(code, identity(node.op.function, dtype), dtype))
        with code.strided(extent, self.lane, self.lanes, self.knobs["unroll"]) as column:
            total.set(combine(total.get(), code.read_flat(x, row * extent + column).to(dtype)))
        if dtype in self._totals:
            code.barrier()  # The last reduction's result has been read.
        else:
            self._totals[dtype] = code.shared(dtype, self.knobs["items"])
        totals = self._totals[dtype]
        code.store(totals, self.item, total.get())
        for half in reversed(powers(self.lanes // 2)):
            code.barrier()
            with code.below(self.lane, half):
                pair = (code.load(totals, self.item + k) for k in (0, half))
                code.store(totals, self.item, combine(*pair))
        code.barrier()
        return code.keep(code.load(totals, self.item - self.lane).to(node.output.dtype))

    def write(self, outputs: list[Value], row: Size, extent: Size) -> None:
        with self.code.strided(extent, self.lane, self.lanes) as column:
            for x in outputs:
                self.code.write(x, row * extent + column)
