"""The loops of a dense matrix product. See product.py for the words."""

from functools import partial
from typing import TypeAlias

from ....codegen.statements import Memory
from ....ir import Size
from ....ir.indexing import unflatten
from ....ir.sizes import ceildiv, minimum
from ....ops.terms import Term
from .panels import LINE, Loads, Panels, Unit

Span: TypeAlias = tuple[Size, Size]  # A start and a count.


class Tiles(Panels):
    @property
    def block(self) -> int:
        return self.knobs["rows"] * self.knobs["block"]

    def write(self) -> None:
        shape, code, order = self.shape, self.code, 1 if self.knobs["rows_first"] else -1
        grid = shape.batch, *(ceildiv(shape.m, self.block), self.panels)[::order]
        with self.units(grid) as (batch, *place):
            block, panel = place[::order]
            first = block * self.block
            rows = code.name(minimum(self.block, shape.m - first), 1, self.block)
            # Where the sum is in one piece, the maps follow each group of rows at once.
            height = self.block if self.knobs["depth"] else self.knobs["rows"]
            with code.loop(ceildiv(rows, height)) as i:
                count = code.name(minimum(height, rows - i * height), 1, height)
                tile = self.stack(height * self.width)
                unit = Unit(batch, panel, first + i * height, count, tile)
                with code.apart():
                    self._sum(unit)
                self.finish(unit)

    def _sum(self, unit: Unit) -> None:
        code, depth, run = self.code, self.knobs["depth"], self.shape.run
        runs = self.shape.k // run
        if not depth:
            self._by_rows(unit, (0, runs), (0, run))
            return
        with code.loop(unit.rows * self.vectors) as i:
            self.store(unit.tile, i * self.lanes, self.zero)
        with code.loop(runs) as outer, code.loop(ceildiv(run, depth)) as i:
            terms = i * depth, minimum(depth, run - i * depth)
            copy = self._copy(unit, outer * run, terms) if self.shape.copies(self.knobs) else None
            self._by_rows(unit, (outer, 1), terms, copy)

    def _copy(self, unit: Unit, start: Size, terms: Span) -> Memory:
        """Packs these terms of a right operand that is only known at run time."""
        code, room = self.code, self.stack(self.knobs["depth"] * self.width)
        with code.loop(terms[1]) as j:
            term = start + code.name(terms[0] + j, 0, self.shape.run - 1)
            for v in range(self.vectors):
                self.store(room, j * self.width + v * self.lanes, self._weights(unit, term, v))
        return room

    def _by_rows(self, unit: Unit, runs: Span, terms: Span, copy: Memory | None = None) -> None:
        """Whole groups of rows, then the rest: in one group if it is known, else in halves."""
        code, rows, m = self.code, self.knobs["rows"], self.shape.m
        add = partial(self._accumulate, unit, runs, terms, copy)
        with code.loop(unit.rows // rows) as i:
            add(i * rows, rows)
        left = unit.rows % rows
        if not isinstance(m, int):
            for size in (1 << bit for bit in range((rows - 1).bit_length())):
                rest = left % (2 * size)
                code.if_at_most(size, rest, partial(add, unit.rows - rest, size))
        elif m % rows:
            code.if_at_most(1, left, partial(add, unit.rows - m % rows, m % rows))

    def _accumulate(
        self, unit: Unit, runs: Span, terms: Span, copy: Memory | None, first: Size, rows: int
    ) -> None:
        """Adds some terms of some runs to `rows` rows of the tile, in registers."""
        shape, code, unroll = self.shape, self.code, self.knobs["unroll"]
        if self.knobs["fetch_maps"]:
            code.if_at_most(runs[0] + terms[0], 0, partial(self.fetch_maps, unit, first, rows))
        totals = self.totals(rows * self.vectors)
        places = [first * self.width + k * self.lanes for k in range(len(totals))]
        if self.knobs["depth"]:
            for total, place in zip(totals, places, strict=True):
                total.set(self.load(unit.tile, place))
        indices = [self.row_index(unit.batch, unit.first + first + r) for r in range(rows)]
        with code.loop(runs[1]) as i:
            start = code.name(runs[0] + i, 0, shape.k // shape.run - 1) * shape.run
            with code.loop(terms[1] // unroll) as j:
                for step in range(unroll):
                    term = start + code.name(terms[0] + j * unroll + step, 0, shape.run - 1)
                    weights: Loads = [
                        partial(self._weights, unit, term, v) for v in range(self.vectors)
                    ]
                    if copy is not None:
                        line = (j * unroll + step) * self.width
                        weights = self.loads(
                            copy, (line + k for k in range(0, self.width, self.lanes))
                        )
                    elif self.knobs["fetch_weights"]:
                        self._fetch_weights(unit, first, term, (start + terms[0], terms[1]))
                    a, depth = shape.node.inputs[0], unflatten(term, shape.depth_shape)
                    factors = [partial(code.read, a, index + depth) for index in indices]
                    self.add_outer(totals, factors, weights)
        for total, place in zip(totals, places, strict=True):
            self.store(unit.tile, place, total.get())

    def _weights(self, unit: Unit, term: Size, v: int) -> Term:
        shape, code, b = self.shape, self.code, self.shape.node.inputs[1]
        if shape.task.packed is not None:
            span = self.width // self.knobs["streams"]
            stream, offset = divmod(v * self.lanes, span)
            position = self._packed(unit) + (stream * shape.k + term) * span + offset
            return self.load(code.memory[b], position)
        part, vector = divmod(v, self.knobs["vectors"])
        index = unflatten(unit.batch, shape.batch_shape) + unflatten(term, shape.depth_shape)
        with self.columns(unit, vector) as (column, _):
            return code.keep(code.read(b, (*index, part * shape.columns + column)))

    def _packed(self, unit: Unit, panels_on: Size = 0) -> Size:
        """Where a panel starts."""
        return (unit.batch * self.panels + unit.panel + panels_on) * self.shape.k * self.width

    def _fetch_weights(self, unit: Unit, first: Size, term: Size, terms: Span) -> None:
        """Fetches the next terms or panel, at a pace that spreads it over the work on these."""
        shape, code, rows = self.shape, self.code, self.knobs["rows"]
        together, row = shape.task.typical(shape.m), unit.first + first
        if self.knobs["rows_first"] or self.knobs["depth"]:
            together, row = min(together, self.block), row % self.block
        begin, count = terms if self.knobs["depth"] else (0, shape.k)
        groups = max(1, together // rows)
        step = -(-self.width // groups)
        done = minimum(row // rows, groups - 1) * count + term - begin
        back = 2 * self.backwards * ((begin + count) // shape.k)
        start = self._packed(unit, -back) + (begin + count) * self.width + done * step
        for offset in range(0, step, LINE // shape.weight_size):
            code.prefetch(code.memory[shape.node.inputs[1]], start + offset)
