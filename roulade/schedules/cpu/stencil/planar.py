"""A stencil whose channels are planes in memory. Its vectors lie along a line of one plane.

A unit of work is a band of lines, or a block of one long line. What it reads is first staged in a
buffer of about `staged` KiB: with its padding, so the sum has no branch, and with each line split
into the phases of its stride, so each tap is one load. A tile is `rows` lines of `vectors` vectors,
for so many output `channels` that read the same inputs. With `unroll`, the taps along a line are no
loop. With `along_first`, some channels are done for the whole width before the next. A tile may
overhang its unit: what it sums there is not written.
"""

import math
from functools import cached_property, partial
from itertools import product as combinations
from typing import NamedTuple

from ....codegen import Builder
from ....codegen.statements import Memory
from ....ir import Index, Size
from ....ir.indexing import strides, unflatten, with_axis
from ....ir.sizes import ceildiv, maximum, minimum, product
from ....ops.terms import Term
from ....ops.windows import PLANAR_STRIDE
from ...template import Knobs
from ..loops import Lanes, aligned_stack, portion, sweep
from ..rows import ENOUGH_UNITS
from .geometry import LONGEST_UNROLL, Stencil, moved
from .staging import StagedInput

_SCRATCH_BYTES = 1 << 19


class Unit(NamedTuple):
    corner: Index
    lines: Size
    columns: Size


class Planar(Stencil):
    @cached_property
    def channel(self) -> int | None:
        """An axis along which only the weights vary."""
        free = (k for k in self.outer if self.taps.entry_of(k) is None and self.weighs(k))
        return next((k for k in free if isinstance(self.shape[k], int)), None)

    @cached_property
    def line(self) -> int | None:
        axis = self.outer[-1] if self.outer else None
        apart = self.taps.entry_of(axis) not in (None, self.taps.entry_of(self.last))
        return axis if axis is not None and apart and not self.weighs(axis) else None

    @cached_property
    def steps(self) -> list[list[int]]:
        """For each axis of the taps' base, its step along each axis of the index, if even."""
        found = [strides(entry, self.shape) for entry in self.taps.source]
        steps = [[n for n in x[1] if isinstance(n, int) and n >= 0] for x in found if x]
        return steps if sum(map(len, steps)) == len(found) * len(self.shape) else []

    @property
    def applies(self) -> bool:
        entry, base = self.taps.entry_of(self.last), self.taps.base
        if entry is None or not self.steps or product(base.shape[entry + 1 :]) != 1:
            return False
        moving = (sum(bool(steps[k]) for steps in self.steps) for k in range(len(self.shape)))
        step = self.steps[entry][self.last]
        along = self.weights is not None or self.partner(self.last) is not None or step > 1
        if not along or self.weighs(self.last) or step > PLANAR_STRIDE or max(moving) > 1:
            return False
        return self.valid(self._least)

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    def choices(self) -> dict[str, list[int]]:
        channels, lines, columns = map(self._typical, (self.channel, self.line, self.last))
        most = self.target.registers // 2
        return super().choices() | {
            "channels": list(range(1, min(channels, most) + 1)),
            "rows": list(range(1, min(lines, most) + 1)),
            "vectors": list(range(1, min(-(-columns // self.lanes), 8) + 1)),
            "unroll": [0, 1] if 1 < self._typical(self.partner(self.last)) <= 16 else [0],
            "along_first": [0, 1] if channels > 1 else [0],
            "staged": [4, 8, 16, 32, 64, 128, 256],
        }

    def valid(self, knobs: Knobs) -> bool:
        if not super().valid(knobs):
            return False
        sums = knobs["channels"] * knobs["rows"] * knobs["vectors"]
        held = knobs["channels"] * self._typical(self._unrolled(knobs))
        fits = sums + held + 1 <= self.target.registers
        return fits and self._stage(knobs).nbytes <= _SCRATCH_BYTES

    @property
    def _least(self) -> Knobs:
        return {name: values[0] for name, values in self.space().items()}

    def guess(self) -> Knobs:
        space = self.space()
        knobs = self._least | super().guess() | {"vectors": 1}
        knobs["unroll"] = int(1 < self._typical(self.partner(self.last)) <= LONGEST_UNROLL)
        knobs["along_first"] = int(
            self.channel is not None and math.prod(self.window.values()) <= 256
        )
        names = "channels", "rows", "vectors"
        sides = combinations(*(space[name] for name in names))
        tiles = (dict(zip(names, x, strict=True)) for x in sides)
        small = (knobs | x for x in tiles if math.prod(x.values()) < self.target.registers)
        knobs = next(filter(self.valid, sorted(small, key=self._cycles)))
        # The first-level cache's share, unless the margins would then be most of what is staged.
        sizes = [x for n in space["staged"][2:] if self.valid(x := knobs | {"staged": n})]
        return min(sizes or [knobs], key=lambda x: self._staging(x) * x["staged"] ** 0.15)

    def features(self, knobs: Knobs) -> dict[str, float]:
        return super().features(knobs) | {"cycles": self._cycles(knobs) + self._staging(knobs)}

    def _cycles(self, knobs: Knobs) -> float:
        """Of the sums. A load of taps counts double, since it mostly crosses a cache line."""
        channels, rows, vectors = knobs["channels"], knobs["rows"], knobs["vectors"]
        taps, lines = self._typical(self._unrolled(knobs)), rows
        if (axis := self._unrolled(knobs)) is not None and self.line is not None:
            steps = self.steps[self.taps.entry_of(axis) or 0]
            lines = len(
                {r * steps[self.line] + k * steps[axis] for r in range(rows) for k in range(taps)}
            )
        loads = 2 * lines * vectors + channels * taps * (self.weights is not None)
        sums = channels * rows * vectors * taps
        sides = {self.channel: channels, self.line: rows, self.last: vectors * self.lanes}
        tiles = math.prod(-(-self._typical(k) // sides.get(k, 1)) for k in range(self.rank))
        step = (max(sums, loads, 8 * taps) + 0.3 * loads) / 2
        return tiles * (step * math.prod(self.window.values()) / taps + 20 + 2 * sums / taps)

    def _staging(self, knobs: Knobs) -> float:
        """How many vectors are staged in all."""
        stage = self._stage(knobs)
        return (
            self.task.typical(product(self._grid(stage))) * stage.nbytes / self.target.vector_bytes
        )

    def _typical(self, axis: int | None) -> int:
        return max(1, self.task.typical(self.extent(axis)))

    def _unrolled(self, knobs: Knobs) -> int | None:
        """The window's axis across the lines, if the lines of a tile share their loads."""
        axis = self.partner(self.line)
        sharing = knobs["rows"] > 1 and knobs["channels"] == 1
        return axis if sharing and self._typical(axis) <= LONGEST_UNROLL else None

    def _stage(self, knobs: Knobs) -> StagedInput:
        """That of the largest unit that fits and leaves the threads enough. Lines come first."""
        tile = {self.line: knobs["rows"], self.last: knobs["vectors"] * self.lanes}
        parts = dict.fromkeys(tile, 1)
        while True:
            sides = {k: -(-self._typical(k) // (n * parts[k])) * n for k, n in tile.items()}
            stage = StagedInput(self, self.line, self.steps, sides)
            units, threads = self.task.typical(product(self._grid(stage))), knobs["threads"]
            even = units % threads == 0 or units >= ENOUGH_UNITS * threads
            axis = next((k for k, n in tile.items() if sides[k] > n), -1)
            if axis == -1 or (even and stage.nbytes <= knobs["staged"] << 10):
                return stage
            parts[axis] += 1 + parts[axis] // 8

    def _grid(self, stage: StagedInput) -> Index:
        whole = (self.channel, *self.window)
        return tuple(
            1 if k in whole else ceildiv(n, stage.sides.get(k, 1)) for k, n in enumerate(self.shape)
        )

    def write_tiles(self, code: Builder, knobs: Knobs) -> None:
        stage = self._stage(knobs)
        grid, width, lines = self._grid(stage), self.shape[self.last], self.extent(self.line)
        threads = 1 if product(grid) == 1 else knobs["threads"]
        with code.loop(threads, parallel=True) as thread:
            memory = stage.allocate(code)
            begin, count = portion(code, product(grid), thread, threads)
            with code.loop(count) as i:
                places = unflatten(code.name(begin + i, 0, product(grid) - 1), grid)
                starts = [j * stage.sides.get(k, 1) for k, j in enumerate(places)]
                # A last block that is less than a vector moves back.
                ends = with_axis(
                    [n - 1 for n in self.shape], self.last, maximum(width - self.lanes, 0)
                )
                corner = tuple(
                    0 if n == 1 else code.name(minimum(j, end), 0, end)
                    for j, end, n in zip(starts, ends, grid, strict=True)
                )
                left = lines - (0 if self.line is None else corner[self.line])
                unit = Unit(
                    corner,
                    _part(code, stage.sides[self.line], left, 1),
                    _part(code, stage.sides[self.last], width - corner[self.last], self._narrowest),
                )
                stage.fill(code, memory, *unit)
                self._tiles(code, knobs, unit, partial(stage.load, code, memory, corner))

    @property
    def _narrowest(self) -> Size:
        return minimum(self.lanes, self.shape[self.last])

    def _tiles(self, code: Builder, knobs: Knobs, unit: Unit, tap: "partial[Term]") -> None:
        channels, rows, width = knobs["channels"], knobs["rows"], knobs["vectors"] * self.lanes
        tile = aligned_stack(code, self.dtype, channels * rows * width)
        spare, slack = self._typical(self.channel) - channels, unit.columns - self._narrowest
        order = -1 if knobs["along_first"] else 1
        counts = (ceildiv(unit.columns, width), ceildiv(spare + channels, channels))[::order]
        with (
            code.loop(ceildiv(unit.lines, rows)) as i,
            code.loop(counts[0]) as outer,
            code.loop(counts[1]) as inner,
        ):
            j, c = (outer, inner)[::order]
            line = code.name(i * rows, 0, unit.lines - 1)
            column = code.name(minimum(j * width, slack), 0, slack)
            channel = code.name(minimum(c * channels, spare), 0, spare)
            start = moved(unit.corner, {self.channel: channel, self.line: line, self.last: column})
            if knobs["fetch_maps"]:
                self.prefetch(code, start, {self.channel: channels, self.line: rows}, width)
            with code.outlined():
                self._sum(code, knobs, start, tile, tap)

            def finish(at: Lanes) -> None:
                index = moved(start, {self.channel: k, self.line: r, self.last: at.column})
                self.finish(code, index, code.load(tile, (k * rows + r) * width + at.column))

            columns = _part(code, width, unit.columns - column, self._narrowest)
            with code.loop(channels) as k, code.loop(_part(code, rows, unit.lines - line, 1)) as r:
                sweep(code, columns, self.lanes, finish)

    def _sum(
        self, code: Builder, knobs: Knobs, start: Index, tile: Memory, tap: "partial[Term]"
    ) -> None:
        sides = [range(knobs[name]) for name in ("channels", "rows", "vectors")]
        offsets = [
            {self.channel: c} | {self.line: r, self.last: v * self.lanes}
            for c, r, v in combinations(*sides)
        ]
        totals = self.totals(code, len(offsets), self.lanes)
        down, along = self._unrolled(knobs), self.partner(self.last) if knobs["unroll"] else None

        def weight(index: Index) -> Term:
            assert self.weights
            return code.keep(code.read(self.weights.base, self.weights.at(index)))

        with self.window_loops(code, (down, along)) as place:
            first = moved(start, dict(enumerate(place)))
            for j in range(self._typical(along)):
                steps = [
                    (total, moved(first, offset | {down: k, along: j}))
                    for total, offset in zip(totals, offsets, strict=True)
                    for k in range(self._typical(down))
                ]
                self.add(steps, tap, weight)
        with code.vector(self.lanes) as (_, lane):
            for k, total in enumerate(totals):
                code.store(tile, k * self.lanes + lane, total.get())


def _part(code: Builder, side: int, left: Size, least: Size) -> Size:
    """How much of a block exists."""
    return code.name(minimum(side, left), least, minimum(side, left))
