"""The template for a matmul of float32 rows and int8 weights, on x86 and WebAssembly.

With `integers` at 0 it is a matmul like any other, and converting each weight to float costs more
than reading it. At 1 the rows are rounded to int16 as it runs, `KC` elements to a scale, and one
instruction multiplies and adds two of them. That rounding can move a block's sum no further than
the rounding of one weight does, where that weight meets the block's largest input.
"""

from collections.abc import Iterator

import numpy as np

from ....codegen import Builder
from ....ir import Size
from ...template import Knobs
from .dense import Matmul
from .integer_tiles import IntegerTiles

_PLAIN = {"depth": 0, "unroll": 1, "fetch_weights": 0}
_NEEDED = {4: "sse4.1", 8: "avx2", 16: "avx512bw"}  # Before 4.1, rounding is a call.
_SUMMING = {"avx512vnni", "avxvnni"}


class Integers(Matmul):
    @property
    def applies(self) -> bool:
        types = self.dtype, self.node.inputs[1].dtype
        return (
            types == ("float32", "int8")
            and self.task.packed is not None
            and self.lanes == self.target.lanes(self.dtype)
            and not self.target.features.isdisjoint((_NEEDED.get(self.lanes), "simd128"))
            and self.run == self.k
        )

    def choices(self) -> dict[str, list[int]]:
        return super().choices() | {"integers": [0, 1]}

    def unused(self, knobs: Knobs) -> tuple[str, ...]:
        return tuple(_PLAIN) if knobs["integers"] else ()

    def fits(self, knobs: Knobs) -> bool:
        return super().fits(knobs | _PLAIN if knobs["integers"] else knobs)

    def guess(self) -> Knobs:
        """Many rows share a weight's conversion. Then integers win only if one step also sums."""
        floats, integers = self.seeds()
        if "integers" in self.task.pinned:
            return integers if self.task.pinned["integers"] else floats
        few = self.task.typical(self.m) < 2 * floats["rows"]
        return integers if few or self.saving > 1 else floats

    def seeds(self) -> list[Knobs]:
        floats = super().guess()
        return [floats, floats | _PLAIN | {"integers": 1}]

    @property
    def saving(self) -> float:
        return 2 if self.target.features & _SUMMING else 1

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        return (*super().layout(knobs), knobs["integers"])

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        """In integers, each stream is [pair of k, column, 2]."""
        for stream in super().pack(knobs, weight):
            if knobs["integers"]:
                even = np.pad(stream, ((0, len(stream) % 2), (0, 0)))
                yield even.reshape(-1, 2, stream.shape[1]).transpose(0, 2, 1)
            else:
                yield stream

    def packed_position(self, knobs: Knobs, k: Size, column: Size) -> Size | None:
        return self.position_in_streams(knobs, k, column, 2 if knobs["integers"] else 1)

    def write(self, code: Builder, knobs: Knobs) -> None:
        if knobs["integers"]:
            IntegerTiles(self, code, knobs | _PLAIN, self.lanes).write()
        else:
            super().write(code, knobs)
