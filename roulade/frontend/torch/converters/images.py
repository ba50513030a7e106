"""Resizing, and sampling at a grid."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch._prims_common import is_channels_last_contiguous_or_false
from torch.fx import Node

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ....ops import resampling
from ....ops.resampling import Filter
from ..registry import converts
from ..scalars import as_size, as_tensor, calculate

Factors = Sequence[float] | None


def nearest(
    exact: bool, x: Value, shape: Sequence[Size] | None, factors: Factors, *, node: Node
) -> Value:
    """PyTorch has two kernels, which round differently. The layout and the sizes choose one."""
    shape = _resized(x, shape, factors)
    by_pixel = _copies_whole_pixels(node.all_input_nodes[0].meta["val"], shape)
    for axis, count in enumerate(shape, 2):
        extent, factor = x.shape[axis], factors[axis - 2] if factors else None
        times = count // extent
        whole = times * extent == count and factor in (None, times)
        if whole and isinstance(times, int) and np.float32(1 / times) * times == 1:  # Not for 41.
            x = _repeated(x, axis, times)
            continue
        places = ops.where(
            by_pixel,
            _sources_by_pixel(exact, extent, count, factor),
            _sources_by_axis(exact, extent, count, factor, x.dtype),
        )
        x = ops.take(x, ops.minimum(places, extent - 1), axis)
    return x


def _copies_whole_pixels(traced: torch.Tensor, shape: Sequence[Size]) -> Value:
    channels = traced.shape[1]
    if isinstance(channels, int) and channels > 3 and is_channels_last_contiguous_or_false(traced):
        return ops.constant(True)
    return ops.as_value(sum(shape), "int64") <= 128 if len(shape) == 2 else ops.constant(False)


def _sources_by_pixel(exact: bool, extent: Size, count: Size, factor: float | None) -> Value:
    step = _step(extent, count, factor, "float32")
    places = ops.cast((ops.arange(count, 0, "float32") + 0.5 * exact) * step, "int64")
    if not exact:  # An axis that keeps or doubles its extent does so whatever the factor.
        for times in 1, 2:
            fits = ops.equal(ops.as_value(count - times * extent, "int64"), 0)
            places = ops.where(fits, ops.arange(count) / times, places)
    return places


def _sources_by_axis(
    exact: bool, extent: Size, count: Size, factor: float | None, dtype: str
) -> Value:
    real = "float64" if dtype == "float64" else "float32"
    step = ops.cast(_step(extent, count, factor, real), "float64")
    at = (ops.arange(count, 0, "float64") + 0.5 * exact) * step
    if exact:  # A fused multiply-add, which rounds once, takes the half off. It is then put back.
        at = ops.relu(ops.cast(at - 0.5, real)) + 0.5
    return ops.cast(ops.cast(at, "float32"), "int64")


def _step(extent: Size, count: Size, factor: float | None, dtype: str) -> Value:
    return as_tensor(1 / factor, dtype) if factor else as_tensor(extent, dtype) / count


def interpolate(
    filter: Filter, x: Value, shape: Sequence[Size] | None, align_corners: bool, factors: Factors
) -> Value:
    if not ops.is_float(x.dtype) or (filter.antialias and align_corners):
        raise UnsupportedError(
            "only floats are interpolated, and not with both antialias and align_corners"
        )
    transform = "align_corners" if align_corners else "half_pixel"
    shape, scales = _resized(x, shape, factors), None
    if factors and not align_corners:
        # A linear filter leaves an axis alone if its extent stays, whatever the factor.
        same = [n == m and filter == Filter() for n, m in zip(shape, x.shape[2:], strict=True)]
        scales = [None if kept else factor for kept, factor in zip(same, factors, strict=True)]
    return resampling.resize(x, shape, filter, transform, scales)


converts(*(f"upsample_nearest{rank}d.vec" for rank in (1, 2, 3)))(partial(nearest, False))
converts(*(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)))(partial(nearest, True))
for _name, _filter in {
    "upsample_linear1d": Filter(),
    "upsample_bilinear2d": Filter(),
    "upsample_trilinear3d": Filter(),
    "upsample_bicubic2d": Filter("cubic"),
    "_upsample_bilinear2d_aa": Filter(antialias=True, exclude_outside=True),
    "_upsample_bicubic2d_aa": Filter("cubic", cubic=-0.5, antialias=True, exclude_outside=True),
}.items():
    converts(f"{_name}.vec")(partial(interpolate, _filter))


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return resampling.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


def _resized(x: Value, shape: Sequence[Size] | None, factors: Factors) -> Sequence[Size]:
    if shape is not None or factors is None:
        return shape or ()
    scaled = (calculate("mul", n, factor) for n, factor in zip(x.shape[2:], factors, strict=True))
    return [as_size(calculate("floor", extent)) for extent in scaled]


def _repeated(x: Value, axis: int, times: int) -> Value:
    shape = (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])
    return ops.view(x, shape, lambda *i: (*i[:axis], i[axis] // times, *i[axis + 1 :]))
