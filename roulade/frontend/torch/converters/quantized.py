"""Rounding to integers and back, for dynamic and for fake quantisation."""

from typing import Any

import numpy as np

from .... import ops
from ....errors import UnsupportedError
from ....ir import Value
from ....ops.quantized import dequantize, to_codes
from ..registry import converts
from ..substitutes.quantized_layers import COARSE

_LEAST_SCALE = 6.1e-5  # FBGEMM's, so that a scale is a normal number in float16.


@converts(COARSE)
def coarse(x: Value, steps: int) -> Value:
    """Rounds to so many steps over the range of `x` and 0, as FBGEMM does."""
    axes = range(x.rank)
    low = ops.cast(ops.minimum(ops.min_of(x, axes), 0), "float64")
    span = ops.cast(ops.maximum(ops.max_of(x, axes), 0), "float64") - low
    step = ops.where(ops.equal(span, 0), 0.1, span / steps)
    zero = to_codes(-low / step, ops.constant(0, "uint8"))
    scale = ops.cast(ops.maximum(step, _LEAST_SCALE), x.dtype)
    return dequantize(to_codes(x * (1 / scale), zero), scale, zero)


@converts("fake_quantize_per_tensor_affine", "fake_quantize_per_tensor_affine.tensor_qparams")
def fake_quantize(x: Value, scale: Any, zero: Any, low: int, high: int) -> Value:
    scale, zero = (ops.cast(ops.as_value(y, "float32"), "float32") for y in (scale, zero))
    if scale.count == 1:
        scale, zero = ops.reshape(scale, ()), ops.reshape(zero, ())
    steps = ops.apply("round", ops.cast(x, "float32") * (1 / scale)) + zero
    codes = ops.clamp(ops.where(ops.is_nan(steps), low, steps), low, high)
    whole = ops.known(zero)
    for dtype in "uint8", "int8":  # Then a matmul can read them as integers.
        fits = np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
        if fits and whole is not None and (whole == np.rint(whole)).all():
            codes = ops.cast(ops.cast(codes, dtype), "float32")
            break
    return ops.cast((codes - zero) * scale, x.dtype)


@converts("fake_quantize_per_channel_affine")
def fake_quantize_channels(
    x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> Value:
    if ops.is_float(zero.dtype):
        raise UnsupportedError("zero points that are floats are not supported")
    shape = scale.count, *(1,) * (x.rank - 1 - ops.axis_of(axis, x.rank))
    return fake_quantize(x, ops.reshape(scale, shape), ops.reshape(zero, shape), low, high)
