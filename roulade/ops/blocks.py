"""Weights that are quantised in blocks along the reduction axis, as bytes.

A column of such a weight is a row of records, each with a block's codes, its scale and its zero
point. So the weight is one constant, which passes cut and join by columns as they do any other.
"""

from typing import NamedTuple

import numpy as np

WORD = 4  # Bytes. A lane of a vector holds one word of codes.


class Blocks(NamedTuple):
    """An element is `(code - zero) * scale`."""

    bits: int  # Of a code, which is unsigned: 4 or 8.
    size: int  # Elements of a block, a multiple of 8.
    scale: str  # Its dtype.
    zero: str  # Its dtype, or "" where every zero point is `middle`.

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def words(self) -> int:
        return self.size * self.bits // 8 // WORD

    @property
    def record(self) -> np.dtype:
        zero = [("zero", self.zero)] if self.zero else []
        return np.dtype([("codes", "uint32", (self.words,)), ("scale", self.scale), *zero])

    def shift(self, k: int) -> int:
        """Where in a word its `k`th code lies. One mask leaves four 4-bit neighbours as bytes."""
        return k % WORD * 8 + k // WORD * self.bits

    def encode(self, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        """[bytes, N], from codes of [K, N] and the scales and zero points of [blocks, N]."""
        count, columns = scales.shape
        padded = np.zeros((columns, count * self.size), "uint8")
        padded[:, : len(codes)] = codes.T
        if self.bits == 4:
            halves = padded.reshape(columns, -1, 2, WORD)
            padded = halves[:, :, 0] | halves[:, :, 1] << 4
        records = np.empty((columns, count), self.record)
        records["codes"] = padded.reshape(columns, count, -1).view("uint32")
        records["scale"] = scales.T
        if self.zero:
            records["zero"] = zeros.T
        return records.view("uint8").T

    def records(self, weight: np.ndarray) -> np.ndarray:
        """[N, blocks]."""
        return np.ascontiguousarray(weight.T).view(self.record)

    def decode(self, weight: np.ndarray, k: int) -> np.ndarray:
        """[k, N] in float32."""
        records = self.records(weight)
        shifts = np.array([self.shift(j) for j in range(8 * WORD // self.bits)], "uint32")
        codes = records["codes"][..., None] >> shifts & (1 << self.bits) - 1
        codes = codes.reshape(*records.shape, -1).astype("float32")
        codes -= records["zero"][..., None] if self.zero else self.middle
        return (codes * records["scale"][..., None]).reshape(len(records), -1)[:, :k].T

    def __str__(self) -> str:
        return f"int{self.bits} in blocks of {self.size}"


def blocks_for(bits: int, size: int, scales: np.ndarray, zeros: np.ndarray) -> Blocks:
    """The smallest form that holds these scales and zero points exactly."""

    def holds(dtype: str, numbers: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return np.array_equal(numbers.astype(dtype), numbers)

    zero = "uint8" if holds("uint8", zeros) else "float32"
    blocks = Blocks(bits, size, "float16" if holds("float16", scales) else "float32", zero)
    return blocks._replace(zero="") if (zeros == blocks.middle).all() else blocks
