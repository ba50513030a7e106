"""Operators that were experimental until opset 9, and that the exporters of the time wrote."""

from collections.abc import Sequence
from functools import partial

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ..registry import EXPERIMENTAL, Ints, Sizes, converts
from ..tensors import dtype_of
from .layout import slice_

experimental = partial(converts, since=EXPERIMENTAL.start, before=EXPERIMENTAL.stop)


@experimental("ConstantFill")
def constant_fill(
    extents: Sizes | None = None,
    *,
    dtype: int = 1,
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
    shape: Sequence[int] = (),
    value: float = 0.0,
) -> Value:
    if (extents is not None) != bool(input_as_shape):
        raise UnsupportedError("only a shape is supported as its input, with input_as_shape=1")
    whole: list[Size] = [*(shape if extents is None else extents), *extra_shape]
    for extent in whole:
        ops.require(0, extent, f"{whole} must have no negative extent")
    return ops.full(whole, value, dtype_of(dtype))


@experimental("DynamicSlice")
def dynamic_slice(data: Value, starts: Value, ends: Value, axes: Ints | None = None) -> Value:
    return slice_(data, starts, ends, axes)


@experimental("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.narrow(ops.narrow(x, 2, top, height), 3, left, width)


@experimental("ImageScaler")
def image_scaler(x: Value, *, bias: Sequence[float] = (0.0,), scale: float = 1.0) -> Value:
    return x * scale + ops.per_channel(ops.constant(bias, x.dtype), x)


@experimental("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@experimental("Scale")
def scale_(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@experimental("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.tanh(x * beta) * alpha


@experimental("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.softplus(x * beta) * alpha


@experimental("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)
