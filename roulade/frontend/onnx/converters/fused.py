"""The fused operators that ONNX Runtime's optimiser saves, as composites of ours."""

from collections.abc import Sequence

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Value
from ....ops.quantized import centred, dequantize
from ..registry import converts, one_of
from .activations import FUSED
from .algebra import gemm
from .layers import layer_normalization
from .windows import Numbers, conv

converts("ai.onnx::LayerNormalization")(layer_normalization)


def _activated(x: Value, name: str, *given: float) -> Value:
    function, defaults = one_of("activation", name or "Identity", **FUSED)
    if len(given) < (count := len(defaults)):
        raise ModelError(f"the activation {name} needs {count} parameters, got {len(given)}")
    return function(x, *given[:count])


@converts("com.microsoft::FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    y = conv(
        x,
        w,
        b,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _activated(y if z is None else y + z, activation, *activation_params)


@converts("com.microsoft::FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(
        y, activation, *(x for x in (activation_alpha, activation_beta) if x is not None)
    )


@converts("com.microsoft::FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, swapped: int, rows_first: int) -> Value:
        x = ops.move_axis(x, 0, -2) if rows_first else x
        return ops.swap_axes(x) if swapped and x.rank > 1 else x

    y = ops.matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


@converts("com.microsoft::Gelu")
@converts("com.microsoft::BiasGelu")
def biased_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(x if bias is None else x + bias)


@converts("com.microsoft::FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(x if bias is None else x + bias, approximate=True)


@converts("com.microsoft::QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(x * alpha)


@converts("ai.onnx::SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = ops.rms_norm(x, range(ops.axis_of(axis, x.rank), x.rank), scale, epsilon)
    return ops.cast(y, scale.dtype)


def _skipped(x: Value, skip: Value, bias: Value | None, outputs: list[str]) -> Value:
    if any(outputs[1:3]):
        raise UnsupportedError("its mean and its inverse deviation are only for training")
    return x + skip if bias is None else x + skip + bias


@converts("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: list[str],
) -> tuple[Value | None, ...]:
    total = _skipped(x, skip, bias, outputs)
    return ops.layer_norm(total, [-1], gamma, beta, epsilon), None, None, total


@converts("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: list[str],
) -> tuple[Value | None, ...]:
    total = _skipped(x, skip, bias, outputs)
    return ops.rms_norm(total, [-1], gamma, epsilon), None, None, total


@converts("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    ids: Value,
    segments: Value | None = None,
    word_table: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,  # Concerns only GPUs.
) -> tuple[Value, Value, Value]:
    if (
        word_table is None
        or position_table is None
        or (segments is None) != (segment_table is None)
    ):
        raise ModelError("it needs tables of words and of positions, and one for its segments")
    places = ops.arange(ids.shape[1]) if positions is None else positions
    total = ops.take(word_table, ids, wrap=False) + ops.take(position_table, places, wrap=False)
    if segments is not None and segment_table is not None:
        total += ops.take(segment_table, segments, wrap=False)
    lengths = ops.full(ids.shape[:1], 0, "int32")
    if mask is not None:
        lengths = ops.sum_of(ops.cast(ops.equal(mask, 1), "int32"), -1)
    return ops.layer_norm(total, [-1], gamma, beta, epsilon), lengths, total


@converts("com.microsoft::QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Value,
    segments: Value | None = None,
    word_table: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    word_scale: Value | None = None,
    position_scale: Value | None = None,
    segment_scale: Value | None = None,
    gamma_scale: Value | None = None,
    beta_scale: Value | None = None,
    word_zero: Value | None = None,
    position_zero: Value | None = None,
    segment_zero: Value | None = None,
    gamma_zero: Value | None = None,
    beta_zero: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    tensors = word_table, position_table, segment_table, gamma, beta
    scales = word_scale, position_scale, segment_scale, gamma_scale, beta_scale
    zeros = word_zero, position_zero, segment_zero, gamma_zero, beta_zero
    words, places, kinds, gain, shift = (
        None if x is None or scale is None else dequantize(x, scale, zero)
        for x, scale, zero in zip(tensors, scales, zeros, strict=True)
    )
    wide = words, places, kinds, gain, shift
    return embed_layer_norm(ids, segments, *wide, mask, epsilon=epsilon)[:2]


def _attended(
    parts: Sequence[Value],
    heads: int,
    mask: Value | None,
    bias: Value | None,
    causal: int,
    scale: float,
    penalty: float,
) -> Value:
    """The query, key and value are [batch, length, heads * size]."""
    if any(x.rank != 3 for x in parts):
        raise UnsupportedError("only a query, a key and a value of rank 3 are supported")
    q, k, v = (ops.swap_axes(ops.reshape(x, (*x.shape[:2], heads, -1)), 1, 2) for x in parts)
    if causal:
        ops.require_equal(q.shape[2], k.shape[2], "causal attention needs as many keys as queries")
    if mask is not None:
        if mask.rank == 1:
            ops.require_equal(mask.count, q.shape[0], "a mask of rank 1 must hold only lengths")
            seen = ops.arange(k.shape[2], dtype=mask.dtype) < ops.reshape(
                mask, (mask.count, 1, 1, 1)
            )
        elif mask.rank in (2, 3):
            seen = ops.unsqueeze(mask > 0, range(1, 5 - mask.rank))
        else:
            raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
        hidden = ops.where(seen, ops.as_value(0, q.dtype), penalty)
        bias = hidden if bias is None else bias + hidden
    y = ops.swap_axes(ops.attention(q, k, v, bias, bool(causal), scale or None), 1, 2)
    return ops.reshape(y, (*y.shape[:2], parts[2].shape[2]))


def _without_past(past: Value | None, outputs: list[str]) -> None:
    if past is not None or any(outputs[1:]):
        raise UnsupportedError("its past and present keys and values are not supported")


@converts("com.microsoft::Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Numbers = None,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: list[str],
) -> Value:
    _without_past(past, outputs)
    parts = ops.split(ops.linear(x, ops.swap_axes(weights), bias), -1, qkv_hidden_sizes or 3)
    return _attended(
        parts, num_heads, mask, attention_bias, unidirectional, scale, mask_filter_value
    )


@converts("com.microsoft::QAttention")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: list[str],
) -> Value:
    _without_past(past, outputs)
    total = ops.cast(ops.matmul(centred(x, x_zero), centred(weights, weight_zero)), bias.dtype)
    parts = ops.split(total * (x_scale * weight_scale) + bias, -1, 3)
    return _attended(parts, num_heads, mask, None, unidirectional, scale, mask_filter_value)


@converts("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: list[str],
) -> Value:
    _without_past(past, outputs)
    parts = [query, key, value]
    if bias is not None and key.rank == 3:
        biases = ops.split(bias, 0, [x.shape[-1] for x in parts])
        parts = [x + own for x, own in zip(parts, biases, strict=True)]
    return _attended(
        parts, num_heads, mask, attention_bias, unidirectional, scale, mask_filter_value
    )
