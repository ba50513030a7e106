"""Activations, normalisation and attention, written once for both frontends."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from ..ir import Value
from .checks import axes_of
from .contraction import matmul
from .elementwise import (
    absolute,
    apply,
    as_value,
    cast,
    clamp,
    equal,
    exp,
    log,
    maximum,
    positions,
    sigmoid,
    sqrt,
    where,
)
from .reductions import max_of, mean, sum_of, widened
from .views import move_axis, reshape, swap_axes


def in_float32(function: Callable[..., Value]) -> Callable[..., Value]:
    """Runs a composite on float16 in float32, and rounds only its result."""

    @wraps(function)
    def wide(x: Value, *args: Any, **kwargs: Any) -> Value:
        def widen(item: Any) -> Any:
            return widened(item) if isinstance(item, Value) else item

        options = {name: widen(item) for name, item in kwargs.items()}
        return cast(function(widened(x), *map(widen, args), **options), x.dtype)

    return wide


def relu(x: Value) -> Value:
    return maximum(x, 0)


def leaky_relu(x: Value, slope: Value | float) -> Value:
    return where(x < 0, x * slope, x)


@in_float32
def elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


@in_float32
def gelu(x: Value, approximate: bool = False) -> Value:
    """In forms that do not cancel for negative `x`, as `1 + erf` and `1 + tanh` do."""
    if approximate:
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * apply("erfc", x * -math.sqrt(0.5))


@in_float32
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@in_float32
def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return clamp(x * alpha + beta, 0, 1)


@in_float32
def softplus(x: Value) -> Value:
    return relu(x) + apply("log1p", exp(-absolute(x)))


@in_float32
def softmax(x: Value, axis: int) -> Value:
    powers = exp(_shifted(x, axis))
    return move_axis(powers * (1 / sum_of(powers, -1, keep=True)), -1, axis)


@in_float32
def log_softmax(x: Value, axis: int) -> Value:
    shifted = _shifted(x, axis)
    return move_axis(shifted - log(sum_of(exp(shifted), -1, keep=True)), -1, axis)


@in_float32
def log_sum_exp(x: Value, axes: Sequence[int], keep: bool = False) -> Value:
    top = max_of(x, axes, keep=True)
    top = where(absolute(top) < math.inf, top, 0)
    total = sum_of(exp(x - top), axes, keep)
    return log(total) + reshape(top, total.shape)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, with the axes kept. The variance takes a second pass."""
    centre = mean(x, axes, keep=True)
    deviation = x - centre
    return centre, mean(deviation * deviation, axes, keep=True)


@in_float32
def layer_norm(
    x: Value, axes: Sequence[int], weight: Value | None, bias: Value | None, epsilon: float
) -> Value:
    """The weight and bias broadcast against `x`."""
    centre, variance = moments(x, axes_of(axes, x.rank))
    return _affine((x - centre) * (1 / sqrt(variance + epsilon)), weight, bias)


@in_float32
def rms_norm(x: Value, axes: Sequence[int], weight: Value | None, epsilon: float) -> Value:
    return _affine(x * (1 / sqrt(mean(x * x, axes, keep=True) + epsilon)), weight, None)


@in_float32
def instance_norm(x: Value, weight: Value | None, bias: Value | None, epsilon: float) -> Value:
    """Over all axes but the first two. The weight and bias broadcast against `x`."""
    centre = mean(x, range(2, x.rank), keep=True)
    # Channels-last, this takes several kernels. Two that shared a difference would store it.
    gap = centre - x
    variance = mean(gap * gap, range(2, x.rank), keep=True)
    return _affine((x - centre) * (1 / sqrt(variance + epsilon)), weight, bias)


@in_float32
def group_norm(
    x: Value, groups: int, weight: Value | None, bias: Value | None, epsilon: float
) -> Value:
    """The weight and bias have one entry for each channel."""
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = reshape(instance_norm(grouped, None, None, epsilon), x.shape)
    return _affine(y, *(None if v is None else per_channel(v, x) for v in (weight, bias)))


@in_float32
def batch_norm(
    x: Value,
    centre: Value,
    variance: Value,
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
) -> Value:
    scale = _affine(1 / sqrt(variance + epsilon), weight, None)
    return x * per_channel(scale, x) + per_channel(_affine(-centre, scale, bias), x)


def per_channel(vector: Value, x: Value) -> Value:
    """A vector in a shape that broadcasts along axis 1 of `x`."""
    return reshape(vector, (vector.count, *(1,) * (x.rank - 2)))


@in_float32
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Value:
    """A bool mask says what may be seen, and a float one is added. A row that sees nothing is 0."""
    factor = 1 / sqrt(as_value(query.shape[-1], query.dtype)) if scale is None else scale
    scores = matmul(query, swap_axes(key)) * factor
    if causal:
        seen = positions(scores.shape, -1) <= positions(scores.shape, -2)
        scores = scores + where(seen, as_value(0, scores.dtype), -math.inf)
    if mask is not None and mask.dtype == "bool":
        mask = where(mask, as_value(0, scores.dtype), -math.inf)
    if mask is not None:
        scores = scores + mask
    top = max_of(scores, -1, keep=True)
    powers = exp(scores - top)
    weights = powers * (1 / sum_of(powers, -1, keep=True))
    return matmul(where(equal(top, -math.inf), 0, weights), value)


def _shifted(x: Value, axis: int) -> Value:
    rows = move_axis(x, axis, -1)
    return rows - max_of(rows, -1, keep=True)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
