"""The loops of a matrix product on a GPU. See product.py for the words."""

from collections.abc import Callable
from itertools import product as pairs

from ...codegen.grid import GridBuilder
from ...codegen.statements import Memory, Variable
from ...ir import Index, Size
from ...ir.indexing import unflatten
from ...ir.sizes import ceildiv, product
from ...ops.terms import Term, literal
from ..template import Knobs, MatmulTemplate

_SKEW = 4  # Added to a staged term's rows, so that its neighbours fall in other banks.
_UNROLL = 4  # Terms whose loads are in flight together.


def shared_elements(knobs: Knobs, parts: int) -> tuple[int, int, int]:
    """Of the two staged operands, and of the slices' sums."""
    height, width = knobs["down"] * knobs["rows"], knobs["across"] * knobs["columns"] * parts
    sums = knobs["slices"] * height * width if knobs["slices"] > 1 else 0
    return knobs["depth"] * (height + _SKEW), knobs["depth"] * width, sums


class GridTiles:
    def __init__(self, shape: MatmulTemplate, code: GridBuilder, knobs: Knobs) -> None:
        self.shape, self.code, self.knobs, self.parts = shape, code, knobs, shape.task.parts
        self.height, self.width = knobs["down"] * knobs["rows"], knobs["across"] * knobs["columns"]
        self.panels = ceildiv(shape.columns, self.width)
        grid = shape.batch, ceildiv(shape.m, self.height), self.panels
        group_shape = knobs["slices"], knobs["down"], knobs["across"]
        self.items = knobs["slices"] * knobs["down"] * knobs["across"]
        group, self.item = code.launch(product(grid), self.items)
        self.batch, self.block, self.panel = self._parts_of(group, grid)
        self.slice, self.y, self.x = self._parts_of(self.item, group_shape)
        self.zero = literal(code, 0, shape.dtype)
        # An item's rows are neighbours, and its columns lie between those of the other items.
        self.rows = [self.y * knobs["rows"] + r for r in range(knobs["rows"])]
        columns = [c * knobs["across"] + self.x for c in range(knobs["columns"])]
        self.columns = list(pairs(range(self.parts), columns))
        self.sums = [Variable(code, shape.dtype) for _ in pairs(self.rows, self.columns)]

    def write(self) -> None:
        for total in self.sums:
            total.set(self.zero)
        if self.knobs["depth"]:
            self._sum_staged()
        else:
            self._sum_directly()
        if self.knobs["slices"] > 1:
            self._finish_together()
        else:
            self._finish_alone()

    def _sum_directly(self) -> None:
        rows = [self._row_index(row) for row in self.rows]
        with self.code.strided(self.shape.k, self.slice, self.knobs["slices"], _UNROLL) as term:
            left = [self._left(row, term) for row in rows]
            self._multiply(left, [self._right(part, term, c) for part, c in self.columns])

    def _sum_staged(self) -> None:
        code, k, depth = self.code, self.shape.k, self.knobs["depth"]
        counts = shared_elements(self.knobs, self.parts)
        left, right = (code.shared(self.shape.dtype, count) for count in counts[:2])
        pitch = self.height + _SKEW

        def stage(memory: Memory, place: Size, term: Size, read: Callable[[Size], Term]) -> None:
            if k % depth != 0:
                code.store(memory, place, self.zero)
            with code.below(step * depth + term, k) as inside:
                code.store(memory, place, read(inside))

        with code.loop(ceildiv(k, depth)) as step:
            with code.strided(self.height * depth, self.item, self.items, 8) as place:
                row, term = self._parts_of(place, (self.height, depth))
                stage(left, term * pitch + row, term, lambda t: self._left(self._row_index(row), t))
            with code.strided(counts[1], self.item, self.items, 8) as place:
                part, term, column = self._parts_of(place, (self.parts, depth, self.width))
                stage(right, place, term, lambda t: self._right(part, t, column))
            code.barrier()
            with code.strided(depth, self.slice, self.knobs["slices"], _UNROLL) as term:
                places = ((part * depth + term) * self.width + c for part, c in self.columns)
                self._multiply(
                    [code.load(left, term * pitch + row) for row in self.rows],
                    [code.load(right, place) for place in places],
                )
            code.barrier()

    def _multiply(self, left: list[Term], right: list[Term]) -> None:
        factors = pairs(*([*map(self.code.keep, side)] for side in (left, right)))
        for total, (a, b) in zip(self.sums, factors, strict=True):
            total.set(a.fma(b, total.get()))

    def _row_index(self, row: Size) -> Index:
        shape, code = self.shape, self.code
        row = code.clamped(self.block * self.height + row, shape.m)
        # Through a view its parts are worked out ahead of the sum. Without one they recombine.
        split = self._parts_of if shape.node.inputs[0].node else unflatten
        return unflatten(self.batch, shape.batch_shape) + split(row, shape.row_shape)

    def _left(self, row: Index, term: Size) -> Term:
        return self.code.read(
            self.shape.node.inputs[0], row + unflatten(term, self.shape.depth_shape)
        )

    def _right(self, part: Size, term: Size, column: Size) -> Term:
        shape, code, b = self.shape, self.code, self.shape.node.inputs[1]
        if shape.task.packed is not None:
            run = (self.batch * self.panels + self.panel) * self.parts + part
            position = (run * shape.k + term) * self.width + column
            return code.load(code.memory[b], position).to(shape.dtype)
        column = part * shape.columns + code.clamped(
            self.panel * self.width + column, shape.columns
        )
        index = unflatten(self.batch, shape.batch_shape) + unflatten(term, shape.depth_shape)
        return code.read(b, (*index, column))

    def _finish_alone(self) -> None:
        code, rows, columns = self.code, self.knobs["rows"], self.knobs["columns"]
        tile = code.stack(self.shape.dtype, len(self.sums))
        for place, total in enumerate(self.sums):
            code.store(tile, place, total.get())
        with code.loop(rows) as r, code.loop(columns) as c:
            row, column = self.y * rows + r, c * self.knobs["across"] + self.x
            self._maps(row, column, lambda p: code.load(tile, (r * self.parts + p) * columns + c))

    def _finish_together(self) -> None:
        code, slices = self.code, self.knobs["slices"]
        area = self.height * self.parts * self.width
        tile = code.shared(self.shape.dtype, slices * area)

        def place(row: Size, part: Size, column: Size) -> Size:
            return (row * self.parts + part) * self.width + column

        for total, (row, at) in zip(self.sums, pairs(self.rows, self.columns), strict=True):
            code.store(tile, self.slice * area + place(row, *at), total.get())
        code.barrier()
        with code.strided(area, self.item, self.items) as element:
            total = Variable(code, self.shape.dtype)
            total.set(self.zero)
            with code.unrolled(slices, 8) as k:
                total.set(total.get() + code.load(tile, k * area + element))
            code.store(tile, element, total.get())
        code.barrier()
        with code.strided(self.height * self.width, self.item, self.items) as element:
            row, column = self._parts_of(element, (self.height, self.width))
            self._maps(row, column, lambda part: code.load(tile, place(row, part, column)))

    def _maps(self, row: Size, column: Size, result: Callable[[Size], Term]) -> None:
        """Computes the outputs at one place of the group's tile, given its `result` by part."""
        shape, code, rows = self.shape, self.code, self.shape.batch * self.shape.m
        with (
            code.below(self.block * self.height + row, shape.m) as inside,
            code.below(self.panel * self.width + column, shape.columns) as column,
        ):
            row = code.name(self.batch * shape.m + inside, 0, rows - 1)
            code.computed[shape.node.output] = lambda position: result(
                (position - column) // shape.columns - row * self.parts
            )
            for x in shape.task.graph.outputs:
                for position in shape.task.positions(x, row, column):
                    code.write(x, position)

    def _parts_of(self, position: Size, shape: tuple[Size, ...]) -> Index:
        index = unflatten(position, shape)
        return tuple(self.code.name(i, 0, n - 1) for i, n in zip(index, shape, strict=True))
