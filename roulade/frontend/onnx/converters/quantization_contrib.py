"""The quantised operators that ONNX Runtime's tools write, of the domain com.microsoft."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Value
from ....ops.quantized import (
    LONGEST,
    block_matmul,
    block_weight,
    dequantize,
    quantize_dynamically,
    to_codes,
)
from ..partial_evaluation import array_of
from ..registry import converts
from .quantization import matmul_integer, spread
from .windows import Numbers, average_pool, global_average_pool

_LARGEST_BLOCK = 256  # A larger one is stored as several.
_IN_INT8 = 4  # The `accuracy_level` that lets the input be rounded to 8 bits.


def _quantized(x: Value, scale: Value, zero: Value | None, dtype: str) -> Value:
    return to_codes(x / scale, ops.constant(0, dtype) if zero is None else zero)


@converts("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = ops.cast(matmul_integer(a, b, a_zero, b_zero), "float32")
    y = total * (ops.widened(a_scale) * ops.widened(b_scale))
    return ops.cast(y if bias is None else y + ops.widened(bias), a_scale.dtype)


@converts("com.microsoft::DynamicQuantizeMatMul")
def dynamically_quantized_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = quantize_dynamically(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@converts("com.microsoft::QGemm")
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (ops.swap_axes(x) if swapped else x for x, swapped in ((a, transA), (b, transB)))
    total, scale = matmul_integer(a, b, a_zero, b_zero), a_scale * b_scale * alpha
    sums = ops.cast(total if c is None else total + c, "float32")
    if y_scale is None:
        return sums * scale
    return to_codes(
        sums * (scale / y_scale), ops.constant(0, a.dtype) if y_zero is None else y_zero
    )


def _binary(
    function: str,
    a: Value,
    a_scale: Value,
    a_zero: Value | None = None,
    b: Value | None = None,
    b_scale: Value | None = None,
    b_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    if b is None or b_scale is None or y_scale is None:
        raise ModelError("it needs two operands, and a scale for each and for its result")
    y = ops.apply(function, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return _quantized(y, y_scale, y_zero, a.dtype)


converts("com.microsoft::QLinearAdd")(partial(_binary, "add"))
converts("com.microsoft::QLinearMul")(partial(_binary, "mul"))


def _unary(
    function: Callable[[Value], Value],
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    if y_scale is None:
        raise ModelError("it needs a scale for its result")
    return _quantized(function(dequantize(x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


converts("com.microsoft::QLinearSigmoid")(partial(_unary, ops.sigmoid))


@converts("com.microsoft::QLinearLeakyRelu")
def quantized_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _unary(partial(ops.leaky_relu, slope=alpha), x, x_scale, x_zero, y_scale, y_zero)


@converts("com.microsoft::QLinearSoftmax")
def quantized_softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    def softmax(x: Value) -> Value:
        if opset >= 13:
            return ops.softmax(x, axis)
        rows = ops.reshape(x, (*x.shape[: ops.axis_of(axis, x.rank)], -1))
        return ops.reshape(ops.softmax(rows, -1), x.shape)

    return _unary(softmax, x, x_scale, x_zero, y_scale, y_zero)


def _on_channels(pool: Callable[[Value], Value], channels_last: int, x: Value) -> Value:
    return ops.move_axis(pool(ops.move_axis(x, -1, 1)), 1, -1) if channels_last else pool(x)


@converts("com.microsoft::QLinearGlobalAveragePool")
def quantized_global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    channels_last: int = 0,
) -> Value:
    pool = partial(_on_channels, global_average_pool, channels_last)
    return _unary(pool, x, x_scale, x_zero, y_scale, y_zero)


@converts("com.microsoft::QLinearAveragePool")
def quantized_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    pool = partial(
        average_pool,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _unary(partial(_on_channels, pool, channels_last), x, x_scale, x_zero, y_scale, y_zero)


@converts("com.microsoft::QLinearConcat")
def quantized_concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise ModelError("it needs a scale and a zero point after each tensor")
    parts = (dequantize(*triples[k : k + 3]) for k in range(0, len(triples), 3))
    return ops.concat([to_codes(x / y_scale, y_zero) for x in parts], axis)


@converts("com.microsoft::QLinearWhere")
def quantized_where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    z_scale: Value,
    z_zero: Value,
) -> Value:
    z = ops.where(condition, dequantize(x, x_scale, x_zero), dequantize(y, y_scale, y_zero))
    return to_codes(z / z_scale, z_zero)


@converts("com.microsoft::MatMulNBits")
def matmul_in_blocks(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    if (
        bits not in (2, 4, 8)
        or block_size < 16
        or block_size & block_size - 1
        or b.dtype != "uint8"
    ):
        raise UnsupportedError(
            "only 2, 4 or 8 bits in uint8 are supported, in blocks of a power of two from 16 up"
        )
    if g_idx is not None and not np.array_equal(array_of(g_idx)[:K], np.arange(K) // block_size):
        raise UnsupportedError("a g_idx that reorders the blocks is not supported")
    ops.require_equal(a.shape[-1], K, f"{a.type} cannot be multiplied by {K} rows")
    count, size = -(-K // block_size), min(block_size, _LARGEST_BLOCK)
    codes = _unpacked(array_of(b).reshape(N, count * block_size * bits // 8), bits)[:, :K]
    steps = array_of(scales).reshape(N, count).astype("float32")
    if zero_points is None:
        zeros = np.full((N, count), 1 << bits - 1, "uint8")
    elif zero_points.dtype == "uint8":
        zeros = _unpacked(array_of(zero_points).reshape(N, -(-count * bits // 8)), bits)[:, :count]
    else:
        zeros = array_of(zero_points).reshape(N, count).astype("float32")
    steps, zeros = (x.T.repeat(block_size // size, 0)[: -(-K // size)] for x in (steps, zeros))
    blocks, weight = block_weight(max(bits, 4), size, codes.T, steps, zeros, b.names)
    x = ops.view(ops.widened(a), (*a.shape[:-1], K), lambda *index: index)
    if K > LONGEST or x.dtype != "float32" or 0 in (*x.shape, N):
        y = ops.matmul(x, ops.constant(blocks.decode(array_of(weight), K), x.dtype))
    else:
        y = block_matmul(x, blocks, weight, rounds=accuracy_level == _IN_INT8)
    return ops.cast(y if bias is None else y + ops.widened(bias), a.dtype)


def _unpacked(rows: np.ndarray, bits: int) -> np.ndarray:
    """The codes of each byte, from its lowest bits up."""
    shifts = np.arange(0, 8, bits, dtype="uint8")
    return (rows[..., None] >> shifts & (1 << bits) - 1).reshape(len(rows), -1)


@converts("com.microsoft::GatherBlockQuantized")
def gather_in_blocks(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Data of uint8 holds several codes in a byte. 4-bit tensors arrive as int8."""
    axis, blocked = ops.axis_of(gather_axis, data.rank), ops.axis_of(quantize_axis, data.rank)
    is_packed = data.dtype == "uint8"
    if bits not in (2, 4, 8) or (is_packed and (axis != 0 or blocked != data.rank - 1)):
        raise UnsupportedError(
            "only 2, 4 or 8 bits are supported, and of uint8 only rows with blocks on the last axis"
        )
    if not is_packed:
        given = (
            x if x is None else spread(x, data, blocked, block_size) for x in (scales, zero_points)
        )
        codes, scale, zero = (
            x if x is None or x.rank == 0 else ops.take(x, indices, axis) for x in (data, *given)
        )
        assert codes is not None and scale is not None
        return ops.cast(dequantize(codes, scale, zero), scales.dtype)

    def rows_of(x: Value) -> Value:
        picked = ops.unsqueeze(ops.take(x, indices), -1)
        shifts = ops.constant(np.arange(0, 8, bits), "uint8")
        codes = ops.apply("shift_right", picked, shifts) & (1 << bits) - 1
        return ops.reshape(codes, (*codes.shape[:-2], x.shape[-1] * 8 // bits))

    codes, scale = rows_of(data), ops.take(scales, indices)
    zero = ops.constant(1 << bits - 1, "uint8")
    if zero_points is not None:
        zero = spread(
            ops.narrow(rows_of(zero_points), -1, 0, scale.shape[-1]), codes, -1, block_size
        )
    return ops.cast(dequantize(codes, spread(scale, codes, -1, block_size), zero), scales.dtype)
