"""The loops of a matmul with a sparse weight. See sparse.py for the words."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ....codegen.statements import Divergent, Memory
from ....ir import Index, Size
from ....ir.indexing import unflatten
from ....ir.sizes import at_most, ceildiv, minimum
from ....ops.terms import Term
from ..shuffles import picked, shuffled, transposed, widened
from .panels import Panels, Unit


class Blocking(NamedTuple):
    row_lanes: int  # Rows in a vector.
    per_run: int  # Blocks of the reduction axis.
    kc: int  # Their length.
    long: bool  # Whether a column's sum is. Each block is then a segment: see segments.py.


@dataclass
class SparseTiles(Panels):
    blocking: Blocking

    def __post_init__(self) -> None:
        super().__post_init__()
        matmul, weight = self.matmul, self.matmul.node.inputs[1]
        self.row_lanes, self.per_run, self.kc, self.long = self.blocking
        self.height = self.knobs["rows"] * self.row_lanes
        self.blocks = matmul.k // matmul.run * self.per_run
        self.full = at_most(self.height, matmul.m)  # Then the last rows move back to fit.
        self.whole_vectors = self.full and self.row_lanes == self.lanes
        self.writes_transposed = self.whole_vectors and all(
            map(matmul.task.is_transposed, matmul.task.graph.outputs)
        )
        self.weights = self.code.memory[weight]
        types = "int64", "uint16", "uint8"
        self.table, self.places, self.bytes = (self.code.retyped(self.weights, t) for t in types)

    def write(self) -> None:
        matmul, code, height = self.matmul, self.code, self.height
        grid = ceildiv(matmul.m, height), self.knobs["pieces"]
        with self.units(grid) as (row_block, share):
            first = (
                minimum(row_block * height, matmul.m - height) if self.full else row_block * height
            )
            first = code.name(first, 0, matmul.m - (height if self.full else 1))
            rows = height if self.full else code.name(minimum(height, matmul.m - first), 1, height)
            start, panels = self.panel_share(share)
            held = 1 if self.blocks == 1 else -(-matmul.panels(self.knobs) // self.knobs["pieces"])
            copy = self.stack((self.kc + 1) * height)
            sums = self.stack(held * self.width * height)
            wide = self.wide_stack(held * self.width * height) if self.long else sums
            tile = self.stack(self.row_lanes * self.width)
            self.store(copy, self.kc * height, self.zero, height)
            if self.blocks != 1:
                self.clear(wide, panels * self.vectors * height)
            with code.loop(self.blocks) as block:
                self._copy(copy, first, block)
                with code.loop(panels) as i:
                    unit = Unit(0, code.name(start + i, 0, self.panels - 1), first, rows, tile)
                    corner = 0 if self.blocks == 1 else i * self.width * height
                    last = partial(code.if_at_most, self.blocks - 1, block)
                    if self.knobs["fetch_maps"]:
                        last(partial(self._prefetch, unit))
                    with code.outlined():
                        self._sum(copy, sums, wide, corner, block * self.panels + unit.panel)
                    last(partial(self._deliver, unit, sums, corner))

    def _copy(self, copy: Memory, first: Size, block: Size) -> None:
        """Fills [k, row] from the left operand."""
        matmul, code, a, lanes = self.matmul, self.code, self.matmul.node.inputs[0], self.lanes
        outer = code.name(block // self.per_run, 0, matmul.k // matmul.run - 1) * matmul.run
        start = minimum(block % self.per_run * self.kc, matmul.run - self.kc)

        def read(row: Index, k: Size) -> Term:
            return code.keep(code.read(a, row + unflatten(outer + k, matmul.k_shape)))

        if matmul.rows_are_neighbours and self.whole_vectors:
            with code.loop(self.kc) as j, code.loop(self.knobs["rows"]) as r:
                k = code.name(start + j, 0, matmul.run - 1)
                with code.lanes(first + r * lanes, lanes, 0, matmul.m - 1) as (row, _):
                    vector = read(
                        (0,) * len(matmul.batch_shape) + unflatten(row, matmul.row_shape), k
                    )
                self.store(copy, j * self.height + r * lanes, vector)
            return
        with code.loop(self.knobs["rows"]) as r:
            rows = [first + r * self.row_lanes + n for n in range(self.row_lanes)]
            indices = [self.row_index(0, minimum(row, matmul.m - 1)) for row in rows]
            with code.loop(ceildiv(self.kc, lanes)) as i:
                j = code.name(minimum(i * lanes, self.kc - lanes), 0, self.kc - lanes)
                with code.lanes(start + j, lanes, 0, matmul.run - 1) as (k, _):
                    vectors = [read(index, k) for index in indices]
                square = transposed(vectors, self.row_lanes, lanes)
                for place, vector in zip(self._square(j, r), square, strict=True):
                    self.store(copy, place, vector)

    def _square(self, line: Size, r: Size) -> list[Size]:
        """Where the vectors lie that hold `lanes` lines of [line, row], for one vector of rows."""
        each = self.lanes // self.row_lanes
        return [(line + n * each) * self.height + r * self.row_lanes for n in range(self.row_lanes)]

    def _sum(self, copy: Memory, sums: Memory, wide: Memory, corner: Size, panel: Size) -> None:
        """Adds a block of k to [column, row] of one panel. Panels count on across blocks."""
        code, knobs, single = self.code, self.knobs, self.row_lanes == 1
        together, width, rows = knobs["together"], knobs["sparse"], knobs["rows"]
        lanes, groups = together if single else self.row_lanes, self.width // together
        each = 1 + together // 2 if knobs["window"] else together // width  # Places in a step.
        places_at, weights_at = (self._number(self.table, n) for n in range(2))
        with code.loop(groups) as group:
            totals = self.totals(1 if single else together * rows, lanes)
            at = [corner + group * together * self.height + n * lanes for n in range(len(totals))]
            if self.blocks != 1 and not self.long:
                for total, place in zip(totals, at, strict=True):
                    total.set(self.load(sums, place, lanes))
            begin, end = (self._number(self.table, panel * groups + group + n) for n in (2, 3))
            with code.loop(end - begin) as i:
                places = places_at + (begin + i) * each
                weights = weights_at + (begin + i) * together
                if single:
                    gather = partial(
                        self._picked if knobs["window"] else self._gathered, copy, places
                    )
                    self.add_outer(totals, [gather], self.loads(self.weights, [weights], lanes))
                for first in range(0, 0 if single else together, width):
                    k = self._number(self.places, places + first // width)
                    factors = self.loads(
                        self.weights, (weights + first + n for n in range(width)), 1
                    )
                    vectors = self.loads(copy, (k + r * lanes for r in range(rows)), lanes)
                    self.add_outer(totals[first * rows :], factors, vectors)
            for total, place in zip(totals, at, strict=True):
                result = self.add_wide(wide, place, total.get()) if self.long else total.get()
                self.store(sums, place, result, lanes)

    def _gathered(self, copy: Memory, places: Size) -> Term:
        """For each column of a group, its chain's element of the single row."""
        width, together = self.knobs["sparse"], self.knobs["together"]
        indices = (self._number(self.places, places + n) for n in range(together // width))
        chains = [widened(self.load(copy, k, 1), width) for k in indices]
        return shuffled(chains, range(together))

    def _picked(self, copy: Memory, places: Size) -> Term:
        first = self._number(self.places, places)
        window = [self.load(copy, first + n * self.lanes) for n in range(self.knobs["window"])]
        with self.vector() as (_, lane):
            return picked(window, self.code.load(self.bytes, 2 * places + 2 + lane).to("int32"))

    def _number(self, memory: Memory, place: Size) -> Size:
        return self.code.name(self.code.load(memory, place).to("int64"), 0, 1 << 48)

    @contextmanager
    def _by_columns(self, unit: Unit) -> Iterator[tuple[Size, Size]]:
        """A loop over a panel's columns. Yields each, and where its sums lie."""
        with self.code.loop(self.vectors) as v, self.code.loop(self.lanes) as n:
            column = self.code.name(self.start(unit, v) + n, 0, self.matmul.columns - 1)
            yield column, (v * self.lanes + n) * self.height

    def _prefetch(self, unit: Unit) -> None:
        if not self.writes_transposed:
            self.prefetch_epilogue(unit, 0, unit.rows)
            return
        with self._by_columns(unit) as (column, _), self.code.loop(self.knobs["rows"]) as r:
            for x in self.matmul.task.graph.outputs:
                (first,) = self.matmul.task.positions(x, unit.first + r * self.lanes, column)
                self.code.prefetch(self.code.memory[x], first)

    def _deliver(self, unit: Unit, sums: Memory, corner: Size) -> None:
        """Gives a panel's sums to the epilogue: as rows again, unless it writes them transposed."""
        code, each = self.code, self.row_lanes
        if self.writes_transposed:
            with suppress(Divergent):
                with (
                    code.scoped(),
                    self._by_columns(unit) as (column, at),
                    code.loop(self.knobs["rows"]) as r,
                    code.lanes(unit.first + r * each, each, 0, self.matmul.m - 1) as (row, lane),
                ):
                    self.epilogue(
                        unit._replace(tile=sums), row, column, corner + at + r * each + lane
                    )
                return
        with code.loop(ceildiv(unit.rows, each)) as r:
            with code.loop(self.vectors) as v:
                vectors = [self.load(sums, corner + at) for at in self._square(v * self.lanes, r)]
                for row, vector in enumerate(transposed(vectors, self.lanes, self.lanes)):
                    self.store(unit.tile, row * self.width + v * self.lanes, vector)
            rows = code.name(minimum(each, unit.rows - r * each), 1, each)
            self.finish(unit._replace(first=unit.first + r * each, rows=rows))
