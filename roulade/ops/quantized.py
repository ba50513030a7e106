"""Quantised tensors, and the matmuls that read a weight as it is stored.

A frontend writes `dequantize` and then an ordinary matmul or convolution. `simplify.quantized`
finds the codes behind the operands, and makes one of the two matmuls here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..errors import ModelError
from ..ir import Node, Shape, Size, Type, Value, emit
from ..ir.sizes import product
from .bits import bit_cast
from .blocks import WORD, Blocks, blocks_for
from .contraction import Contract
from .elementwise import apply, cast, clamp, equal, maximum, minimum, where
from .primitive import constant, static
from .reductions import max_of, min_of, widened
from .terms import is_float
from .views import move_axis, select, view

# The longest reduction axis of these matmuls. So many products of 255 and 255 fit an int32.
LONGEST = 1 << 15


@dataclass(frozen=True)
class QuantizedMatmul(Contract):
    """`b` is always a constant, and is never taken to be sparse."""

    def lift(self, operands: list[Value]) -> Value:
        a, b = operands
        (rows,) = emit(self, [move_axis(a, 0, self.batch), select(b, 0, 0)])
        return move_axis(rows, self.batch, 0)


@dataclass(frozen=True)
class IntegerMatmul(QuantizedMatmul):
    """uint8 times int8, summed exactly in int32."""

    @property
    def name(self) -> str:
        return "int8_matmul"

    def infer(self, node: Node) -> list[Type]:
        return [Type(super().infer(node)[0].shape, "int32")]

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return super().fold(node, *(x.astype("float64") for x in arrays)).astype("int64")


@dataclass(frozen=True)
class BlockMatmul(QuantizedMatmul):
    """float32 times a weight of [bytes, N] in `blocks`. The last `depth` axes of `a` are summed."""

    depth: int
    bits: int
    size: int
    scale: str
    zero: str
    rounds: bool  # Whether a schedule may round each block of `a` to 8 bits.

    @property
    def name(self) -> str:
        return f"block{self.bits}_matmul"

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.bits, self.size, self.scale, self.zero)

    def extents(self, node: Node) -> tuple[Shape, Shape, Shape, Size]:
        a, b = node.inputs
        return (), a.shape[: -self.depth], a.shape[-self.depth :], b.shape[-1]

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        (k,) = static((product(self.extents(node)[2]),))
        return super().fold(node, arrays[0], self.blocks.decode(arrays[1], k))


def block_weight(
    bits: int,
    size: int,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    names: Iterable[str] = (),
) -> tuple[Blocks, Value]:
    """From unsigned codes of [K, N], and scales and zero points of [blocks, N]."""
    blocks = blocks_for(bits, size, scales, zeros)
    return blocks, constant(blocks.encode(codes, scales, zeros), names=names)


def block_matmul(
    x: Value, blocks: Blocks, weight: Value, depth: int = 1, rounds: bool = False
) -> Value:
    return emit(BlockMatmul(0, depth, *blocks, rounds and blocks.bits == 4), [x, weight])[0]


def decode_rows(rows: Value, blocks: Blocks, length: int) -> Value:
    """Columns of a weight in `blocks`, with their bytes along the last axis, in float32."""
    assert blocks.bits == 4 and not blocks.zero
    outer, record, size = rows.shape[:-1], blocks.record.itemsize, blocks.size

    def byte(at: Callable[[Size], Size]) -> Value:
        """For each element, a byte of its block's record."""
        return view(
            rows, (*outer, length), lambda *i: (*i[:-1], i[-1] // size * record + at(i[-1] % size))
        )

    shifts = constant(np.resize([blocks.shift(k) % 8 for k in range(2 * WORD)], length), "uint8")
    codes = apply("shift_right", byte(lambda k: k // (2 * WORD) * WORD + k % WORD), shifts) & 15
    width = np.dtype(blocks.scale).itemsize
    parts = [cast(byte(lambda _, j=j: size // 2 + j), f"uint{8 * width}") for j in range(width)]  # type: ignore[misc]
    bits = reduce(lambda high, low: apply("shift_left", high, 8) | low, reversed(parts))
    return dequantize(codes, bit_cast(bits, blocks.scale), constant(blocks.middle, "uint8"))


def centred(codes: Value, zero: Value | None) -> Value:
    """`codes - zero` in int32."""
    if is_float(codes.dtype):
        raise ModelError(f"expected quantised integers, got {codes.type}")
    return cast(codes, "int32") if zero is None else cast(codes, "int32") - cast(zero, "int32")


def dequantize(codes: Value, scale: Value, zero: Value | None = None) -> Value:
    """In float32 at least. The scale and the zero point broadcast against the codes."""
    scale = widened(scale)
    return cast(centred(codes, zero), scale.dtype) * scale


def to_codes(steps: Value, zero: Value) -> Value:
    """Rounds to even, adds the zero point, and saturates to its dtype."""
    limits, whole = np.iinfo(zero.dtype), apply("round", widened(steps))
    return cast(clamp(whole + cast(zero, whole.dtype), limits.min, limits.max), zero.dtype)


def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """uint8 codes, and the scale and zero point that spread them over the range of `x` and 0."""
    axes = range(x.rank)
    low, high = minimum(min_of(x, axes), 0), maximum(max_of(x, axes), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero = to_codes(-low / scale, constant(0, "uint8"))
    return to_codes(x / scale, zero), scale, zero
