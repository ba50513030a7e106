"""What the forms of a matmul share: its panels, and the epilogue that reads a finished tile.

See dense.py for the words.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ....codegen import Builder
from ....codegen.statements import Divergent, Memory, Variable
from ....ir import Index, Size
from ....ir.indexing import unflatten
from ....ir.sizes import ceildiv, minimum, product, symbols
from ....ops.contraction import widen_weight
from ....ops.terms import Term, literal
from ...template import Knobs
from ..loops import aligned_stack, balanced, shared
from .geometry import Geometry

Loads: TypeAlias = Sequence[Callable[[], Term]]


class Unit(NamedTuple):
    batch: Size
    panel: Size
    first: Size  # Of its rows.
    rows: Size
    tile: Memory
    corner: Size = 0  # Where in the tile its first row lies.


@dataclass
class Panels:
    matmul: Geometry
    code: Builder
    knobs: Knobs
    lanes: int

    def __post_init__(self) -> None:
        span = self.knobs["vectors"] * self.lanes
        self.width = self.matmul.task.parts * span  # Of a panel, and of the tile.
        self.vectors = self.width // self.lanes
        self.used = self.knobs["vectors"]  # Of each part. A last panel may have fewer.
        self.panels = ceildiv(self.matmul.columns, span)
        self.backwards: Size = 0  # 1 while a thread takes its units from the last to the first.
        self.zero = literal(self.code, 0, self.matmul.dtype)

    @contextmanager
    def units(self, grid: Index) -> Iterator[Index]:
        """A loop over the units of work, across the threads."""
        code, count, threads = self.code, product(grid), self.knobs["threads"]
        if self.knobs["balance"]:
            with balanced(code, count, threads) as (number, self.backwards):
                yield self.named(unflatten(number, grid), grid)
            return
        self.backwards = code.trip % 2
        with shared(code, count, threads, alternate=True) as number:
            yield self.named(unflatten(number, grid), grid)

    def stack(self, count: int) -> Memory:
        return aligned_stack(self.code, self.matmul.dtype, count)

    def wide_stack(self, count: int) -> Memory:
        """Room in float64, in which the segments of a long sum are added up."""
        return aligned_stack(self.code, "float64", count)

    def add_wide(self, wide: Memory, first: Size, segment: Term) -> Term:
        """Adds a segment's sums to those before it. Returns the total, in the matmul's dtype."""
        with self.vector(segment.lanes) as (_, lane):
            total = self.code.keep(self.code.load(wide, first + lane) + segment.to(wide.dtype))
            self.code.store(wide, first + lane, total)
        return total.to(segment.dtype)

    def clear(self, memory: Memory, vectors: Size, first: Size = 0) -> None:
        with self.code.loop(vectors) as i:
            self.store(memory, first + i * self.lanes, literal(self.code, 0, memory.dtype))

    def load(self, memory: Memory, first: Size, lanes: int | None = None) -> Term:
        """A vector, in the matmul's dtype."""
        with self.vector(lanes) as (_, lane):
            return self.code.keep(
                widen_weight(self.code.load(memory, first + lane), self.matmul.dtype)
            )

    def store(self, memory: Memory, first: Size, term: Term, lanes: int | None = None) -> None:
        with self.vector(lanes) as (_, lane):
            self.code.store(memory, first + lane, term)

    def totals(self, count: int, lanes: int | None = None) -> list[Variable]:
        """Registers to sum in, at zero."""
        return self.code.variables(count, self.zero, lanes or self.lanes)

    def add_outer(self, totals: Sequence[Variable], rows: Loads, columns: Loads) -> None:
        """Adds each row's factor times each column's to `totals`, which are [row, column].

        The fewer factors are held in registers, while the others pass through one.
        """
        places = np.arange(len(rows) * len(columns)).reshape(len(rows), len(columns))
        if len(rows) < len(columns):
            rows, columns, places = columns, rows, places.T
        held = [self.code.keep(load()) for load in columns]
        for load, line in zip(rows, places, strict=True):
            factor = self.code.keep(load())
            for other, place in zip(held, line, strict=True):
                totals[place].set(factor.fma(other, totals[place].get()))

    def loads(self, memory: Memory, firsts: Iterable[Size], lanes: int | None = None) -> Loads:
        return [partial(self.load, memory, first, lanes) for first in firsts]

    def row_index(self, batch: Size, row: Size) -> Index:
        matmul = self.matmul
        index = unflatten(self.code.name(row, 0, matmul.m - 1), matmul.row_shape)
        # Through a view its parts are worked out ahead of the sum. Without one they recombine.
        index = self.named(index, matmul.row_shape) if matmul.node.inputs[0].node else index
        return unflatten(batch, matmul.batch_shape) + index

    def prefetch_epilogue(self, unit: Unit, first: Size, rows: Size) -> None:
        """Prefetches what the epilogue will read and write for these rows, found by a dry run."""
        code = self.code
        with code.loop(rows) as r, code.loop(self.used) as v:
            row = self._row(unit, first + r)
            with self.columns(unit, v) as (column, _):
                known, code.touched = set(code.symbols), []
                with suppress(Divergent), code.block():
                    self.epilogue(unit, row, column, 0)
            for memory, position in dict.fromkeys(code.touched):
                moves = self.matmul.m == 1 or not symbols(row).isdisjoint(symbols(position))
                if moves and memory in code.memory.values() and symbols(position) <= known:
                    code.prefetch(memory, position)

    def finish(self, unit: Unit) -> None:
        code = self.code
        with code.loop(unit.rows) as r, code.loop(self.used) as v:
            row, place = self._row(unit, r), unit.corner + r * self.width + v * self.lanes
            try:
                with code.scoped(), self.columns(unit, v) as (column, lane):
                    self.epilogue(unit, row, column, place + lane)
            except Divergent:
                with code.loop(self.lanes) as lane:
                    column = code.name(self.start(unit, v) + lane, 0, self.matmul.columns - 1)
                    self.epilogue(unit, row, column, place + lane)

    def columns(self, unit: Unit, vector: Size) -> Any:
        return self.code.lanes(self.start(unit, vector), self.lanes, 0, self.matmul.columns - 1)

    def vector(self, lanes: int | None = None) -> Any:
        return self.code.vector(lanes or self.lanes)

    def named(self, index: Index, extents: Index) -> Index:
        return tuple(self.code.name(i, 0, n - 1) for i, n in zip(index, extents, strict=True))

    def panel_share(self, number: Size) -> tuple[Size, Size]:
        """The first panel, and how many there are, in one of the knob `pieces` shares of them."""
        pieces, code = self.knobs["pieces"], self.code
        first = code.name(self.panels * number // pieces, 0, self.panels)
        return first, code.name(self.panels * (number + 1) // pieces - first, 0, self.panels)

    def epilogue(self, unit: Unit, row: Size, column: Size, place: Size) -> None:
        """Computes the outputs at one column of each part, the first of which is at `place`."""
        matmul, code = self.matmul, self.code

        def from_tile(position: Size) -> Term:
            part = (position - column) // matmul.columns - row * matmul.task.parts
            return code.load(unit.tile, place + part * self.knobs["vectors"] * self.lanes)

        code.computed[matmul.node.output] = from_tile
        for x in matmul.task.graph.outputs:
            for position in matmul.task.positions(x, row, column):
                code.write(x, position)

    def _row(self, unit: Unit, r: Size) -> Size:
        matmul = self.matmul
        return self.code.name(
            unit.batch * matmul.m + unit.first + r, 0, matmul.batch * matmul.m - 1
        )

    def start(self, unit: Unit, vector: Size) -> Size:
        """The first column of a vector, within its part."""
        first = (unit.panel * self.knobs["vectors"] + vector) * self.lanes
        return minimum(first, self.matmul.columns - self.lanes)
