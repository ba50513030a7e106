"""The template for a matmul and its epilogue, the elementwise operators that follow it.

The columns are cut into panels. A panel has `vectors` vectors from each of the task's parts, so it
holds all four gates of some cells of an LSTM, and a constant weight is packed panel by panel. One
unit of work is a panel times a `block` of rows. It is summed in registers, `rows` at a time, into
a tile of its own, which the epilogue then reads. `k` is the reduction axis, and the knob `depth`
is kc, the length of its blocks, or 0 for none.

A panel may be stored as several `streams`, since a core reads faster from a few places than from
one. `fetch_weights` prefetches the next weights while the sum runs, and `fetch_maps` the epilogue's
operands. For a right operand that is not constant, `fetch_weights` packs each block of k instead.
At `NEAR` it stays just ahead in each stream, which gains from memory and loses from a cache.
With `balance`, threads share the units out as they go.

Columns that do not fill a vector are not padded: the last vector moves back to end at the end.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from ....codegen import Builder
from ....ir import Size
from ...template import Knobs
from .dense_tiles import NEAR, Tiles
from .geometry import Geometry

SCRATCH_BYTES = 3 << 18  # The most scratch memory that any form of a matmul takes.
_WORTH_BALANCE = 2e5  # Operations in a unit, beside which an atomic addition is nothing.
_FEW_ROWS = 4
_TILE_BYTES = 1 << 17  # The most that a dense one does.
CACHE_BYTES = 1 << 19  # What a core may expect to find again in its own cache.


class Matmul(Geometry):
    def choices(self) -> dict[str, list[int]]:
        m, k, run, columns = map(self.task.typical, (self.m, self.k, self.run, self.columns))
        most = min(-(-columns // self.lanes), self.target.registers // 2 // self.task.parts)
        packed = self.task.packed is not None
        fetches = [0, 1, NEAR] if packed and m <= _FEW_ROWS else [0, 1]
        return super().choices() | {
            "rows": list(range(1, max(1, min(m, self.target.registers - 4)) + 1)),
            "vectors": list(range(1, max(1, most) + 1)),
            "block": [n for n in (1, 2, 4, 8, 16, 32, 64) if n == 1 or n < 2 * m],  # In `rows`.
            "depth": [0, *(n for n in (64, 128, 256, 512, 1024) if n < min(k, 2 * run) and m > 1)],
            "unroll": [n for n in (1, 2, 4) if self.run % n == 0],
            "rows_first": [0, 1] if m > 1 else [0],  # Whether a block meets all panels in a row.
            "streams": [1, 2, 3, 4, 8] if packed else [1],
            "fetch_weights": fetches if packed or m > 1 else [0],
            "fetch_maps": [0, 1],
            "balance": [0, 1] if self.target.threads > 1 else [0],
        }

    def space(self) -> dict[str, list[int]]:
        return super().space() | {name: [n] for name, n in self.task.pinned.items()}

    @property
    def panel_shares(self) -> list[int]:
        """Into how many shares the forms that copy their rows may cut the panels."""
        vectors, threads = -(-self.task.typical(self.columns) // self.lanes), self.target.threads
        return sorted(n for n in {f << k for f in (1, threads) for k in range(13)} if n <= vectors)

    def valid(self, knobs: Knobs) -> bool:
        return super().valid(knobs) and self.fits(knobs)

    def fits(self, knobs: Knobs) -> bool:
        rows, vectors = knobs["rows"], knobs["vectors"] * self.task.parts
        # Registers hold the sums, the fewer factors and one of the others: see `add_outer`.
        # A single row of many parts may spill, as there is nothing smaller.
        # V8 loads all the factors of a step before it multiplies any.
        held = rows + vectors if "simd128" in self.target.features else min(rows, vectors)
        fits = rows * vectors + held + 1 <= self.target.registers
        height = rows * (knobs["block"] if knobs["depth"] else 1)
        copied = knobs["depth"] * vectors * self.target.vector_bytes
        return (
            (fits or rows == knobs["vectors"] == 1)
            and height * vectors * self.target.vector_bytes <= _TILE_BYTES
            and knobs["block"] // 2 * rows < max(1, self.task.typical(self.m))
            and vectors % knobs["streams"] == 0
            and (not self.copies(knobs) or 0 < copied <= _TILE_BYTES)
        )

    def guess(self) -> Knobs:
        space, (m, k, n) = self.space(), map(self.task.typical, (self.m, self.k, self.columns))
        knobs = {name: values[0] for name, values in space.items()} | super().guess()

        def best(options: Iterable[Knobs]) -> Knobs:
            """The first of those that take the fewest cycles, give or take."""
            valid = [knobs | option for option in options if self.valid(knobs | option)]
            cycles = [self.features(option)["cycles"] for option in valid]
            return next(o for o, c in zip(valid, cycles, strict=True) if c <= 1.01 * min(cycles))

        widths = space["vectors"][::-1]
        if "simd128" in self.target.features:  # Five would often just fit, but make one stream.
            widths = [v for v in widths if v != 5] or widths
        knobs = best({"rows": r, "vectors": v} for v in widths for r in space["rows"])
        # The smaller operand is the one to read again and again, and never one that is scattered.
        knobs["rows_first"] = int(m > n * self.task.parts or (m > 1 and self.rows_are_neighbours))
        reused, most = m >= 2 * knobs["rows"], 16
        blocked = (knobs | {"depth": d, "fetch_weights": 1} for d in space["depth"] if d <= 256)
        copying = [option for option in blocked if self.copies(option) and self.valid(option)]
        if copying and m >= 4 * knobs["rows"] and self.panels(knobs) >= 4:
            # A panel's lines lie far apart, often in the same few sets of the cache.
            knobs, most = copying[-1], 32
        elif reused and 2 * self.features(knobs)["panel_bytes"] >= CACHE_BYTES:
            # It would be gone from the cache before the next rows came, so they take it in parts.
            knobs["depth"], most = max(n for n in space["depth"] if n <= 256), 32
        # A block of rows is read again for each panel, so it gets a quarter of the cache.
        fitting = CACHE_BYTES // 4 // max(1, (knobs["depth"] or k) * knobs["rows"] * self.itemsize)
        knobs = best({"block": b} for b in space["block"][::-1] if b <= max(1, min(fitting, most)))
        unit_flops = self.task.flops / self.features(knobs)["units"]
        knobs["balance"] = int(reused and knobs["threads"] > 1 and unit_flops >= _WORTH_BALANCE)
        knobs["fetch_maps"] = 1
        weight_bytes = self.task.typical(self.node.inputs[1].nbytes)
        if self.task.packed is None:
            return knobs
        cached = self.task.looped and weight_bytes <= CACHE_BYTES * knobs["threads"]
        if not reused:  # Each weight is used once or so: all depends on reading them.
            streams = (2, 3, 1) if cached else (4, 3, 2, 1)
            if self.task.cold and m <= _FEW_ROWS:
                knobs["fetch_weights"] = NEAR
            return best({"streams": n} for n in (*streams, knobs["streams"]))
        if cached:
            return knobs
        return knobs | {"fetch_weights": int(not knobs["rows_first"] or weight_bytes > CACHE_BYTES)}

    def features(self, knobs: Knobs) -> dict[str, float]:
        batch, m, k, columns = map(self.task.typical, (self.batch, self.m, self.k, self.columns))
        rows, vectors = knobs["rows"], knobs["vectors"] * self.task.parts
        panels, blocks = self.panels(knobs), -(-m // (rows * knobs["block"]))
        units = max(1, batch * panels * blocks)

        def cycles(vectors: int) -> float:
            each = partial(self.cycles_per_k, vectors=vectors)
            return k * (m // rows * each(rows) + each(m % rows))

        last = cycles(self.last_vectors(knobs) * self.task.parts)
        balance = math.ceil(units / knobs["threads"]) / units
        kc = knobs["depth"] or k
        return super().features(knobs) | {
            "cycles": batch * ((panels - 1) * cycles(vectors) + last) * balance,
            "accumulators": rows * vectors,
            "units": units,
            "panel_bytes": kc * vectors * self.lanes * self.weight_size,
            "block_bytes": kc * rows * knobs["block"] * self.itemsize,
            "weight_reads": blocks * k * columns * self.task.parts * self.weight_size,
            "row_reads": panels * m * k * self.itemsize,
        }

    @staticmethod
    def cycles_per_k(rows: int, vectors: int) -> float:
        """For one step along k, on a core that multiplies and loads two vectors a cycle.

        The slowest of four things bounds it: the multiply-adds, the loads, the weights' way from
        the second-level cache (2.5 cycles a vector), and the 4 cycles for which a sum waits for the
        step before. The small terms are fitted. They stand for the loop's other instructions, and
        among tiles of one bound they favour the one that loads least.
        """
        spilled = 0.5 * max(0, rows - 10)  # Addresses of rows that no register is left for.
        bound = max(rows * vectors / 2, (rows + vectors) / 2, 2.5 * vectors, 4)
        return bound + spilled + 0.1 * (rows + 2 * vectors) + 0.25 if rows else 0

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        return (
            self.task.parts,
            knobs["vectors"],
            knobs["streams"],
            self.lanes,
            len(self.batch_shape),
        )

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        """[batch, panel, stream, k, the stream's share of the panel's columns]."""
        panels = self.panel_columns(knobs)
        for matrix in weight.reshape(self.task.typical(self.batch), -1, weight.shape[-1]):
            for stream in panels.reshape(len(panels) * knobs["streams"], -1):
                yield matrix[:, stream]

    def packed_position(self, knobs: Knobs, k: Size, column: Size) -> Size | None:
        is_plain = self.layout(knobs) == Matmul.layout(self, knobs)
        return self.position_in_streams(knobs, k, column, 1) if is_plain else None

    def position_in_streams(self, knobs: Knobs, k: Size, column: Size, run: int) -> Size | None:
        """Where each column has a `run` of consecutive k side by side."""
        if self.task.parts > 1:
            return None
        place, width = self.packed_column(column), knobs["vectors"] * self.lanes // knobs["streams"]
        line = place // width * -(-self.k // run) + k // run
        return (line * width + place % width) * run + k % run

    def packed_column(self, column: Size) -> Size:
        """Those past the last whole vector are in one that has moved back to end at the end."""
        whole = self.columns // self.lanes * self.lanes
        return column + column // whole * (whole + self.lanes - self.columns)

    def panel_columns(self, knobs: Knobs) -> np.ndarray:
        """For each panel, the weight's columns in it."""
        columns, vectors = self.task.typical(self.columns), knobs["vectors"]
        firsts = np.arange(self.panels(knobs) * vectors) * self.lanes
        starts = np.minimum(firsts, columns - self.lanes).reshape(-1, 1, vectors, 1)
        parts = np.arange(self.task.parts).reshape(-1, 1, 1) * columns
        return (starts + parts + np.arange(self.lanes)).reshape(len(starts), -1)

    def write(self, code: Builder, knobs: Knobs) -> None:
        narrow = knobs | {"vectors": 1, "rows": 1, "unroll": 1}
        wide, scalar = Tiles(self, code, knobs, self.lanes), Tiles(self, code, narrow, 1)
        code.if_at_most(self.lanes, self.columns, wide.write, scalar.write)
