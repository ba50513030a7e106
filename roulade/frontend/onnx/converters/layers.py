"""Normalisation."""

import math
from collections.abc import Sequence

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Value
from ....ir import sizes as sz
from ..registry import converts
from ..tensors import dtype_of


@converts("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: list[str],
) -> tuple[Value, ...]:
    if any(outputs[1:]) and not training_mode:
        raise UnsupportedError("its other outputs are supported only with training_mode=1")
    wide = ops.widened(x if x.rank > 1 else ops.unsqueeze(x, 1))
    if not spatial:  # Each element of an example is a channel.
        wide = ops.reshape(wide, (wide.shape[0], sz.product(wide.shape[1:])))
    used = given = [ops.cast(v, wide.dtype) for v in (mean, variance)]
    if training_mode:
        moments = ops.moments(wide, [0, *range(2, wide.rank)])
        used = [ops.reshape(v, mean.shape) for v in moments]
    affine = ops.cast(scale, wide.dtype), ops.cast(bias, wide.dtype)
    y = ops.cast(ops.reshape(ops.batch_norm(wide, *used, *affine, epsilon), x.shape), x.dtype)
    running = (old * momentum + new * (1 - momentum) for old, new in zip(given, used, strict=True))
    return y, *(ops.cast(v, mean.dtype) for v in running)


@converts("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    affine = ops.per_channel(scale, x), ops.per_channel(bias, x)
    return ops.instance_norm(x, *affine, epsilon)


@converts("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    # The standard's body takes the variance in one pass, which cancels when the mean is large.
    axes, stash = range(ops.axis_of(axis, x.rank), x.rank), dtype_of(stash_type)
    mean, variance = ops.moments(ops.widened(x), axes)
    y = ops.layer_norm(x, axes, scale, bias, epsilon)
    return y, ops.cast(mean, stash), ops.cast(1 / ops.sqrt(variance + epsilon), stash)


@converts("GroupNormalization", since=21)
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    dtype = "float64" if dtype_of(stash_type) == "float64" else x.dtype
    wide, scale, bias = (ops.cast(v, dtype) for v in (x, scale, bias))
    return ops.cast(ops.group_norm(wide, num_groups, scale, bias, epsilon), x.dtype)


@converts("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size < 1:
        raise ModelError(f"size must be positive, got {size}")
    wide = ops.widened(x)
    squares = ops.pad(wide * wide, [(0, 0), ((size - 1) // 2, size // 2)])
    windows = ops.view(squares, (*x.shape, size), lambda n, c, *i: (n, c + i[-1], *i[:-1]))
    return ops.cast(wide / ops.power(bias + alpha / size * ops.sum_of(windows, -1), beta), x.dtype)


@converts("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = ops.widened(x)
    unit, scaled = _scaled(wide, [axis])
    return ops.cast(ops.where(ops.equal(unit, 0), 0, scaled / _norm(scaled, [axis], p)), x.dtype)


def lp_norm(x: Value, axes: Sequence[int], p: int) -> Value:
    """With the axes kept."""
    unit, scaled = _scaled(ops.widened(x), axes)
    return ops.cast(ops.where(unit < math.inf, unit, 1) * _norm(scaled, axes, p), x.dtype)


def _scaled(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The largest magnitude, and `x` in units of it, whose powers do not overflow."""
    unit = ops.max_of(ops.absolute(x), axes, keep=True)
    return unit, x / ops.where((unit > 0) & (unit < math.inf), unit, 1)


def _norm(x: Value, axes: Sequence[int], p: int) -> Value:
    if p < 1:
        raise ModelError(f"p must be positive, got {p}")
    total = ops.sum_of(ops.power(ops.absolute(x), p), axes, keep=True)
    return ops.sqrt(total) if p == 2 else ops.power(total, 1 / p)
