"""The template for a matmul and its epilogue.

A work group is `across` by `down` by `slices` items. An item sums `rows` by `columns` elements of
each of the task's parts in registers, so it has all four gates of its cells of an LSTM.

- With many rows, the group stages both operands in shared memory, in blocks of k, `depth` long.
- A recurrent step has too few results to fill a device, and uses each weight once. So `depth` is 0,
  the weights go straight to registers, and the sum is cut into slices that meet in shared memory.

A constant weight is packed so that each group reads one run of memory for each part.
"""

from collections.abc import Iterator

import numpy as np

from ...codegen.grid import GridBuilder
from ...ir import Size
from ..template import Knobs, MatmulTemplate
from .matmul_tiles import GridTiles, shared_elements
from .template import BUSY_GROUPS, WARP, GridTemplate, powers

_REGISTERS = 64  # For sums, of 4 bytes each.
_NAMES = "across", "down", "slices", "rows", "columns", "depth"


class GridMatmul(GridTemplate, MatmulTemplate):
    def choices(self) -> dict[str, list[int]]:
        m, k, n = map(self.task.typical, (self.m, self.k, self.columns))
        return {
            "across": powers(64, n),
            "down": powers(32, m),
            "slices": powers(128, k),
            "rows": powers(8, m),
            "columns": powers(8, n),
            "depth": [0, 8, 16, 32] if m > 1 else [0],
        }

    def valid(self, knobs: Knobs) -> bool:
        if not super().valid(knobs):
            return False
        facts, space, most = self.features(knobs), self.space(), self.target.group_items
        possible = space["across"][-1] * space["down"][-1] * space["slices"][-1]
        return (
            min(WARP // 2, possible, most) <= facts["items"] <= most
            and facts["sum_bytes"] <= 4 * _REGISTERS
            and facts["shared_bytes"] <= self.target.shared_bytes
            and knobs["depth"] % knobs["slices"] == 0
        )

    def guess(self) -> Knobs:
        """The schedule that reuses most, among those with enough groups to fill a device."""
        columns = max(1, 4 // self.task.parts)
        tiled = [(16, 16, 1, 8, columns, 16), (16, 16, 1, 4, columns, 16), (16, 8, 1, 4, 1, 16)]
        options = [*filter(self.valid, map(self._nearest, tiled))]
        if self.task.typical(self.m) < 16:
            options = []
        for across in 32, 16, 8, 4:
            sliced = (
                self._nearest((across, 1, items // across or 1, rows, 1, 0))
                for rows, items in ((8, 256), (4, 256), (2, 256), (1, 256), (1, 64), (1, 16))
            )
            options += [*filter(self.valid, sliced)][:1]
        busy = (knobs for knobs in options if self.features(knobs)["groups"] >= BUSY_GROUPS)
        return next(busy, None) or (options or [self._smallest()])[-1]

    def _nearest(self, values: tuple[int, ...]) -> Knobs:
        return {k: min(v, self.space()[k][-1]) for k, v in zip(_NAMES, values, strict=True)}

    def _smallest(self) -> Knobs:
        """For sums and rows so short that only `down` can fill a warp."""
        sizes = powers(self.target.group_items)
        shapes = ((a, d, s, 1, 1, 0) for s in sizes for d in sizes for a in sizes)
        return next(filter(self.valid, map(self._nearest, shapes)))

    def features(self, knobs: Knobs) -> dict[str, float]:
        batch, m, k, n = map(self.task.typical, (self.batch, self.m, self.k, self.columns))
        height, width = knobs["down"] * knobs["rows"], knobs["across"] * knobs["columns"]
        groups, parts = batch * -(-m // height) * -(-n // width), self.task.parts
        itemsize = np.dtype(self.dtype).itemsize
        return super().features(knobs) | {
            "groups": groups,
            "items": knobs["across"] * knobs["down"] * knobs["slices"],
            "sum_bytes": knobs["rows"] * knobs["columns"] * parts * max(4, itemsize),
            "shared_bytes": sum(shared_elements(knobs, parts)) * itemsize,
            "reads": groups * k * (height + width * parts) * itemsize,
            "padded_flops": 2 * groups * k * height * width * parts,
        }

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        return self.task.parts, knobs["across"] * knobs["columns"], len(self.batch_shape)

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        """[batch, panel, part, k, the panel's columns]. The last column fills the last panel."""
        batch, k, n = map(self.task.typical, (self.batch, self.k, self.columns))
        width = knobs["across"] * knobs["columns"]
        for matrix in weight.reshape(batch, k, self.task.parts, n):
            for first in range(0, n, width):
                columns = np.minimum(np.arange(first, first + width), n - 1)
                yield matrix[:, :, columns].swapaxes(0, 1)

    def packed_position(self, knobs: Knobs, k: Size, column: Size) -> Size | None:
        width = knobs["across"] * knobs["columns"]
        position = (column // width * self.k + k) * width + column % width
        return position if self.task.parts == 1 else None

    def write_grid(self, code: GridBuilder, knobs: Knobs) -> None:
        GridTiles(self, code, knobs).write()
