"""Convolution and pooling, over one to three axes, with or without a batch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .... import ops
from ....ir import Size, Value
from ....ir.sizes import ceildiv
from ..registry import converts

Sizes = Sequence[Size]


def window_of(
    rank: int,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sequence[int],
    ceil: bool = False,
) -> ops.Window:
    """One number stands for all axes, and no stride for the window's size."""
    size, stride, padding = (_each(x, rank) for x in (size, stride or size, padding))
    gaps = list(dilation) * (rank if len(dilation) == 1 else 1)
    return ops.Window(size, stride, [(n, n) for n in padding], gaps, ceil)


@converts("convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    rank = weight.rank - 2
    margins = [0] if isinstance(padding, str) else padding
    window = window_of(rank, weight.shape[2:], stride, margins, dilation)
    if padding == "same":
        spans = [(n - 1) * gap for n, gap in zip(window.size, window.dilation, strict=True)]
        window = replace(window, padding=[(span // 2, span - span // 2) for span in spans])
    if transposed:
        ends = zip(window.padding, _each(output_padding, rank), strict=True)
        window = replace(window, padding=[(a, b - extra) for (a, b), extra in ends])
    function = ops.conv_transpose if transposed else ops.conv
    return _like(x, function(_batched(x, rank), weight, bias, window, groups))


@converts(*(f"conv{rank}d{overload}" for rank in (1, 2, 3) for overload in ("", ".padding")))
def conv(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sequence[int],
    groups: int,
) -> Value:
    return convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


@converts("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sequence[int],
) -> Value:
    return convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def max_pool(
    rank: int, x: Value, size: Sizes, stride: Sizes, padding: Sizes, gaps: list[int], ceil: bool
) -> Value:
    window = window_of(rank, size, stride, padding, gaps, ceil)
    return _like(x, ops.max_pool(_batched(x, rank), window))


def max_pool_with_indices(
    rank: int, x: Value, size: Sizes, stride: Sizes, padding: Sizes, gaps: list[int], ceil: bool
) -> list[Value]:
    window, batch = window_of(rank, size, stride, padding, gaps, ceil), _batched(x, rank)
    places = ops.max_pool_places(batch, _places(batch), window)
    return [_like(x, y) for y in (ops.max_pool(batch, window), places)]


def average_pool(
    rank: int,
    x: Value,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    window, batch = window_of(rank, size, stride, padding, [1], ceil), _batched(x, rank)
    if divisor is None:
        return _like(x, ops.average_pool(batch, window, count_padding))
    return _like(x, ops.cast(ops.sum_pool(ops.widened(batch), window) / divisor, x.dtype))


def adaptive_average_pool(rank: int, x: Value, shape: Sizes) -> Value:
    shape = _each(shape, rank)
    if all(n == 1 for n in shape):
        return ops.mean(x, range(-rank, 0), keep=True)
    y = ops.widened(x)
    for axis, count in zip(range(x.rank - rank, x.rank), shape, strict=True):
        places, inside = _bins(x.shape[axis], count)
        inside = ops.reshape(inside, inside.shape + (1,) * (x.rank - axis - 1))
        total = ops.sum_of(ops.where(inside, ops.take(y, places, axis), 0), axis + 1)
        y = total / ops.sum_of(ops.cast(inside, y.dtype), 1)
    return ops.cast(y, x.dtype)


def adaptive_max_pool(rank: int, x: Value, shape: Sizes) -> list[Value]:
    taps = _batched(x, rank)
    places = _places(taps)
    for k, count in reversed(list(enumerate(_each(shape, rank)))):
        bins, _ = _bins(taps.shape[k + 2], count)
        taps, places = (ops.take(v, bins, k + 2) for v in (taps, places))
    axes = range(3, taps.rank, 2)
    return [_like(x, y) for y in (ops.max_of(taps, axes), ops.place_of_max(taps, places, axes))]


for _rank in 1, 2, 3:
    converts(f"max_pool{_rank}d")(partial(max_pool, _rank))
    converts(f"max_pool{_rank}d_with_indices")(partial(max_pool_with_indices, _rank))
    converts(f"avg_pool{_rank}d")(partial(average_pool, _rank))
    converts(f"adaptive_avg_pool{_rank}d")(partial(adaptive_average_pool, _rank))
    converts(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))
for _rank in 2, 3:
    converts(f"_adaptive_avg_pool{_rank}d")(partial(adaptive_average_pool, _rank))


@converts("col2im")
def col2im(
    x: Value, shape: Sizes, size: Sizes, dilation: list[int], padding: Sizes, stride: Sizes
) -> Value:
    return ops.add_patches(x, window_of(2, size, stride, padding, dilation), shape)


def _each(sizes: Sizes, rank: int) -> list[Size]:
    return list(sizes) * (rank if len(sizes) == 1 else 1)


def _batched(x: Value, rank: int) -> Value:
    return x if x.rank == rank + 2 else ops.unsqueeze(x, 0)


def _like(x: Value, y: Value) -> Value:
    return y if y.rank == x.rank else ops.squeeze(y, 0)


def _places(x: Value) -> Value:
    """Each element's place in its channel."""
    return ops.numbered((1, 1, *x.shape[2:]))


def _bins(extent: Size, count: Size) -> tuple[Value, Value]:
    """The places of each adaptive window, filled up with its last, and which are its own."""
    width = extent // count if extent % count == 0 else ceildiv(extent, count) + 1
    k = ops.unsqueeze(ops.arange(count), 1)
    places, end = k * extent / count + ops.arange(width), ((k + 1) * extent + (count - 1)) / count
    return ops.minimum(places, end - 1), places < end
