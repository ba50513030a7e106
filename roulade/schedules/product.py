"""The template for a matrix product and the maps that follow it.

The columns are cut into panels. A panel has `vectors` vectors from each of the task's parts, so it
holds all four gates of some cells of an LSTM, and a constant weight is packed panel by panel. One
unit of work is a panel times a `block` of rows: it is summed `rows` at a time in registers, `depth`
terms at a time, into a tile on the stack, and the maps then read the tile.

Columns that do not fill a vector are not padded: the last vector moves back to end at the end.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..codegen import Builder, Target
from ..codegen.statements import Divergent, Memory, Variable
from ..ir import Index, Size, Symbol
from ..ir.indexing import any_index, unflatten
from ..ir.sizes import ceildiv, minimum, product, stride
from ..ops.products import Contract
from ..ops.terms import Term, literal
from ..ops.views import position
from ..partition import Task
from .loops import shared
from .template import Knobs, Template

_TILE_BYTES = 1 << 17  # The most stack that a tile takes.


class Product(Template):
    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self.node = task.anchor
        assert isinstance(self.node.op, Contract)
        self.batch_shape, self.row_shape, self.depth_shape, n = self.node.op.extents(self.node)
        self.batch, self.m, self.k = map(
            product, (self.batch_shape, self.row_shape, self.depth_shape)
        )
        self.columns = n // task.parts
        self.dtype = self.node.output.dtype
        self.itemsize, self.weight_size = (np.dtype(x.dtype).itemsize for x in self.node.inputs)
        lanes = target.lanes(self.dtype)
        self.lanes = min(lanes, self.columns) if isinstance(self.columns, int) else lanes

    @cached_property
    def run(self) -> Size:
        """How many consecutive terms of the sum lie at even steps in both operands."""
        a, b = self.node.inputs
        for axis in range(len(self.depth_shape)):
            shape = self.depth_shape[axis:]
            term = Symbol("term", 0, product(shape) - 1)
            inner, rank = unflatten(term.size, shape), len(shape)
            left = (*any_index(a.shape)[:-rank], *inner)
            right = (*any_index(b.shape)[: -rank - 1], *inner, 0)
            if None not in (stride(position(a, left), term), stride(position(b, right), term)):
                break
        return product(shape)

    def space(self) -> dict[str, list[int]]:
        m, run = self.task.typical(self.m), self.task.typical(self.run)
        vectors = -(-self.task.typical(self.columns) // self.lanes)
        most = max(1, min(vectors, self.target.registers // 2 // self.task.parts))
        return super().space() | {
            "rows": list(range(1, max(1, min(m, self.target.registers - 4)) + 1)),
            "vectors": list(range(1, most + 1)),
            "block": [n for n in (1, 2, 4, 8, 16, 32, 64) if n == 1 or n < 2 * m],  # In `rows`.
            "depth": [
                0,
                *(
                    n
                    for n in (32, 64, 128, 256, 512, 1024)
                    if n < self.task.typical(self.k) and n < 2 * run
                ),
            ],
            "unroll": [n for n in (1, 2, 4) if self.run % n == 0],
            "rows_first": [0, 1] if m > 1 else [0],
        }

    def valid(self, knobs: Knobs) -> bool:
        if not super().valid(knobs):
            return False
        rows, vectors = knobs["rows"], knobs["vectors"] * self.task.parts
        # A single row of many parts may spill, as there is nothing smaller.
        fits = rows * vectors + min(rows, vectors) + 1 <= self.target.registers
        small = knobs["block"] * rows * vectors * self.target.vector_bytes <= _TILE_BYTES
        useful = (knobs["block"] // 2) * rows < max(1, self.task.typical(self.m))
        return (fits or rows == knobs["vectors"] == 1) and small and useful

    def default(self) -> Knobs:
        space, typical = self.space(), self.task.typical
        base = super().default() | {"block": 1, "depth": 0, "unroll": 1, "rows_first": 0}
        tiles = [base | {"rows": r, "vectors": v} for r in space["rows"] for v in space["vectors"]]
        knobs = min(filter(self.valid, tiles), key=lambda tile: self.features(tile)["cycles"])
        # The smaller operand is the one to read again and again.
        knobs["rows_first"] = int(typical(self.m) > typical(self.columns) * self.task.parts)
        blocks = [knobs | {"block": n} for n in space["block"] if n <= 4]
        return min(
            filter(self.valid, blocks), key=lambda k: (self.features(k)["cycles"], -k["block"])
        )

    def features(self, knobs: Knobs) -> dict[str, float]:
        batch, m, k, columns = map(self.task.typical, (self.batch, self.m, self.k, self.columns))
        rows, vectors = knobs["rows"], knobs["vectors"] * self.task.parts
        panels = -(-columns // (self.lanes * knobs["vectors"]))
        blocks = -(-m // (rows * knobs["block"]))
        units = max(1, batch * panels * blocks)

        def term(rows: int) -> float:
            """Cycles for one term: multiplying, loading, or waiting for the term before."""
            spilled = 0.5 * max(0, rows - 10)  # Addresses of rows that no register is left for.
            bound = max(rows * vectors / 2, (rows + vectors) / 2 + spilled, 2.0 * vectors, 4)
            return bound + 0.1 * (rows + 2 * vectors) + 0.25 if rows else 0

        balance = math.ceil(units / knobs["threads"]) / units
        depth = knobs["depth"] or k
        return super().features(knobs) | {
            "cycles": batch * panels * k * (m // rows * term(rows) + term(m % rows)) * balance,
            "accumulators": rows * vectors,
            "units": units,
            "panel_bytes": depth * vectors * self.lanes * self.weight_size,
            "block_bytes": depth * rows * knobs["block"] * self.itemsize,
            "weight_reads": blocks * k * columns * self.task.parts * self.weight_size,
            "row_reads": panels * m * k * self.itemsize,
        }

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        return self.task.parts, knobs["vectors"], self.lanes, len(self.batch_shape)

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        """[batch, panel, term, part, vector, lane]."""
        batch, k, columns = map(self.task.typical, (self.batch, self.k, self.columns))
        span = knobs["vectors"] * self.lanes
        for matrix in weight.reshape(batch, k, -1):
            for first in range(0, columns, span):
                starts = np.minimum(
                    np.arange(first, first + span, self.lanes), columns - self.lanes
                )
                starts = np.add.outer(np.arange(self.task.parts) * columns, starts)
                yield matrix[:, np.add.outer(starts, np.arange(self.lanes)).ravel()]

    def write(self, code: Builder, knobs: Knobs) -> None:
        narrow = knobs | {"vectors": 1, "rows": 1, "unroll": 1}
        wide, scalar = _Loops(self, code, knobs, self.lanes), _Loops(self, code, narrow, 1)
        code.if_at_most(self.lanes, self.columns, wide.write, scalar.write)


@dataclass
class _Loops:
    shape: Product
    code: Builder
    knobs: Knobs
    lanes: int

    @property
    def tile_width(self) -> int:
        return self.shape.task.parts * self.knobs["vectors"] * self.lanes

    @property
    def panels(self) -> Size:
        return ceildiv(self.shape.columns, self.knobs["vectors"] * self.lanes)

    def write(self) -> None:
        shape, code, knobs = self.shape, self.code, self.knobs
        block = knobs["rows"] * knobs["block"]
        blocks = ceildiv(shape.m, block)
        grid = (
            shape.batch,
            *((blocks, self.panels) if knobs["rows_first"] else (self.panels, blocks)),
        )
        with shared(code, product(grid), knobs["threads"], alternate=True) as unit:
            place = [
                code.name(i, 0, n - 1) for i, n in zip(unflatten(unit, grid), grid, strict=True)
            ]
            batch, index, panel = place if knobs["rows_first"] else (place[0], place[2], place[1])
            first = index * block
            count = minimum(block, shape.m - first)
            count = count if isinstance(count, int) else code.name(count, 1, block)
            tile = code.stack(shape.dtype, block * self.tile_width)
            self._sum(_Unit(batch, panel, first, count, tile))
            self._finish(_Unit(batch, panel, first, count, tile))

    def _start(self, panel: Size, vector: Size) -> Size:
        """The first column of a vector, within its part."""
        first = (panel * self.knobs["vectors"] + vector) * self.lanes
        return minimum(first, self.shape.columns - self.lanes)

    def _sum(self, unit: "_Unit") -> None:
        code, depth, run = self.code, self.knobs["depth"], self.shape.run
        outers = self.shape.k // run
        if not depth:
            self._by_rows(unit, (0, outers), (0, run))
            return
        with code.loop(unit.count * self.tile_width // self.lanes) as i, self._lanes() as (_, lane):
            code.store(unit.tile, i * self.lanes + lane, literal(code, 0, self.shape.dtype))
        with code.loop(outers) as outer, code.loop(ceildiv(run, depth)) as i:
            self._by_rows(unit, (outer, 1), (i * depth, minimum(depth, run - i * depth)))

    def _by_rows(self, unit: "_Unit", outers: tuple[Size, Size], terms: tuple[Size, Size]) -> None:
        code, rows, m = self.code, self.knobs["rows"], self.shape.m
        add = partial(self._accumulate, unit, outers, terms)
        with code.loop(unit.count // rows) as i:
            add(i * rows, rows)
        left = unit.count % rows
        if isinstance(m, int):
            if m % rows:
                code.if_at_most(1, left, partial(add, unit.count - m % rows, m % rows))
            return
        for size in (1 << bit for bit in range((rows - 1).bit_length())):
            code.if_at_most(
                size, left % (2 * size), partial(add, unit.count - left % (2 * size), size)
            )

    def _accumulate(
        self,
        unit: "_Unit",
        outers: tuple[Size, Size],
        terms: tuple[Size, Size],
        first: Size,
        rows: int,
    ) -> None:
        """Adds a range of terms to `rows` rows of the tile, in registers."""
        shape, code, unroll = self.shape, self.code, self.knobs["unroll"]
        vectors = self.tile_width // self.lanes
        totals = [
            [Variable(code, shape.dtype, self.lanes) for _ in range(vectors)] for _ in range(rows)
        ]

        def places() -> Iterator[tuple[Variable, Size]]:
            with self._lanes() as (_, lane):
                for r, v in np.ndindex(rows, vectors):
                    yield totals[r][v], (first + r) * self.tile_width + v * self.lanes + lane

        for total, place in places():
            total.set(
                code.load(unit.tile, place)
                if self.knobs["depth"]
                else literal(code, 0, shape.dtype)
            )
        batch = unflatten(unit.batch, shape.batch_shape)
        named = (code.name(unit.first + first + r, 0, shape.m - 1) for r in range(rows))
        indices = [self._named(unflatten(row, shape.row_shape), shape.row_shape) for row in named]
        with code.loop(outers[1]) as i:
            outer = code.name(outers[0] + i, 0, shape.k // shape.run - 1)
            with code.loop(terms[1] // unroll) as j:
                for step in range(unroll):
                    term = outer * shape.run + code.name(
                        terms[0] + j * unroll + step, 0, shape.run - 1
                    )
                    weights = [
                        code.keep(self._weights(unit, term, v).to(shape.dtype))
                        for v in range(vectors)
                    ]
                    for index, row in zip(indices, totals, strict=True):
                        where = (*batch, *index, *unflatten(term, shape.depth_shape))
                        factor = code.keep(code.read(shape.node.inputs[0], where))
                        for weight, total in zip(weights, row, strict=True):
                            total.set(weight.fma(factor, total.get()))
        for total, place in places():
            code.store(unit.tile, place, total.get())

    def _named(self, index: Index, extents: Index) -> Index:
        """Names a row's index ahead of the loop over terms, unless its parts would recombine."""
        a = self.shape.node.inputs[0]
        if a.node is None:
            return index
        return tuple(self.code.name(i, 0, n - 1) for i, n in zip(index, extents, strict=True))

    def _weights(self, unit: "_Unit", term: Size, v: int) -> Term:
        shape, code, b = self.shape, self.code, self.shape.node.inputs[1]
        if shape.task.packed is not None:
            row = (unit.batch * self.panels + unit.panel) * shape.k + term
            with self._lanes() as (_, lane):
                return code.load(code.memory[b], row * self.tile_width + v * self.lanes + lane)
        part, vector = divmod(v, self.knobs["vectors"])
        start = self._start(unit.panel, vector)
        with code.lanes(start, self.lanes, 0, shape.columns - 1) as (column, _):
            index = unflatten(unit.batch, shape.batch_shape) + unflatten(term, shape.depth_shape)
            return code.read(b, (*index, part * shape.columns + column))

    def _finish(self, unit: "_Unit") -> None:
        """Computes the outputs from the tile."""
        shape, code, vectors = self.shape, self.code, self.knobs["vectors"]
        rows = shape.batch * shape.m

        def write(start: Size, width: int, place: Size) -> None:
            with (
                code.block() as statements,
                code.lanes(start, width, 0, shape.columns - 1) as (column, lane),
            ):

                def from_tile(position: Size) -> Term:
                    part = (position - column) // shape.columns - row * shape.task.parts
                    return code.load(unit.tile, place + part * vectors * self.lanes + lane)

                code.computed[shape.node.output] = from_tile
                for x in shape.task.graph.outputs:
                    parts = x.count // rows // shape.columns
                    assert isinstance(parts, int)
                    for part in range(parts):
                        code.write(x, (row * parts + part) * shape.columns + column)
            code.blocks[-1] += statements

        with code.loop(unit.count) as r, code.loop(vectors) as v:
            row = code.name(unit.batch * shape.m + unit.first + r, 0, rows - 1)
            start, place = self._start(unit.panel, v), r * self.tile_width + v * self.lanes
            try:
                write(start, self.lanes, place)
            except Divergent:
                with code.loop(self.lanes) as lane:
                    write(start + lane, 1, place + lane)

    def _lanes(self) -> Any:
        return self.code.lanes(0, self.lanes, 0, self.lanes - 1)


@dataclass
class _Unit:
    batch: Size
    panel: Size
    first: Size  # The block's first row.
    count: Size  # Its rows.
    tile: Memory
