"""The template for a matmul that is a 3x3 convolution of stride 1.

With `winograd` at 0 it is a matmul like any other. At 2 or 4 it computes squares of that many
outputs a side by Winograd's minimal filtering (Lavin and Gray, 2016), in 2.25 or 4 times fewer
multiplications. A unit of work is a `block` of groups of `rows` squares, times one of `pieces`
shares of the panels.

The transforms would turn an infinity into NaN, and spread it. So the plain weights are kept too,
and a square that comes out other than finite is summed again from them.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ....codegen import Builder
from ....ir import Size
from ....ir.indexing import any_index, strides
from ....ir.sizes import at_most, ceildiv
from ....ops.reductions import SHORT
from ....ops.views import position
from ...template import Knobs
from .dense import SCRATCH_BYTES, Matmul
from .winograd_tiles import Image, WinogradTiles
from .winograd_transforms import POINTS, transforms

_COLD_BYTES = 6  # A cycle, for a core that reads weights from memory.
_WARM_BYTES = 16


def _overlapped(a: float, b: float) -> float:
    """The cycles of computing and reading at once. The longer hides most of the shorter."""
    return max(a, b) + 0.3 * min(a, b)


class Winograd(Matmul):
    @cached_property
    def image(self) -> Image | None:
        a = self.node.inputs[0]
        if self.batch_shape or len(self.row_shape) != 3 or self.k_shape[:-1] != (3, 3):
            return None
        affine = strides(position(a, any_index(a.shape)), a.shape)
        if affine is None or affine[1][1:3] != affine[1][3:5] or affine[1][5] != 1:
            return None
        return Image(affine[0], affine[1][:3])

    @property
    def applies(self) -> bool:
        sizes, lanes = (self.k_shape[-1], self.columns), self.target.lanes(self.dtype)
        whole = all(isinstance(n, int) and n >= lanes for n in sizes)
        plain = self.task.packed is not None and self.node.inputs[1].dtype == "float32"
        short = at_most(self.k_shape[-1], SHORT)  # A plane sums over all the channels at once.
        return whole and plain and short and self.image is not None

    def grid(self, knobs: Knobs) -> tuple[Size, Size, Size]:
        """Images, and their squares down and across."""
        images, *extents = self.row_shape
        down, across = (ceildiv(n, knobs["winograd"]) for n in extents)
        return images, down, across

    @property
    def pitch(self) -> int:
        """From one transformed square to the next. The gap keeps them in different cache sets."""
        return (-(-self.task.typical(self.k_shape[-1]) // self.lanes) | 1) * self.lanes

    def choices(self) -> dict[str, list[int]]:
        space = super().choices()
        blocks = sorted({*space["block"], *(n for n in (3, 5, 7) if n < space["block"][-1])})
        return space | {"block": blocks, "winograd": [0, *POINTS], "pieces": self.panel_shares}

    def unused(self, knobs: Knobs) -> tuple[str, ...]:
        return ("depth", "unroll", "rows_first", "streams") if knobs["winograd"] else ("pieces",)

    def fits(self, knobs: Knobs) -> bool:
        if not knobs["winograd"]:
            return super().fits(knobs)
        rows, vectors = knobs["rows"], knobs["vectors"] * self.task.parts
        held = (knobs["winograd"] + 2) ** 2 * rows * knobs["block"]
        return (
            rows * vectors + min(rows, vectors) + 1 <= self.target.registers
            and held * (self.pitch + vectors * self.lanes) * self.itemsize <= SCRATCH_BYTES
            and (knobs["block"] - 1) * rows < self._squares(knobs)
            and knobs["pieces"] <= self.panels(knobs)
        )

    def guess(self) -> Knobs:
        return min(self._forms, key=self._cost)

    def seeds(self) -> list[Knobs]:
        return self._forms

    @cached_property
    def _forms(self) -> list[Knobs]:
        """A good schedule for each side that has one."""
        space, plain = self.space(), super().guess()
        start = {name: values[0] for name, values in space.items()}
        start |= {"threads": plain["threads"], "balance": plain["balance"]}
        start |= {"fetch_weights": 1, "fetch_maps": 1}
        forms = [plain]
        for side in POINTS:
            options = (
                start | {"winograd": side, "rows": r, "vectors": v, "block": b, "pieces": n}
                for v in space["vectors"][3::-1]
                for r in space["rows"][:12]
                for b in space["block"]
                for n in {1, plain["threads"]}
            )
            forms += sorted(filter(self.valid, options), key=self._cost)[:1]
        return forms

    def _squares(self, knobs: Knobs) -> int:
        images, down, across = self.grid(knobs)
        return max(1, self.task.typical(images * down * across))

    def _cost(self, knobs: Knobs) -> float:
        """Rough cycles for the slowest thread, which takes `waves` units.

        It transforms patches and results, at a fitted 7 cycles for each vector of each plane. It
        sums while the weights arrive: from memory for its first unit, and then from a cache.
        """
        if not knobs["winograd"]:
            reading = self.task.typical(self.node.inputs[1].nbytes) / knobs["threads"] / _COLD_BYTES
            return _overlapped(super().features(knobs)["cycles"], reading)
        rows, vectors = knobs["rows"], knobs["vectors"] * self.task.parts
        planes, channels = (knobs["winograd"] + 2) ** 2, self.task.typical(self.k_shape[-1])
        groups = -(-self._squares(knobs) // rows)
        blocks = -(-groups // knobs["block"])
        waves = -(-blocks * knobs["pieces"] // knobs["threads"])
        groups, panels = min(groups, waves * knobs["block"]), self.panels(knobs) / knobs["pieces"]
        summing = groups * panels * planes * channels * self.cycles_per_k(rows, vectors)
        transforming = groups * rows * planes * 7 * (channels / self.lanes + panels * vectors)
        nbytes = panels * planes * channels * vectors * self.lanes * self.itemsize
        reading = nbytes / _COLD_BYTES + (waves - 1) * nbytes / _WARM_BYTES
        return transforming + _overlapped(summing, reading)

    def features(self, knobs: Knobs) -> dict[str, float]:
        return super().features(knobs) | {"cycles": self._cost(knobs)}

    @property
    def saving(self) -> float:
        pixels = self.task.typical(self.m)
        planes = ((side + 2) ** 2 * self._squares({"winograd": side}) for side in POINTS)
        return max(1, 9 * pixels / min(planes))

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        return *super().layout(knobs), knobs["winograd"]

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        """[panel, plane, channel, column], and then the plain weights, panel by panel."""
        if knobs["winograd"]:
            matrix = transforms(knobs["winograd"]).weight
            both = np.kron(matrix, matrix)
            for columns in self.panel_columns(knobs):
                with np.errstate(all="ignore"):
                    transformed = (both @ weight[..., columns].reshape(9, -1)).astype(weight.dtype)
                yield transformed
            knobs = knobs | {"streams": 1}
        yield from super().pack(knobs, weight)

    def write(self, code: Builder, knobs: Knobs) -> None:
        if knobs["winograd"]:
            assert self.image
            layout = self.image, self.grid(knobs), self.pitch
            WinogradTiles(self, code, knobs, self.lanes, *layout).write()
        else:
            super().write(code, knobs)
