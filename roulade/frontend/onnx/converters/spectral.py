"""Fourier transforms, and the filters that follow them."""

import math

import numpy as np

from .... import ops
from ....errors import ModelError
from ....ir import Size, Value
from ..registry import Count, Float, Int, converts
from ..tensors import dtype_of


@converts("DFT", before=20)
def dft_by_attribute(
    x: Value, length: Count | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@converts("DFT", since=20)
def dft(
    x: Value, length: Count | None = None, axis: Int = -2, *, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = ops.axis_of(axis, x.rank)
    if axis == x.rank - 1 or x.shape[-1] not in (1, 2):
        raise ModelError(f"the last axis of {x.type} must hold real and imaginary parts alone")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    parts = [ops.select(ops.widened(x), -1, k) for k in range(2 if x.shape[-1] == 2 else 1)]
    y = ops.stack(ops.dft(parts, axis, length, bool(inverse), bool(onesided)), -1)
    return ops.cast(y / length if inverse else y, x.dtype)


@converts("STFT")
def stft(
    signal: Value,
    step: Count,
    window: Value | None = None,
    length: Count | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.rank == 2:  # PyTorch exports a real signal without its last axis.
        signal = ops.unsqueeze(signal, 2)
    batch, samples, parts = signal.shape
    width: Size = length or (samples if window is None else window.count)
    ((count, _),) = ops.Window([width], [step], [(0, 0)], [1]).steps([samples])
    frames = ops.view(signal, (batch, count, width, parts), lambda b, t, i, c: (b, t * step + i, c))
    frames = ops.widened(frames)
    if window is not None:
        frames = frames * ops.reshape(ops.widened(window), (width, 1))
    return ops.cast(dft(frames, onesided=onesided), signal.dtype)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    bands: Int, length: Int, rate: Int, low: Float, high: Float, *, output_datatype: int = 1
) -> Value:
    """A triangle for each band, whose corners lie on whole bins."""
    first, last = (2595 * math.log10(1 + hertz / 700) for hertz in (low, high))
    hertz = 700 * (10 ** (np.linspace(first, last, bands + 2, endpoint=False) / 2595) - 1)
    corners = (length + 1) * hertz // rate
    left, top, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)
    rising = (bins[:, None] - left) / np.maximum(top - left, 1)
    falling = (right - bins[:, None]) / np.maximum(right - top, 1)
    weights = np.where(bins[:, None] == top, 1, np.minimum(rising, falling).clip(0))
    return ops.constant(weights, dtype_of(output_datatype))
