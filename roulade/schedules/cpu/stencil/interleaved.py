"""A stencil whose channels are last in memory, and are the lanes of its vectors.

A tile is `rows` neighbours along a line, for `vectors` vectors of channels. `unroll` taps along
it are taken at once, which read much the same inputs. Padding is a branch around a load, and the
range of a tile's start proves that only its first and last few loads need one along the line.

In a grouped convolution each lane reads the channels of its own group: a load, and a shuffle.
"""

from functools import cached_property, partial
from typing import NamedTuple

from ....codegen import Builder
from ....codegen.statements import Variable
from ....ir import Index
from ....ir.indexing import any_index, axis_symbols, flatten, unflatten, with_axis
from ....ir.sizes import ceildiv, minimum, product, stride
from ....ops.terms import Term
from ...template import Knobs
from ..loops import shared
from ..shuffles import shuffled, widened
from .geometry import LONGEST_UNROLL, Factor, Stencil, moved


class Groups(NamedTuple):
    """Output channel c reads the input channels from `c // outputs * inputs` on."""

    outputs: int
    inputs: int


class Interleaved(Stencil):
    @cached_property
    def line(self) -> int | None:
        return self.outer[-1] if self.outer else None

    @cached_property
    def groups(self) -> Groups | None:
        entry, channels = self.taps.entry_of(self.last), self.shape[self.last]
        if entry is None or not isinstance(channels, int):
            return None
        source, index = self.taps.source[entry], any_index(self.shape)
        across = self.partner(self.last)
        inputs, own = (1, 0) if across is None else (self.window[across], index[across])
        sizes = (1 << k for k in range(1, 7) if channels % (1 << k) == 0)
        fitting = (n for n in sizes if source == index[self.last] // n * inputs + own)
        return next((Groups(n, inputs) for n in fitting), None)

    @property
    def applies(self) -> bool:
        place = flatten(self.taps.source, self.taps.base.shape)
        neighbours = stride(place, axis_symbols(self.shape)[self.last]) == 1
        return isinstance(self.shape[self.last], int) and (neighbours or self.weighs(self.last))

    def choices(self) -> dict[str, list[int]]:
        length, taps = self.task.typical(self.extent(self.line)), self._taps_along
        fitting = self.task.typical(self.shape[self.last]) // self.target.lanes(self.dtype)
        return super().choices() | {
            "rows": list(range(1, max(1, min(length, self.target.registers - 4)) + 1)),
            "vectors": [n for n in (1, 2, 4) if n == 1 or (n <= fitting and not self.groups)],
            "unroll": list(range(1, min(taps, LONGEST_UNROLL) + 1)),
        }

    def valid(self, knobs: Knobs) -> bool:
        held = knobs["rows"] + knobs["unroll"] * (self.weights is not None) + 2
        return super().valid(knobs) and held * knobs["vectors"] <= self.target.registers

    def guess(self) -> Knobs:
        space, length = self.space(), self.task.typical(self.extent(self.line))
        most = min(LONGEST_UNROLL, self.target.registers // 3)
        unroll = -(-self._taps_along // -(-self._taps_along // most))
        knobs = super().guess() | {"vectors": 1, "unroll": unroll}
        # A tile loads its weights and its margin, and waits for its sums if it has too few.
        options = (knobs | {"rows": n} for n in space["rows"][:16])
        return min(
            filter(self.valid, options),
            key=lambda x: -(-length // x["rows"]) * (max(x["rows"], 6) + 2 + x["rows"] / 100),
        )

    @property
    def _taps_along(self) -> int:
        return self.task.typical(self.extent(self.partner(self.line)))

    def write_tiles(self, code: Builder, knobs: Knobs) -> None:
        tiles, single = (partial(self._tiles, code, knobs, n) for n in (knobs["rows"], 1))
        code.if_at_most(knobs["rows"], self.extent(self.line), tiles, single)

    def _tiles(self, code: Builder, knobs: Knobs, rows: int) -> None:
        """The last tile of a line, and the last vector of channels, move back to end at the end."""
        channels, length = self.task.typical(self.shape[self.last]), self.extent(self.line)
        lanes = min(channels, self.target.lanes(self.dtype) * knobs["vectors"])
        grid = [ceildiv(n, rows) if k == self.line else n for k, n in enumerate(self.shape)]
        grid[self.last :] = [1] * (len(grid) - self.last)
        with shared(code, product(grid), knobs["threads"]) as unit:
            corner = tuple(
                code.name(minimum(i * rows, length - rows), 0, length - rows)
                if k == self.line
                else code.name(i, 0, grid[k] - 1)
                for k, i in enumerate(unflatten(unit, grid))
            )
            tile = code.stack(self.dtype, rows * lanes)
            with code.loop(-(-channels // lanes)) as vector:
                first = code.name(minimum(vector * lanes, channels - lanes), 0, channels - lanes)
                totals, start = self.totals(code, rows, lanes), with_axis(corner, self.last, first)
                if knobs["fetch_maps"]:
                    self.prefetch(code, start, {self.line: rows}, lanes)
                self._sum(code, totals, start, knobs["unroll"])
                with code.vector(lanes) as (_, lane):
                    for k, total in enumerate(totals):
                        code.store(tile, k * lanes + lane, total.get())
                with code.loop(rows) as row, code.lanes(first, lanes, 0, channels - 1) as (c, lane):
                    index = moved(corner, {self.line: row, self.last: c})
                    self.finish(code, index, code.load(tile, row * lanes + lane))

    def _sum(self, code: Builder, totals: list[Variable], start: Index, unroll: int) -> None:
        lanes, along = totals[0].lanes, self.partner(self.line)
        shuffles = self.groups is not None and self.groups.outputs < lanes
        across = self.partner(self.last) if shuffles else None  # A shuffle's lanes are constants.

        def tap(index: Index) -> Term:
            if self.groups is None:
                return self._vector(code, self.taps, lanes, index)
            if not shuffles:
                return code.keep(code.read(self.taps.base, self.taps.at(index)))
            return self._shuffled(code, lanes, index)

        def add(index: Index, count: int) -> None:
            weight = partial(self._vector, code, self.weights or self.taps, lanes)
            for j in range(self.task.typical(self.extent(across)) * bool(count)):
                steps = [
                    (total, moved(moved(index, {self.line: row, across: j}), {along: k}))
                    for row, total in enumerate(totals)
                    for k in range(count)
                ]
                self.add(steps, tap, weight)

        with self.window_loops(code, (along, across)) as place:
            index = moved(start, dict(enumerate(place)))
            whole, rest = divmod(self._taps_along, unroll)
            with code.loop(whole) as i:
                add(moved(index, {along: i * unroll}), unroll)
            add(moved(index, {along: whole * unroll}), rest)

    def _vector(self, code: Builder, factor: Factor, lanes: int, index: Index) -> Term:
        with code.lanes(index[self.last], lanes, 0, self.shape[self.last] - 1) as (channel, _):
            return code.keep(
                code.read(factor.base, factor.at(with_axis(index, self.last, channel)))
            )

    def _shuffled(self, code: Builder, lanes: int, index: Index) -> Term:
        """For each lane, one channel of its group."""
        entry, across, base = self.taps.entry_of(self.last), self.partner(self.last), self.taps.base
        assert self.groups and entry is not None
        (outputs, inputs), j = (
            self.groups,
            self.task.typical(0 if across is None else index[across]),
        )
        source, span = self.taps.at(moved(index, {across: -j})), lanes // outputs * inputs
        with code.lanes(source[entry], span, 0, base.shape[entry] - 1) as (channel, _):
            loaded = code.keep(code.read(base, with_axis(source, entry, channel)))
        return shuffled([widened(loaded, span)], [k // outputs * inputs + j for k in range(lanes)])
