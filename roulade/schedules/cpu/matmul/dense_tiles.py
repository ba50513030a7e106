"""The loops of a dense matmul. See dense.py for the words."""

from functools import partial

from ....codegen.statements import Memory
from ....ir import Size
from ....ir.indexing import unflatten
from ....ir.sizes import ceildiv, minimum
from ....ops.terms import Term
from ...segments import SEGMENT, Segments, Span
from ..loops import LINE
from .panels import Loads, Panels, Unit

NEAR = 2  # A value of `fetch_weights`.
_AHEAD_BYTES = 2048


class Tiles(Panels):
    @property
    def block(self) -> int:
        return self.knobs["rows"] * self.knobs["block"]

    def write(self) -> None:
        matmul, code, order = self.matmul, self.code, 1 if self.knobs["rows_first"] else -1
        grid = matmul.batch, *(ceildiv(matmul.m, self.block), self.panels)[::order]
        with self.units(grid) as (batch, *place):
            block, panel = place[::order]
            first = block * self.block
            rows = code.name(minimum(self.block, matmul.m - first), 1, self.block)
            work = partial(self._block, batch, panel, first, rows)
            whole, last = self.knobs["vectors"], matmul.last_vectors(self.knobs)
            if last == whole:
                work(whole)
            else:
                code.if_at_most(panel + 2, self.panels, partial(work, whole), partial(work, last))

    def _block(self, batch: Size, panel: Size, first: Size, rows: Size, vectors: int) -> None:
        code, self.used = self.code, vectors
        # Where k is not blocked, the epilogue follows each group of rows at once.
        height = self.block if self.knobs["depth"] else self.knobs["rows"]
        with code.loop(ceildiv(rows, height)) as i:
            count = code.name(minimum(height, rows - i * height), 1, height)
            unit = Unit(batch, panel, first + i * height, count, self.stack(height * self.width))
            self._sum_in_segments(unit, height)
            self.finish(unit)

    def _sum_in_segments(self, unit: Unit, height: int) -> None:
        """A segment is a part of one run, or several short runs."""
        code, k, run = self.code, self.matmul.k, self.matmul.run
        segments = Segments(code, k, self.matmul.dtype)
        wide = self.wide_stack(height * self.width) if segments.may_be_long else unit.tile

        def carry() -> None:
            with code.loop(unit.rows * self.vectors) as i:
                at = i * self.lanes
                self.store(unit.tile, at, self.add_wide(wide, at, self.load(unit.tile, at)))

        segments.if_long(partial(self.clear, wide, unit.rows * self.vectors))
        together = max(1, SEGMENT // run) if isinstance(run, int) else 1
        with segments.spans(k // run, together) as runs, segments.spans(run, SEGMENT) as k_span:
            with code.outlined():
                self._sum(unit, runs, k_span)
            segments.if_long(carry)

    def _sum(self, unit: Unit, runs: Span, k_span: Span) -> None:
        """Sets the tile to the sum over a span of k in each of some runs."""
        matmul, code, kc = self.matmul, self.code, self.knobs["depth"]
        if not kc:
            self._by_rows(unit, runs, k_span)
            return
        self.clear(unit.tile, unit.rows * self.vectors)
        with code.loop(runs[1]) as j, code.loop(ceildiv(k_span[1], kc)) as i:
            outer = code.name(runs[0] + j, 0, matmul.k // matmul.run - 1)
            block = k_span[0] + i * kc, minimum(kc, k_span[1] - i * kc)
            copies = matmul.copies(self.knobs)
            copy = self._copy(unit, outer * matmul.run, block) if copies else None
            self._by_rows(unit, (outer, 1), block, copy)

    def _copy(self, unit: Unit, start: Size, k_span: Span) -> Memory:
        """Packs this span of k of a right operand that is only known at run time."""
        code, room = self.code, self.stack(self.knobs["depth"] * self.width)
        with code.loop(k_span[1]) as j:
            k = start + code.name(k_span[0] + j, 0, self.matmul.run - 1)
            for v in range(self.vectors):
                self.store(room, j * self.width + v * self.lanes, self._weights(unit, k, v))
        return room

    def _by_rows(self, unit: Unit, runs: Span, k_span: Span, copy: Memory | None = None) -> None:
        """Whole groups of rows, then the rest: in one group if it is known, else in halves."""
        code, rows, m = self.code, self.knobs["rows"], self.matmul.m
        add = partial(self._accumulate, unit, runs, k_span, copy)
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
        self, unit: Unit, runs: Span, k_span: Span, copy: Memory | None, first: Size, rows: int
    ) -> None:
        """Adds a span of k of some runs to `rows` rows of the tile, in registers."""
        matmul, code, unroll = self.matmul, self.code, self.knobs["unroll"]
        if self.knobs["fetch_maps"]:
            code.if_at_most(
                runs[0] + k_span[0], 0, partial(self.prefetch_epilogue, unit, first, rows)
            )
        vectors = range(self.used * matmul.task.parts)
        places = [(first + r) * self.width + v * self.lanes for r in range(rows) for v in vectors]
        totals = self.totals(len(places))
        if self.knobs["depth"]:
            for total, place in zip(totals, places, strict=True):
                total.set(self.load(unit.tile, place))
        indices = [self.row_index(unit.batch, unit.first + first + r) for r in range(rows)]
        with code.loop(runs[1]) as i:
            start = code.name(runs[0] + i, 0, matmul.k // matmul.run - 1) * matmul.run
            with code.loop(k_span[1] // unroll) as j:
                for step in range(unroll):
                    k = start + code.name(k_span[0] + j * unroll + step, 0, matmul.run - 1)
                    weights: Loads = [partial(self._weights, unit, k, v) for v in vectors]
                    if copy is not None:
                        line = (j * unroll + step) * self.width
                        weights = self.loads(copy, (line + v * self.lanes for v in vectors))
                    elif self.knobs["fetch_weights"] == NEAR:
                        self._prefetch_streams(unit, k)
                    elif self.knobs["fetch_weights"]:
                        self._prefetch_weights(unit, first, k, (start + k_span[0], k_span[1]))
                    a, k_index = matmul.node.inputs[0], unflatten(k, matmul.k_shape)
                    factors = [partial(code.read, a, index + k_index) for index in indices]
                    self.add_outer(totals, factors, weights)
        for total, place in zip(totals, places, strict=True):
            self.store(unit.tile, place, total.get())

    def _weights(self, unit: Unit, k: Size, v: int) -> Term:
        matmul, code, b = self.matmul, self.code, self.matmul.node.inputs[1]
        if matmul.task.packed is not None:
            return self.load(code.memory[b], self._in_stream(unit, k, v * self.lanes))
        part, vector = divmod(v, self.knobs["vectors"])
        index = unflatten(unit.batch, matmul.batch_shape) + unflatten(k, matmul.k_shape)
        with self.columns(unit, vector) as (column, _):
            return code.keep(code.read(b, (*index, part * matmul.columns + column)))

    def _in_stream(self, unit: Unit, k: Size, column: int) -> Size:
        span = self.width // self.knobs["streams"]
        stream, offset = divmod(column, span)
        return self._packed(unit) + (stream * self.matmul.k + k) * span + offset

    def _prefetch_streams(self, unit: Unit, k: Size) -> None:
        weights, size = self.code.memory[self.matmul.node.inputs[1]], self.matmul.weight_size
        for column in range(0, self.width, LINE // size):
            self.code.prefetch(weights, self._in_stream(unit, k, column) + _AHEAD_BYTES // size)

    def _packed(self, unit: Unit, panels_on: Size = 0) -> Size:
        """Where a panel starts."""
        return (unit.batch * self.panels + unit.panel + panels_on) * self.matmul.k * self.width

    def _prefetch_weights(self, unit: Unit, first: Size, k: Size, k_span: Span) -> None:
        """Prefetches the next block of k or panel, at a pace that spreads it over this one.

        The weights in use are read by `groups` groups of rows, of `count` steps each, and the next
        ones are as many: `count` lines of `width`. So each step asks for `width / groups` elements,
        and the last step for the last of them. In a burst they would stall the loads of the sum.
        """
        matmul, code, rows = self.matmul, self.code, self.knobs["rows"]
        # The rows that meet these weights before the next are needed, and this one among them.
        together, row = matmul.task.typical(matmul.m), unit.first + first
        if self.knobs["rows_first"] or self.knobs["depth"]:
            together, row = min(together, self.block), row % self.block
        begin, count = k_span if self.knobs["depth"] else (0, matmul.k)
        groups = max(1, together // rows)
        step = -(-self.width // groups)
        done = minimum(row // rows, groups - 1) * count + k - begin
        # A thread that goes backwards wants the panel before, which begins two before the next.
        back = 2 * self.backwards * ((begin + count) // matmul.k)
        start = self._packed(unit, -back) + (begin + count) * self.width + done * step
        for offset in range(0, step, LINE // matmul.weight_size):
            code.prefetch(code.memory[matmul.node.inputs[1]], start + offset)
