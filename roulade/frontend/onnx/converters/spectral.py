"""Fourier transforms, as matmuls: their time grows with the square of a frame's length."""

import math

import numpy as np

from .... import ops
from ....errors import ModelError
from ....ir import Size, Value
from ....ir.sizes import minimum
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
    signal = ops.widened(ops.move_axis(x, axis, -2))
    from_half = bool(inverse and onesided)
    if length is None:
        length = 2 * (x.shape[axis] - 1) if from_half else x.shape[axis]
    ops.require(1, length, f"{length} is not the length of a transform")
    half = length // 2 + 1
    used = minimum(x.shape[axis], half if from_half else length)
    n = ops.unsqueeze(ops.arange(used), 1)
    turns = ops.fmod(n * ops.arange(half if onesided and not inverse else length), length)
    angles = ops.cast(turns, "float64") * (2 * math.pi if inverse else -2 * math.pi) / length
    cos, sin = ops.apply("cos", angles), ops.apply("sin", angles)
    # From [n, parts of the input] to [k, parts of the result].
    matrix = ops.stack([ops.stack([cos, sin], -1), ops.stack([-sin, cos], -1)], 1)
    if from_half:  # Every bin but the first and the middle one stands for its mirror image too.
        copies = 1 + ops.cast((n > 0) & (n * 2 < length), "float64")
        matrix = ops.narrow(matrix, -1, 0, 1) * ops.unsqueeze(copies, (2, 3))
    matrix = ops.narrow(matrix / length if inverse else matrix, 1, 0, x.shape[-1])
    columns = ops.reshape(ops.cast(matrix, signal.dtype), (*matrix.shape[:2], -1))
    y = ops.contract(ops.narrow(signal, -2, 0, used), columns)
    y = ops.reshape(y, (*y.shape[:-1], *matrix.shape[2:]))
    return ops.cast(ops.move_axis(y, -2, axis), x.dtype)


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
