"""The loops of a matrix product. See product.py for the words."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ..codegen import Builder
from ..codegen.statements import Divergent, Memory, Variable
from ..ir import Index, Size
from ..ir.indexing import unflatten
from ..ir.sizes import ceildiv, minimum, product, symbols
from ..ops.terms import Term, literal
from .loops import shared
from .template import Knobs

if TYPE_CHECKING:
    from .product import Product

_LINE = 64  # Bytes.

Span: TypeAlias = tuple[Size, Size]  # A start and a count.


class Unit(NamedTuple):
    batch: Size
    panel: Size
    first: Size  # Of its rows.
    rows: Size
    tile: Memory


@dataclass
class Tiles:
    shape: "Product"
    code: Builder
    knobs: Knobs
    lanes: int

    def __post_init__(self) -> None:
        span = self.knobs["vectors"] * self.lanes
        self.width = self.shape.task.parts * span  # Of a panel, and of the tile.
        self.panels = ceildiv(self.shape.columns, span)
        self.block = self.knobs["rows"] * self.knobs["block"]
        self.zero = literal(self.code, 0, self.shape.dtype)

    def write(self) -> None:
        shape, code, order = self.shape, self.code, 1 if self.knobs["rows_first"] else -1
        grid = shape.batch, *(ceildiv(shape.m, self.block), self.panels)[::order]
        with shared(code, product(grid), self.knobs["threads"], alternate=True) as number:
            batch, *place = self._named(unflatten(number, grid), grid)
            block, panel = place[::order]
            first = block * self.block
            rows = code.name(minimum(self.block, shape.m - first), 1, self.block)
            # Where the sum is in one piece, the maps follow each group of rows at once.
            height = self.block if self.knobs["depth"] else self.knobs["rows"]
            with code.loop(ceildiv(rows, height)) as i:
                count = code.name(minimum(height, rows - i * height), 1, height)
                tile = code.stack(shape.dtype, height * self.width)
                unit = Unit(batch, panel, first + i * height, count, tile)
                self._sum(unit)
                self._finish(unit)

    def _sum(self, unit: Unit) -> None:
        code, depth, run = self.code, self.knobs["depth"], self.shape.run
        runs = self.shape.k // run
        if not depth:
            self._by_rows(unit, (0, runs), (0, run))
            return
        with code.loop(unit.rows * self.width // self.lanes) as i, self._vector() as (_, lane):
            code.store(unit.tile, i * self.lanes + lane, self.zero)
        with code.loop(runs) as outer, code.loop(ceildiv(run, depth)) as i:
            self._by_rows(unit, (outer, 1), (i * depth, minimum(depth, run - i * depth)))

    def _by_rows(self, unit: Unit, runs: Span, terms: Span) -> None:
        """Whole groups of rows, then the rest: in one group if it is known, else in halves."""
        code, rows, m = self.code, self.knobs["rows"], self.shape.m
        add = partial(self._accumulate, unit, runs, terms)
        with code.loop(unit.rows // rows) as i:
            add(i * rows, rows)
        left = unit.rows % rows
        if not isinstance(m, int):
            for size in (1 << bit for bit in range((rows - 1).bit_length())):
                rest = left % (2 * size)
                code.if_at_most(size, rest, partial(add, unit.rows - rest, size))
        elif m % rows:
            code.if_at_most(1, left, partial(add, unit.rows - m % rows, m % rows))

    def _accumulate(self, unit: Unit, runs: Span, terms: Span, first: Size, rows: int) -> None:
        """Adds some terms of some runs to `rows` rows of the tile, in registers."""
        shape, code, unroll = self.shape, self.code, self.knobs["unroll"]
        vectors = self.width // self.lanes
        totals = [Variable(code, shape.dtype, self.lanes) for _ in range(rows * vectors)]

        def places() -> Iterator[tuple[Variable, Size]]:
            with self._vector() as (_, lane):
                for k, total in enumerate(totals):
                    yield total, first * self.width + k * self.lanes + lane

        if self.knobs["fetch_maps"]:
            code.if_at_most(runs[0] + terms[0], 0, partial(self._fetch_maps, unit, first, rows))
        for total, place in places():
            total.set(code.load(unit.tile, place) if self.knobs["depth"] else self.zero)
        indices = [self._row_index(unit, first + r) for r in range(rows)]
        with code.loop(runs[1]) as i:
            start = code.name(runs[0] + i, 0, shape.k // shape.run - 1) * shape.run
            with code.loop(terms[1] // unroll) as j:
                for step in range(unroll):
                    term = start + code.name(terms[0] + j * unroll + step, 0, shape.run - 1)
                    if self.knobs["fetch_weights"]:
                        self._fetch_weights(unit, first, term)
                    weights = [code.keep(self._weights(unit, term, v)) for v in range(vectors)]
                    depth = unflatten(term, shape.depth_shape)
                    for r, index in enumerate(indices):
                        factor = code.keep(code.read(shape.node.inputs[0], index + depth))
                        for weight, total in zip(weights, totals[r * vectors :], strict=False):
                            total.set(weight.fma(factor, total.get()))
        for total, place in places():
            code.store(unit.tile, place, total.get())

    def _row_index(self, unit: Unit, r: Size) -> Index:
        shape = self.shape
        index = unflatten(self.code.name(unit.first + r, 0, shape.m - 1), shape.row_shape)
        # Through a view its parts are worked out ahead of the sum. Without one they recombine.
        index = self._named(index, shape.row_shape) if shape.node.inputs[0].node else index
        return unflatten(unit.batch, shape.batch_shape) + index

    def _weights(self, unit: Unit, term: Size, v: int) -> Term:
        shape, code, b = self.shape, self.code, self.shape.node.inputs[1]
        if shape.task.packed is not None:
            span = self.width // self.knobs["streams"]
            stream, offset = divmod(v * self.lanes, span)
            position = self._packed(unit) + (stream * shape.k + term) * span + offset
            with self._vector() as (_, lane):
                return code.load(code.memory[b], position + lane).to(shape.dtype)
        part, vector = divmod(v, self.knobs["vectors"])
        index = unflatten(unit.batch, shape.batch_shape) + unflatten(term, shape.depth_shape)
        with self._columns(unit, vector) as (column, _):
            return code.read(b, (*index, part * shape.columns + column))

    def _packed(self, unit: Unit, panels_on: Size = 0) -> Size:
        """Where a panel starts."""
        return (unit.batch * self.panels + unit.panel + panels_on) * self.shape.k * self.width

    def _fetch_weights(self, unit: Unit, first: Size, term: Size) -> None:
        """Fetches the next panel, at a pace that spreads it over all the work on this one."""
        shape, code, rows = self.shape, self.code, self.knobs["rows"]
        together, row = shape.task.typical(shape.m), unit.first + first
        if self.knobs["rows_first"]:
            together, row = min(together, self.block), row % self.block
        groups = max(1, together // rows)
        step, done = -(-self.width // groups), minimum(row // rows, groups - 1) * shape.k + term
        start = self._packed(unit, 1 - 2 * (code.trip % 2)) + done * step
        for offset in range(0, step, _LINE // shape.weight_size):
            code.prefetch(code.memory[shape.node.inputs[1]], start + offset)

    def _fetch_maps(self, unit: Unit, first: Size, rows: int) -> None:
        """Fetches what the maps will read and write for these rows, found by a dry run of them."""
        code = self.code
        with code.loop(rows) as r, code.loop(self.knobs["vectors"]) as v:
            row = self._row(unit, first + r)
            with self._columns(unit, v) as (column, _):
                known, code.touched = set(code.symbols), []
                with suppress(Divergent), code.block():
                    self._maps(unit, row, column, 0)
            for memory, position in dict.fromkeys(code.touched):
                moves = self.shape.m == 1 or not symbols(row).isdisjoint(symbols(position))
                if moves and memory in code.memory.values() and symbols(position) <= known:
                    code.prefetch(memory, position)

    def _finish(self, unit: Unit) -> None:
        code = self.code
        with code.loop(unit.rows) as r, code.loop(self.knobs["vectors"]) as v:
            row, place = self._row(unit, r), r * self.width + v * self.lanes
            try:
                with code.block() as statements, self._columns(unit, v) as (column, lane):
                    self._maps(unit, row, column, place + lane)
                code.blocks[-1] += statements
            except Divergent:
                with code.loop(self.lanes) as lane:
                    column = code.name(self._start(unit, v) + lane, 0, self.shape.columns - 1)
                    self._maps(unit, row, column, place + lane)

    def _maps(self, unit: Unit, row: Size, column: Size, place: Size) -> None:
        """Computes the outputs at one column of each part, the first of which is at `place`."""
        shape, code = self.shape, self.code

        def from_tile(position: Size) -> Term:
            part = (position - column) // shape.columns - row * shape.task.parts
            return code.load(unit.tile, place + part * self.knobs["vectors"] * self.lanes)

        code.computed[shape.node.output] = from_tile
        for x in shape.task.graph.outputs:
            parts = x.count // (shape.batch * shape.m) // shape.columns
            assert isinstance(parts, int)
            for part in range(parts):
                code.write(x, (row * parts + part) * shape.columns + column)

    def _row(self, unit: Unit, r: Size) -> Size:
        shape = self.shape
        return self.code.name(unit.batch * shape.m + unit.first + r, 0, shape.batch * shape.m - 1)

    def _start(self, unit: Unit, vector: Size) -> Size:
        """The first column of a vector, within its part."""
        first = (unit.panel * self.knobs["vectors"] + vector) * self.lanes
        return minimum(first, self.shape.columns - self.lanes)

    def _columns(self, unit: Unit, vector: Size) -> Any:
        return self.code.lanes(self._start(unit, vector), self.lanes, 0, self.shape.columns - 1)

    def _vector(self) -> Any:
        return self.code.lanes(0, self.lanes, 0, self.lanes - 1)

    def _named(self, index: Index, extents: Index) -> Index:
        return tuple(self.code.name(i, 0, n - 1) for i, n in zip(index, extents, strict=True))
