"""The template for a matmul whose weight has many zeros. The weight's format is one of its knobs.

With `sparse` at 0 the weight is dense. Otherwise so many neighbouring columns make a chain, which
lists each k at which any of them is not zero: 1 is CSR, and more is a blocked format. `together`
columns are summed at once, in steps of one k from each of their chains. The shorter chains are
padded with a k that reads a row of zeros, so padding never touches the other operand.

A unit of work is `rows` vectors of rows times one of `pieces` shares of the panels. It copies a
block of k (`depth` long) of those rows to a tile, transposed, so that each k is whole vectors.
A single row has its vectors along the columns instead, and gathers its elements. With a `window` it
picks them from so many neighbouring vectors, which takes more steps but far fewer loads.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property

import numpy as np

from ....codegen import Builder
from ....ops.reductions import SHORT
from ....ops.terms import is_float
from ...template import Knobs
from ..loops import LINE
from ..shuffles import pick_widths
from .dense import CACHE_BYTES, SCRATCH_BYTES, Matmul
from .sparse_packing import SparseSteps, chained, windowed
from .sparse_tiles import Blocking, SparseTiles

_L1_BYTES = 3 << 13  # What the copied block may take of the first-level cache.
_FEW = 0.05  # Below this share of the weight, copying rows in and out takes longer than summing.
_WORTH_BLOCKS = 16  # The fewest steps in a block of k that pay for loading the sums again.


class Sparse(Matmul):
    @property
    def applies(self) -> bool:
        sizes = self.run, self.columns
        whole = all(isinstance(n, int) and n >= self.target.lanes(self.dtype) for n in sizes)
        return whole and self.batch == 1 and self.task.pattern is not None

    @cached_property
    def row_lanes(self) -> int:
        return min(self.lanes, 1 << max(0, self.task.typical(self.m) - 1).bit_length())

    def height(self, knobs: Knobs) -> int:
        return knobs["rows"] * self.row_lanes

    def blocks(self, knobs: Knobs) -> tuple[int, int]:
        """How many blocks of k a run has, and their length. The last one moves back to fit."""
        run = self.task.typical(self.run)
        count = -(-run // (knobs["depth"] or run))
        return count, -(-run // count)

    def choices(self) -> dict[str, list[int]]:
        powers = [1 << k for k in range(self.lanes.bit_length())]
        kcs = (48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 1 << 14)
        return super().choices() | {
            "depth": [0, *(n for n in kcs if n < self.task.typical(self.k))],
            "sparse": [0, *powers],
            "together": powers,
            "pieces": self.panel_shares,
            "window": [0, *(pick_widths(self.target, self.dtype) if self.row_lanes == 1 else ())],
        }

    def unused(self, knobs: Knobs) -> tuple[str, ...]:
        dense = "block", "unroll", "rows_first", "streams", "fetch_weights"
        return dense if knobs["sparse"] else ("together", "pieces", "window")

    def fits(self, knobs: Knobs) -> bool:
        if not knobs["sparse"]:
            return super().fits(knobs)
        rows, (count, kc) = knobs["rows"], self.blocks(knobs)
        held = -(-self.panels(knobs) // knobs["pieces"]) if count > 1 or self.run != self.k else 1
        copied = (kc + 1) * self.height(knobs)
        sums = held * knobs["vectors"] * self.task.parts * self.lanes * self.height(knobs)
        registers = rows * knobs["together"] + min(rows, knobs["sparse"]) + 1
        return (
            knobs["sparse"] <= knobs["together"]
            and (rows - 1) * self.lanes < max(1, self.task.typical(self.m))
            and (self.row_lanes == 1 or registers <= self.target.registers)
            and knobs["pieces"] <= self.panels(knobs)
            and kc >= self.lanes * max(1, knobs["window"])
            and (not knobs["window"] or (knobs["sparse"], knobs["together"]) == (1, self.lanes))
            and copied <= np.iinfo("uint16").max
            and (copied + sums) * self.itemsize + sums * 8 * self._long <= SCRATCH_BYTES
            and (kc <= SHORT or not self._long)
        )

    def guess(self) -> Knobs:
        return min(self._formats, key=self._cost)

    def seeds(self) -> list[Knobs]:
        ranked = sorted(self._formats, key=self._cost)
        near = [knobs for knobs in ranked if self._cost(knobs) < 3 * self._cost(ranked[0])]
        return [*near[:4], *(knobs | {"depth": 0} for knobs in near[:2])]

    @cached_property
    def _formats(self) -> list[Knobs]:
        """A good schedule for each format that has one."""
        dense = super().guess()
        options = (self._guess_for(width, dense["threads"]) for width in self.space()["sparse"][1:])
        formats = [dense, *filter(None, options)]
        windows = (k | {"window": n} for k in formats[1:2] for n in self.space()["window"][1:])
        return [*formats, *filter(self.valid, windows)]

    def _guess_for(self, width: int, threads: int) -> Knobs | None:
        space, m = self.space(), max(1, self.task.typical(self.m))
        stored = max(1e-6, self._stored(width, width))
        most = min(2 if stored < _FEW else 4, -(-m // self.lanes))
        rows = max(
            r for r in range(1, most + 1) if r == 1 or r * (width + 1) + 2 <= self.target.registers
        )
        abreast = 8 >> (rows - 1).bit_length()  # Eight sums keep the pipelines full.
        knobs = {name: values[0] for name, values in space.items()} | {
            "threads": threads,
            "sparse": width,
            "rows": rows,
            "together": self.lanes if m == 1 else max(width, min(self.lanes, abreast)),
            "vectors": min(space["vectors"][-1], 4 if m > self.lanes else 1),
            "fetch_maps": int(m > self.lanes),
            "balance": int(m > self.lanes and threads > 1),
        }
        # A block of k should fit the nearest cache, unless its chains would then be too short.
        near = _L1_BYTES // (self.height(knobs) * self.itemsize)
        near = max(near, math.ceil(_WORTH_BLOCKS / stored * (2 if stored < _FEW else 1)))
        kcs = sorted(space["depth"], key=lambda n: abs((n or self.task.typical(self.k)) - near))
        # Few rows cost little to copy again, and many shares let a thread reverse each trip.
        wanted = threads * (8 if m <= self.lanes else 1) / -(-m // self.height(knobs))
        shares = sorted(space["pieces"], key=lambda n: (n < wanted, abs(n - wanted)))
        options = (knobs | {"depth": d, "pieces": n} for d in kcs for n in shares)
        return next(filter(self.valid, options), None)

    def _cost(self, knobs: Knobs) -> float:
        """Rough cycles on one core: for arithmetic and loads, or for the weight to arrive.

        The constants are fitted. A core reads 24 bytes a cycle from its cache and 10 from beyond,
        and a place in the copy takes 2 bytes. A stored weight costs the loads or the multiply-adds
        of its step, whichever are more. Copying rows in and sums out costs 0.7 cycles an element.
        """
        m, k, n = map(self.task.typical, (self.m, self.k, self.columns * self.task.parts))
        width = knobs["sparse"]
        stored: float = k * n * (self._stored(width, knobs["together"]) if width else 1)
        nbytes = stored * (self.weight_size + (2 / width if width else 0))
        if width and knobs["window"]:
            # However few its weights, a group's window has to move over most of k.
            moving = 0.8 / (knobs["window"] * self.lanes)
            stored = min(k * n, 1.1 * stored + moving * k * n)
            nbytes = stored * (self.weight_size + 1)
        reading = nbytes / (24 if nbytes <= CACHE_BYTES * knobs["threads"] else 10)
        if not width:
            return max(reading, m * stored / (2 * self.lanes))
        rows, units = knobs["rows"], -(-m // self.height(knobs))
        loads = (1 + rows) / width + (1 if self.row_lanes > 1 else 1 / knobs["together"])
        loads = 8 / self.lanes if knobs["window"] else loads
        summing = stored * (0.8 * max(loads, rows) if self.row_lanes > 1 else loads)
        return max(reading, units * summing) + 0.7 * m * (k + n)

    def _nonzero(self) -> np.ndarray:
        """[k, column]."""
        assert self.task.packed is not None
        weight = self.task.constants[self.task.packed].data
        assert weight is not None
        return (weight != 0).reshape(-1, weight.shape[-1])

    @cached_property
    def _long(self) -> bool:
        """Whether some column has too many weights for one running sum."""
        may_be = is_float(self.dtype) and self.task.typical(self.k) > SHORT
        return may_be and bool(self._nonzero().sum(0).max() > SHORT)

    @cached_property
    def _stored(self) -> Callable[[int, int], float]:
        """The share of the weight that chains of a width hold, when so many columns go together."""
        kept = self._nonzero()
        kept = kept[:, : kept.shape[1] // self.lanes * self.lanes]

        @cache
        def lengths(width: int) -> np.ndarray:
            chains = np.logical_or.reduce([kept[:, k::width] for k in range(width)])
            return np.count_nonzero(chains, axis=0)

        return lambda width, together: float(
            lengths(width).reshape(-1, together // width).max(1).mean() / len(kept)
        )

    def features(self, knobs: Knobs) -> dict[str, float]:
        if not knobs["sparse"]:
            return super().features(knobs) | {"cost": self._cost(knobs)}
        return {
            "cost": self._cost(knobs),
            "accumulators": knobs["rows"] * knobs["together"],
            "block_bytes": self.blocks(knobs)[1] * self.height(knobs) * self.itemsize,
        }

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        if not knobs["sparse"]:
            return super().layout(knobs)
        own = knobs["sparse"], knobs["together"], self.height(knobs), self.task.typical(self.run)
        return *super().layout(knobs), *own, knobs["window"], *self.blocks(knobs)

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        """A table of int64, the steps' k as uint16 places in the copy, and their weights.

        The table says where the other two begin, and then at which step each group of `together`
        columns does, block by block.
        """
        if not knobs["sparse"]:
            yield from super().pack(knobs, weight)
            return
        matrix, run = weight.reshape(-1, weight.shape[-1]), self.task.typical(self.run)
        (count, kc), columns = self.blocks(knobs), self.panel_columns(knobs).ravel()
        blocks = []
        for outer in range(0, len(matrix), run):
            for first in range(0, count * kc, kc):
                block = matrix[outer : outer + run][first : first + kc].T[columns]
                blocks.append(self._steps(knobs, block, first - min(first, run - kc)))
        lengths, places, weights = map(np.concatenate, zip(*blocks, strict=True))
        table = np.concatenate([[0, 0, 0], np.cumsum(lengths)]).astype("int64")
        gap = np.zeros(-(table.nbytes + places.nbytes) % LINE, "uint8")
        before = table.nbytes + places.nbytes + gap.nbytes
        table[:2] = table.nbytes // places.itemsize, before // weights.itemsize
        yield from (table, places.ravel(), gap, weights.ravel())

    def _steps(self, knobs: Knobs, block: np.ndarray, shift: int) -> SparseSteps:
        common = block, shift, self.blocks(knobs)[1], knobs["together"]
        if knobs["window"]:
            return windowed(*common, knobs["window"] * self.lanes)
        steps = chained(*common, knobs["sparse"])
        return steps._replace(places=steps.places * self.height(knobs))

    def write(self, code: Builder, knobs: Knobs) -> None:
        if knobs["sparse"]:
            blocking = Blocking(self.row_lanes, *self.blocks(knobs), self._long)
            SparseTiles(self, code, knobs, self.lanes, blocking).write()
        else:
            super().write(code, knobs)
