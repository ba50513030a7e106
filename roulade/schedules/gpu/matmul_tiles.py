"""The loops of a matmul on a GPU. See matmul.py for the words."""

from collections.abc import Callable
from itertools import product as pairs

from ...codegen.grid import GridBuilder
from ...codegen.statements import Memory, Variable
from ...ir import Index, Size
from ...ir.indexing import unflatten
from ...ir.sizes import ceildiv, product
from ...ops.contraction import widen_weight
from ...ops.terms import Term, literal
from ..segments import SEGMENT, Segments, Span
from ..template import Knobs, MatmulTemplate

_SKEW = 4  # Added to the staged rows of one k, so that those of the next fall in other banks.
_UNROLL = 4  # Steps along k whose loads are in flight together.


def shared_elements(knobs: Knobs, parts: int) -> tuple[int, int, int]:
    """Of the two staged operands, and of the slices' sums."""
    height, width = knobs["down"] * knobs["rows"], knobs["across"] * knobs["columns"] * parts
    sums = knobs["slices"] * height * width if knobs["slices"] > 1 else 0
    return knobs["depth"] * (height + _SKEW), knobs["depth"] * width, sums


class GridTiles:
    def __init__(self, matmul: MatmulTemplate, code: GridBuilder, knobs: Knobs) -> None:
        self.matmul, self.code, self.knobs, self.parts = matmul, code, knobs, matmul.task.parts
        self.height, self.width = knobs["down"] * knobs["rows"], knobs["across"] * knobs["columns"]
        self.panels = ceildiv(matmul.columns, self.width)
        grid = matmul.batch, ceildiv(matmul.m, self.height), self.panels
        group_shape = knobs["slices"], knobs["down"], knobs["across"]
        self.items = knobs["slices"] * knobs["down"] * knobs["across"]
        group, self.item = code.launch(product(grid), self.items)
        self.batch, self.block, self.panel = self._parts_of(group, grid)
        self.slice, self.y, self.x = self._parts_of(self.item, group_shape)
        self.zero = literal(code, 0, matmul.dtype)
        # An item's rows are neighbours, and its columns lie between those of the other items.
        self.rows = [self.y * knobs["rows"] + r for r in range(knobs["rows"])]
        columns = [c * knobs["across"] + self.x for c in range(knobs["columns"])]
        self.columns = list(pairs(range(self.parts), columns))
        self.sums = [Variable(code, matmul.dtype) for _ in pairs(self.rows, self.columns)]

    def write(self) -> None:
        self._sum_in_segments()
        if self.knobs["slices"] > 1:
            self._finish_together()
        else:
            self._finish_alone()

    def _sum_in_segments(self) -> None:
        """Segments are added up in the matmul's dtype, since a device may lack float64.

        Loops that are not unrolled keep their totals in memory, and leave the sums all registers.
        """
        code, k, dtype, count = self.code, self.matmul.k, self.matmul.dtype, len(self.sums)
        segments = Segments(code, k, dtype)
        totals = [code.stack(dtype, count) for _ in range(2 * segments.may_be_long)]

        def clear() -> None:
            with code.rolled(count) as n:
                code.store(totals[0], n, self.zero)

        def carry() -> None:
            earlier, latest = totals
            for place, total in enumerate(self.sums):
                code.store(latest, place, total.get())
            with code.rolled(count) as n:
                code.store(earlier, n, code.load(earlier, n) + code.load(latest, n))
            for place, total in enumerate(self.sums):
                total.set(code.load(earlier, place))

        segments.if_long(clear)
        with segments.spans(k, SEGMENT * self.knobs["slices"]) as span:
            for total in self.sums:
                total.set(self.zero)
            (self._sum_staged if self.knobs["depth"] else self._sum_directly)(span)
            segments.if_long(carry)

    def _sum_directly(self, span: Span) -> None:
        rows = [self._row_index(row) for row in self.rows]
        with self.code.strided(span[1], self.slice, self.knobs["slices"], _UNROLL) as j:
            k = self.code.name(span[0] + j, 0, self.matmul.k - 1)
            left = [self._left(row, k) for row in rows]
            self._multiply(left, [self._right(part, k, c) for part, c in self.columns])

    def _sum_staged(self, span: Span) -> None:
        code, (start, extent), kc = self.code, span, self.knobs["depth"]
        counts = shared_elements(self.knobs, self.parts)
        left, right = (code.shared(self.matmul.dtype, count) for count in counts[:2])
        pitch = self.height + _SKEW

        def stage(memory: Memory, place: Size, k: Size, read: Callable[[Size], Term]) -> None:
            if self.matmul.k % kc != 0:
                code.store(memory, place, self.zero)
            with code.below(step * kc + k, extent) as inside:
                code.store(memory, place, read(code.name(start + inside, 0, self.matmul.k - 1)))

        with code.loop(ceildiv(extent, kc)) as step:
            with code.strided(self.height * kc, self.item, self.items, 8) as place:
                row, k = self._parts_of(place, (self.height, kc))
                stage(left, k * pitch + row, k, lambda t: self._left(self._row_index(row), t))
            with code.strided(counts[1], self.item, self.items, 8) as place:
                part, k, column = self._parts_of(place, (self.parts, kc, self.width))
                stage(right, place, k, lambda t: self._right(part, t, column))
            code.barrier()
            with code.strided(kc, self.slice, self.knobs["slices"], _UNROLL) as k:
                places = ((part * kc + k) * self.width + c for part, c in self.columns)
                self._multiply(
                    [code.load(left, k * pitch + row) for row in self.rows],
                    [code.load(right, place) for place in places],
                )
            code.barrier()

    def _multiply(self, left: list[Term], right: list[Term]) -> None:
        factors = pairs(*([*map(self.code.keep, side)] for side in (left, right)))
        for total, (a, b) in zip(self.sums, factors, strict=True):
            total.set(a.fma(b, total.get()))

    def _row_index(self, row: Size) -> Index:
        matmul, code = self.matmul, self.code
        row = code.clamped(self.block * self.height + row, matmul.m)
        # Through a view its parts are worked out ahead of the sum. Without one they recombine.
        split = self._parts_of if matmul.node.inputs[0].node else unflatten
        return unflatten(self.batch, matmul.batch_shape) + split(row, matmul.row_shape)

    def _left(self, row: Index, k: Size) -> Term:
        return self.code.read(self.matmul.node.inputs[0], row + unflatten(k, self.matmul.k_shape))

    def _right(self, part: Size, k: Size, column: Size) -> Term:
        matmul, code, b = self.matmul, self.code, self.matmul.node.inputs[1]
        if matmul.task.packed is not None:
            run = (self.batch * self.panels + self.panel) * self.parts + part
            position = (run * matmul.k + k) * self.width + column
            return widen_weight(code.load(code.memory[b], position), matmul.dtype)
        column = part * matmul.columns + code.clamped(
            self.panel * self.width + column, matmul.columns
        )
        index = unflatten(self.batch, matmul.batch_shape) + unflatten(k, matmul.k_shape)
        return code.read(b, (*index, column))

    def _finish_alone(self) -> None:
        code, rows, columns = self.code, self.knobs["rows"], self.knobs["columns"]
        tile = code.stack(self.matmul.dtype, len(self.sums))
        for place, total in enumerate(self.sums):
            code.store(tile, place, total.get())
        with code.loop(rows) as r, code.loop(columns) as c:
            row, column = self.y * rows + r, c * self.knobs["across"] + self.x
            self._epilogue(
                row, column, lambda p: code.load(tile, (r * self.parts + p) * columns + c)
            )

    def _finish_together(self) -> None:
        code, slices = self.code, self.knobs["slices"]
        area = self.height * self.parts * self.width
        tile = code.shared(self.matmul.dtype, slices * area)

        def place(row: Size, part: Size, column: Size) -> Size:
            return (row * self.parts + part) * self.width + column

        for total, (row, at) in zip(self.sums, pairs(self.rows, self.columns), strict=True):
            code.store(tile, self.slice * area + place(row, *at), total.get())
        code.barrier()
        with code.strided(area, self.item, self.items) as element:
            total = Variable(code, self.matmul.dtype)
            total.set(self.zero)
            with code.unrolled(slices, 8) as s:
                total.set(total.get() + code.load(tile, s * area + element))
            code.store(tile, element, total.get())
        code.barrier()
        with code.strided(self.height * self.width, self.item, self.items) as element:
            row, column = self._parts_of(element, (self.height, self.width))
            self._epilogue(row, column, lambda part: code.load(tile, place(row, part, column)))

    def _epilogue(self, row: Size, column: Size, result: Callable[[Size], Term]) -> None:
        """Computes the outputs at one place of the group's tile, given its `result` by part."""
        matmul, code, rows = self.matmul, self.code, self.matmul.batch * self.matmul.m
        with (
            code.below(self.block * self.height + row, matmul.m) as inside,
            code.below(self.panel * self.width + column, matmul.columns) as column,
        ):
            row = code.name(self.batch * matmul.m + inside, 0, rows - 1)
            code.computed[matmul.node.output] = lambda position: result(
                (position - column) // matmul.columns - row * self.parts
            )
            for x in matmul.task.graph.outputs:
                for position in matmul.task.positions(x, row, column):
                    code.write(x, position)

    def _parts_of(self, position: Size, extents: tuple[Size, ...]) -> Index:
        index = unflatten(position, extents)
        return tuple(self.code.name(i, 0, n - 1) for i, n in zip(index, extents, strict=True))
