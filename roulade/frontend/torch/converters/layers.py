"""Matmuls, activations, normalisation and attention."""

from collections.abc import Sequence

import numpy as np

from .... import ops
from ....ir import Size, Value
from ..registry import converts
from ..scalars import Operand, as_tensor
from ..substitutes.attention import ATTENTION
from .arithmetic import scaled


@converts("linear")
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    return ops.linear(x, weight, bias)


@converts("matmul", "mm", "bmm", "mv", "dot", "vdot")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@converts("addmm", "baddbmm", "addmv")
def addmm(bias: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    y = scaled(ops.matmul(ops.widened(a), ops.widened(b)), alpha)
    # With a beta of 0, a NaN in the bias does not count.
    return ops.cast(y if beta == 0 else y + scaled(ops.widened(bias), beta), a.dtype)


@converts("bilinear")
def bilinear(a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    pairs = ops.unsqueeze(ops.widened(a), -1) * ops.unsqueeze(ops.widened(b), -2)
    y = ops.contract(pairs, ops.move_axis(ops.widened(weight), 0, -1))
    return ops.cast(y if bias is None else y + ops.widened(bias), a.dtype)


@converts("relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@converts("relu6")
def relu6(x: Value) -> Value:
    return ops.clamp(x, 0, 6)


@converts("leaky_relu")
def leaky_relu(x: Value, slope: Operand) -> Value:
    wide = ops.widened(x)
    return ops.cast(ops.leaky_relu(wide, as_tensor(slope, wide.dtype)), x.dtype)


@converts("elu")
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return ops.elu(x, alpha, scale, input_scale)


@converts("gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    return ops.gelu(x, approximate == "tanh")


@converts("silu")
def silu(x: Value) -> Value:
    return ops.silu(x)


@converts("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return ops.hard_sigmoid(x)


@converts("softmax.int", "_softmax")
def softmax(x: Value, dim: int, half_to_float: bool = False, *, dtype: str) -> Value:
    return ops.reshape(ops.softmax(at_least_1d(ops.cast(x, dtype)), dim), x.shape)


@converts("log_softmax.int", "_log_softmax")
def log_softmax(x: Value, dim: int, half_to_float: bool = False, *, dtype: str) -> Value:
    return ops.reshape(ops.log_softmax(at_least_1d(ops.cast(x, dtype)), dim), x.shape)


@converts("layer_norm")
def layer_norm(
    x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> Value:
    return ops.layer_norm(x, range(-len(shape), 0), weight, bias, eps)


@converts("native_layer_norm")
def native_layer_norm(
    x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    statistics = _statistics(x, range(-len(shape), 0), eps)
    return [layer_norm(x, shape, weight, bias, eps), *statistics]


@converts("rms_norm")
def rms_norm(x: Value, shape: Sequence[Size], weight: Value | None, eps: float | None) -> Value:
    eps = float(np.finfo(ops.widened(x).dtype).eps) if eps is None else eps
    return ops.rms_norm(x, range(-len(shape), 0), weight, eps)


@converts("group_norm")
def group_norm(
    x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    return ops.group_norm(x, groups, weight, bias, eps)


@converts("native_group_norm")
def native_group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> list[Value]:
    statistics = _statistics(ops.reshape(x, (batch, groups, channels // groups * area)), [2], eps)
    return [group_norm(x, groups, weight, bias, eps), *(ops.squeeze(v, 2) for v in statistics)]


@converts("batch_norm")
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Value:
    if training or mean is None or variance is None:
        moments = ops.moments(ops.widened(x), [0, *range(2, x.rank)])
        mean, variance = (ops.reshape(v, (x.shape[1],)) for v in moments)
    return ops.batch_norm(x, mean, variance, weight, bias, eps)


@converts("_native_batch_norm_legit", "native_batch_norm")
def native_batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    return [batch_norm(x, weight, bias, mean, variance, training, momentum, eps)]


@converts("_native_batch_norm_legit_no_training")
def batch_norm_by_running_statistics(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> list[Value]:
    return [ops.batch_norm(x, mean, variance, weight, bias, eps)]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_by_own_statistics(
    x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> list[Value]:
    return [batch_norm(x, weight, bias, None, None, training, momentum, eps)]


@converts("scaled_dot_product_attention", ATTENTION)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: Operand | None,
    enable_gqa: bool,
) -> Value:
    if enable_gqa:
        key, value = (_shared_heads(x, query.shape[-3]) for x in (key, value))
    if scale is not None and not isinstance(scale, int | float):
        query, scale = query * as_tensor(scale, query.dtype), 1.0
    return ops.attention(query, key, value, mask, causal, scale)


def at_least_1d(x: Value) -> Value:
    """PyTorch lets axis 0 or -1 of a scalar be named."""
    return x if x.rank else ops.unsqueeze(x, 0)


def _statistics(x: Value, axes: Sequence[int], eps: float) -> list[Value]:
    mean, variance = ops.moments(ops.widened(x), axes)
    return [ops.cast(v, x.dtype) for v in (mean, 1 / ops.sqrt(variance + eps))]


def _shared_heads(x: Value, heads: Size) -> Value:
    shape, each = (*x.shape[:-3], heads, *x.shape[-2:]), heads // x.shape[-3]
    ops.require_equal(each * x.shape[-3], heads, f"{heads} heads cannot share those of {x.type}")
    return ops.view(x, shape, lambda *i: (*i[:-3], i[-3] // each, *i[-2:]))
