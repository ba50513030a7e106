"""Arithmetic, comparisons and logic on each element, with PyTorch's promotion of dtypes."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.fx import Node

from .... import ops
from ....errors import UnsupportedError
from ....ir import Value
from ....ops.bits import bit_cast
from ..dtypes import promoted, working
from ..registry import converts
from ..scalars import Operand, as_tensor


def operands(dtype: str, *given: Operand) -> list[Value]:
    """Tensors are rounded to the result's dtype first, but Python's numbers are not."""
    rounded = (ops.cast(x, dtype) if isinstance(x, Value) else x for x in given)
    return [as_tensor(x, working(dtype)) for x in rounded]


def _both(name: str) -> tuple[str, str]:
    return f"{name}.Tensor", f"{name}.Scalar"


def _unary(function: Callable[[Value], Value], *names: str) -> None:
    @converts(*names)
    def convert(x: Value, *, dtype: str) -> Value:
        return ops.cast(function(*operands(dtype, x)), dtype)


def _binary(function: Callable[[Value, Value], Value], *names: str) -> None:
    @converts(*names)
    def convert(a: Operand, b: Operand, *, dtype: str) -> Value:
        return ops.cast(function(*operands(dtype, a, b)), dtype)


def _comparison(name: str, function: Callable[[Value, Value], Value]) -> None:
    @converts(*_both(name))
    def convert(a: Value, b: Operand) -> Value:
        return function(*(ops.cast(x, working(x.dtype)) for x in promoted(a, b)))


def _logical(name: str, function: Callable[[Value, Value], Value]) -> None:
    _binary(function, *_both(f"bitwise_{name}"), *_both(f"__{name}__"))
    converts(f"logical_{name}")(lambda a, b: function(ops.cast(a, "bool"), ops.cast(b, "bool")))


def _rounding(name: str) -> None:
    converts(name)(lambda x: ops.apply(name, x) if ops.is_float(x.dtype) else x)


def hypot(a: Value, b: Value) -> Value:
    """Scales by the larger side, so that the squares do not overflow."""
    a, b = ops.absolute(a), ops.absolute(b)
    large, small = ops.maximum(a, b), ops.minimum(a, b)
    ratio = ops.where(ops.equal(large, 0), 0, small / large)
    infinite = ops.equal(a, math.inf) | ops.equal(b, math.inf)
    return ops.where(infinite, math.inf, large * ops.sqrt(1 + ratio * ratio))


for _name in (
    *("neg", "abs", "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "sigmoid", "lgamma"),
):
    _unary(partial(ops.apply, _name), _name)
_unary(lambda x: 1 / x, "reciprocal")
_unary(lambda x: 1 / ops.sqrt(x), "rsqrt")
_unary(lambda x: x * x, "square")
_unary(lambda x: ops.where(ops.is_nan(x), x, ops.cast(x < 0, x.dtype) * math.pi), "angle")
_unary(lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype), "sign", "sgn")
_unary(lambda x: ops.apply("pow", 2, x), "exp2")

for _name in "floor", "ceil", "trunc", "round":
    _rounding(_name)

_binary(operator.mul, *_both("mul"))
_binary(operator.truediv, *_both("div"), *_both("true_divide"))
_binary(ops.floor_divide, "floor_divide", "floor_divide.Scalar")
_binary(ops.remainder, *_both("remainder"), "remainder.Scalar_Tensor")
_binary(ops.fmod, *_both("fmod"))
_binary(ops.maximum, "maximum", "max.other", "clamp_min", "clamp_min.Tensor")
_binary(ops.minimum, "minimum", "min.other", "clamp_max", "clamp_max.Tensor")
_binary(lambda a, b: ops.where(ops.is_nan(b) | (a > b), a, b), "fmax")
_binary(lambda a, b: ops.where(ops.is_nan(b) | (a < b), a, b), "fmin")
_binary(partial(ops.apply, "atan2"), "atan2")
_binary(hypot, "hypot")
_binary(partial(ops.apply, "copysign"), *_both("copysign"))
for _side, _short in ("left", "__lshift__"), ("right", "__rshift__"):
    _overloads = (f"bitwise_{_side}_shift.{x}" for x in ("Tensor", "Tensor_Scalar"))
    _binary(partial(ops.apply, f"shift_{_side}"), *_overloads, *_both(_short))

for _name in "lt", "le", "gt", "ge":
    _comparison(_name, getattr(operator, _name))
_comparison("eq", ops.equal)
_comparison("ne", lambda a, b: ~ops.equal(a, b))

_logical("and", operator.and_)
_logical("or", operator.or_)
_logical("xor", operator.xor)


@converts(*_both("add"))
def add(a: Operand, b: Operand, scale: Operand = 1, *, alpha: Operand = 1, dtype: str) -> Value:
    x, y = operands(dtype, a, b)
    return ops.cast(x + scaled(scaled(y, scale), alpha), dtype)


@converts(*_both("sub"))
def sub(a: Operand, b: Operand, scale: Operand = 1, *, alpha: Operand = 1, dtype: str) -> Value:
    x, y = operands(dtype, a, b)
    return ops.cast(x - scaled(scaled(y, scale), alpha), dtype)


@converts(*_both("rsub"))
def rsub(a: Operand, b: Operand, scale: Operand = 1, *, alpha: Operand = 1, dtype: str) -> Value:
    return sub(b, a, scale, alpha=alpha, dtype=dtype)


def scaled(x: Value, factor: Operand) -> Value:
    return x if factor == 1 else x * as_tensor(factor, x.dtype)


@converts("div.Tensor_mode", "div.Scalar_mode")
def div(a: Operand, b: Operand, *, rounding_mode: str | None, dtype: str) -> Value:
    x, y = operands(dtype, a, b)
    quotient = ops.cast(ops.floor_divide(x, y) if rounding_mode == "floor" else x / y, dtype)
    truncates = rounding_mode == "trunc" and ops.is_float(dtype)
    return ops.apply("trunc", quotient) if truncates else quotient


@converts("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def power(base: Operand, exponent: Operand, *, dtype: str) -> Value:
    x, y = operands(dtype, base, exponent)
    if exponent in (0.5, -0.5, -1, -2) and ops.is_float(dtype):
        assert isinstance(exponent, int | float)
        root = ops.sqrt(x) if abs(exponent) == 0.5 else ops.power(x, -exponent)
        return ops.cast(root if exponent > 0 else 1 / root, dtype)
    return ops.cast(ops.power(x, y), dtype)


@converts("clamp", "clamp.Tensor", "hardtanh")
def clamp(x: Value, low: Operand | None, high: Operand | None, *, dtype: str) -> Value:
    bounds = (None if bound is None else as_tensor(bound, dtype) for bound in (low, high))
    return ops.clamp(ops.cast(x, dtype), *bounds)


@converts("round.decimals")
def round_decimals(x: Value, *, decimals: int) -> Value:
    wide, scale = ops.widened(x), 10.0 ** abs(decimals)
    if decimals < 0:
        return ops.cast(ops.apply("round", wide / scale) * scale, x.dtype)
    return ops.cast(ops.apply("round", wide * scale) / scale, x.dtype)


@converts("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(condition: Value, yes: Operand, no: Operand, *, dtype: str) -> Value:
    return ops.where(ops.cast(condition, "bool"), as_tensor(yes, dtype), as_tensor(no, dtype))


@converts(*_both("masked_fill"))
def masked_fill(x: Value, mask: Value, fill: Operand) -> Value:
    return where(mask, fill, x, dtype=x.dtype)


@converts("bitwise_not")
def bitwise_not(x: Value) -> Value:
    return ~x


@converts("logical_not")
def logical_not(x: Value) -> Value:
    return ~ops.cast(x, "bool")


@converts("isnan")
def isnan(x: Value) -> Value:
    return ops.is_nan(x)


@converts("isinf")
def isinf(x: Value) -> Value:
    if not ops.is_float(x.dtype):
        return ops.full(x.shape, False, "bool")
    return ops.equal(ops.absolute(x), math.inf)


@converts("signbit")
def signbit(x: Value) -> Value:
    return ops.apply("copysign", 1, ops.cast(x, "float64")) < 0


@converts("gcd")
def gcd(a: Value, b: Value, *, dtype: str) -> Value:
    def step(_: Value, pair: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        is_done = ops.equal(pair[1], 0)
        rest = ops.fmod(pair[0], ops.where(is_done, 1, pair[1]))
        return ops.max_of(~ops.equal(rest, 0)), [ops.where(is_done, *pair), rest], []

    shape = ops.broadcast_shapes(a.shape, b.shape)
    pair = [ops.broadcast_to(ops.absolute(x), shape) for x in operands(dtype, a, b)]
    return ops.while_loop(step, ops.constant(True), pair, 100)[0][0]  # int64 needs 92 steps.


@converts("lcm")
def lcm(a: Value, b: Value, *, dtype: str) -> Value:
    (x, y), common = operands(dtype, a, b), gcd(a, b, dtype=dtype)
    return ops.absolute(x / ops.where(ops.equal(common, 0), 1, common) * y)


@converts("nextafter")
def nextafter(a: Value, b: Value, *, dtype: str, node: Node) -> Value:
    if node.meta["val"].dtype == torch.bfloat16:
        raise UnsupportedError("a bfloat16 is held as a float32, which has other neighbours")
    x, y, whole = ops.cast(a, dtype), ops.cast(b, dtype), dtype.replace("float", "int")
    outward = ops.cast(ops.equal(x < y, x > 0), whole)
    moved = bit_cast(bit_cast(x, whole) + (2 * outward - 1), dtype)
    least = ops.apply("copysign", float(np.finfo(dtype).smallest_subnormal), y)
    found = ops.where(ops.equal(x, y), y, ops.where(ops.equal(x, 0), least, moved))
    return ops.where(ops.is_nan(x) | ops.is_nan(y), math.nan, found)


@converts("frexp.Tensor")
def frexp(x: Value) -> list[Value]:
    wide = ops.cast(x, "float64")
    is_denormal = ops.absolute(wide) < 2.0**-1022
    pattern = bit_cast(ops.where(is_denormal, wide * 2.0**64, wide), "int64")
    field = pattern & (0x7FF << 52)
    exponent = field / (1 << 52) - 1022 - 64 * ops.cast(is_denormal, "int64")
    fraction = ops.cast(bit_cast(pattern - field + (1022 << 52), "float64"), x.dtype)
    is_usual = ~ops.equal(wide, 0) & (ops.absolute(wide) < math.inf)
    return [ops.where(is_usual, fraction, x), ops.cast(ops.where(is_usual, exponent, 0), "int32")]
