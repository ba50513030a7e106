"""Operators on each element by itself."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
from onnx import TensorProto

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Value
from ....ops.bits import bit_cast, round_to_bfloat16
from ..registry import Anything, converts, one_of
from ..tensors import dtype_of

_UNARY = (
    *("Abs", "Neg", "Sqrt", "Floor", "Ceil", "Round", "Not", "Exp", "Expm1", "Log1p", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Sigmoid"),
    *("Asinh", "Acosh", "Atanh"),
)
_BINARY = ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "Equal", "Less")
_LARGEST = float(np.finfo("float32").max)


def _unary(function: str) -> Callable[[Value], Value]:
    def convert(x: Value) -> Value:
        return ops.apply(function, x)

    return convert


def _binary(function: str, swapped: bool = False) -> Callable[[Value, Value], Value]:
    def convert(a: Value, b: Value) -> Value:
        return ops.apply(function, b, a) if swapped else ops.apply(function, a, b)

    return convert


def _variadic(function: str) -> Callable[..., Value]:
    def convert(*data: Value) -> Value:
        return reduce(_binary(function), data)

    return convert


for _name in _UNARY:
    converts(_name)(_unary(_name.lower()))
for _name in _BINARY:
    converts(_name)(_binary(_name.lower()))
for _name in "And", "Or", "Xor":
    converts(f"Bitwise{_name}")(_binary(_name.lower()))
converts("BitwiseNot")(_unary("not"))
converts("Greater")(_binary("less", swapped=True))
converts("LessOrEqual")(_binary("less_equal"))
converts("GreaterOrEqual")(_binary("less_equal", swapped=True))
converts("Sum")(_variadic("add"))
converts("Max")(_variadic("maximum"))
converts("Min")(_variadic("minimum"))


@converts("Identity")
def identity(x: Anything) -> Anything:
    return x


@converts("Dropout", before=10)
def dropout_with_mask_of_numbers(data: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return data, ops.full(data.shape, 1, data.dtype)


@converts("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    y = ops.cast(x, dtype_of(to))  # The other attributes concern only 8-bit floats.
    return round_to_bfloat16(y) if to == TensorProto.BFLOAT16 else y


@converts("CastLike")
def cast_like(x: Value, target: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, target.dtype)


@converts("BitCast")
def reinterpret(x: Value, *, to: int) -> Value:
    if to == TensorProto.BFLOAT16:
        raise UnsupportedError("reading bits as bfloat16 is not supported")
    return bit_cast(x, dtype_of(to))


@converts("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@converts("Mean")
def mean(*data: Value) -> Value:
    return ops.cast(reduce(Value.__add__, map(ops.widened, data)) / len(data), data[0].dtype)


@converts("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@converts("Sign")
def sign(x: Value) -> Value:
    return ops.where(ops.is_nan(x), x, ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype))


@converts("Pow")
def power(x: Value, y: Value) -> Value:
    if x.dtype == y.dtype:
        return ops.power(x, y)
    if ops.is_float(x.dtype):
        common = "float64" if "float64" in (x.dtype, y.dtype) else "float32"
    else:
        common = "float64" if ops.is_float(y.dtype) else "int64"
    return ops.cast(ops.power(ops.cast(x, common), ops.cast(y, common)), x.dtype)


@converts("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    if fmod:
        return ops.fmod(a, b)
    rest = ops.remainder(a, b)
    return ops.apply("copysign", rest, b) if ops.is_float(a.dtype) else rest


@converts("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    return ops.apply(one_of("direction", direction, LEFT="shift_left", RIGHT="shift_right"), x, y)


@converts("IsNaN")
def is_nan(x: Value) -> Value:
    return ops.is_nan(x)


@converts("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    negative = ops.equal(x, -math.inf) & bool(detect_negative)
    return negative | (ops.equal(x, math.inf) & bool(detect_positive))


@converts("Clip", before=11)
def clip_by_attributes(x: Value, *, min: float = -_LARGEST, max: float = _LARGEST) -> Value:
    return ops.clamp(x, min, max)


@converts("Clip", since=11)
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    low, high = (None if v is None else ops.reshape(v, ()) for v in (min, max))
    return ops.clamp(x, low, high)


@converts("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@converts("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha)


@converts("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    if slope.rank > x.rank:
        raise ModelError(f"a slope {slope.type} does not fit an input {x.type}")
    return ops.leaky_relu(x, slope)


@converts("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, one_of("approximate", approximate, none=False, tanh=True))


@converts("Softplus")
def softplus(x: Value) -> Value:
    return ops.softplus(x)  # The standard's body overflows for a large x.
