"""Quantised tensors. Matmuls are written in int32, and `simplify.quantized` narrows them."""

from .... import ops
from ....ir import Value
from ....ir.sizes import ceildiv
from ....ops.quantized import centred, quantize_dynamically, to_codes
from ..registry import converts
from ..tensors import dtype_of
from .windows import Numbers, conv

converts("DynamicQuantizeLinear")(quantize_dynamically)


@converts("QuantizeLinear")
@converts("com.microsoft::QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # Concerns only 8-bit floats.
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else "uint8"
    zero = ops.constant(0, dtype) if zero_point is None else zero_point
    real = dtype_of(precision) if precision else scale.dtype
    real = real if ops.is_float(real) else "float32"
    steps = ops.cast(x, real) / ops.cast(spread(scale, x, axis, block_size), real)
    return to_codes(steps, spread(zero, x, axis, block_size))


@converts("DequantizeLinear")
@converts("com.microsoft::DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    zero = None if zero_point is None else spread(zero_point, x, axis, block_size)
    step = ops.widened(spread(scale, x, axis, block_size))
    y = ops.cast(centred(x, zero), step.dtype) * step
    return ops.cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@converts("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return ops.matmul(centred(a, None if a_zero is None else _per_row(a_zero)), centred(b, b_zero))


@converts("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    a_scale, b_scale, y_scale = map(ops.widened, (a_scale, b_scale, y_scale))
    total = ops.cast(matmul_integer(a, b, a_zero, b_zero), a_scale.dtype)
    return to_codes(total * (_per_row(a_scale) * b_scale / y_scale), y_zero)


@converts("ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    return conv(
        centred(x, x_zero),
        centred(w, None if w_zero is None else spread(w_zero, w, 0)),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


@converts("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    total = conv(
        centred(x, x_zero),
        centred(w, spread(w_zero, w, 0)),
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    scale = spread(x_scale * w_scale / y_scale, total, 1)
    return to_codes(ops.cast(total, scale.dtype) * scale, y_zero)


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, in a shape that broadcasts against `x`."""
    if parameter.count == 1:
        return ops.reshape(parameter, ())
    axis = ops.axis_of(axis, x.rank)
    if not block_size:
        return ops.reshape(parameter, (x.shape[axis], *[1] * (x.rank - axis - 1)))
    blocks = (*x.shape[:axis], ceildiv(x.shape[axis], block_size), *x.shape[axis + 1 :])
    return ops.view(
        ops.broadcast_to(parameter, blocks),
        x.shape,
        lambda *i: (*i[:axis], i[axis] // block_size, *i[axis + 1 :]),
    )


def _per_row(parameter: Value) -> Value:
    is_vector = parameter.rank == 1 and parameter.count != 1
    return ops.unsqueeze(parameter, 1) if is_vector else parameter
