"""Reading the bits of one dtype as another."""

from dataclasses import dataclass

import numpy as np

from ..errors import ModelError
from ..ir import Node, Type, Value, emit
from .elementwise import Pointwise, apply, cast, is_nan, where
from .terms import Term, bits


@dataclass(frozen=True)
class BitCast(Pointwise):
    dtype: str

    def infer(self, node: Node) -> list[Type]:
        return [Type(node.inputs[0].shape, self.dtype)]

    def compute(self, *terms: Term) -> Term:
        return terms[0].view(self.dtype)

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].view(self.dtype)


@dataclass(frozen=True)
class FromBfloat16(Pointwise):
    """The float32 whose upper half a uint16 holds."""

    def infer(self, node: Node) -> list[Type]:
        return [Type(node.inputs[0].shape, "float32")]

    def compute(self, *terms: Term) -> Term:
        return (terms[0].to("uint32") << 16).view("float32")

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return (arrays[0].astype("uint32") << 16).view("float32")


def bit_cast(x: Value, dtype: str) -> Value:
    """The dtypes have one width. A bool is a byte that is 0 or 1."""
    if bits(x.dtype) != bits(dtype):
        raise ModelError(f"the bits of {x.dtype} cannot be read as {dtype}")
    return cast(x, dtype) if bits(dtype) == 8 or dtype == x.dtype else emit(BitCast(dtype), [x])[0]


def round_to_bfloat16(x: Value) -> Value:
    """The nearest float32 whose low 16 bits are 0. A tie goes to the even one."""
    pattern = bit_cast(x, "uint32")
    is_odd = apply("and", apply("shift_right", pattern, 16), 1)
    return where(
        is_nan(x), x, bit_cast(apply("and", pattern + is_odd + 0x7FFF, 0xFFFF0000), x.dtype)
    )
