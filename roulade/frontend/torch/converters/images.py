"""Resizing, and sampling at a grid."""

from collections.abc import Sequence
from functools import partial

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ....ops import resampling
from ....ops.resampling import Filter
from ..registry import converts
from ..scalars import as_size, as_tensor, calculate

Factors = Sequence[float] | None


def nearest(shift: float, x: Value, shape: Sequence[Size] | None, factors: Factors) -> Value:
    """PyTorch finds the source in float32, and which way a tie falls depends on that."""
    for axis, count in enumerate(_resized(x, shape, factors), 2):
        extent, factor = x.shape[axis], factors[axis - 2] if factors else None
        times = count // extent
        if isinstance(times, int) and times * extent == count and factor in (None, times):
            x = _repeated(x, axis, times)
            continue
        step = as_tensor(1 / factor, "float32") if factor else as_tensor(extent, "float32") / count
        places = ops.cast((ops.arange(count, 0, "float32") + shift) * step, "int64")
        x = ops.take(x, ops.minimum(places, extent - 1), axis)
    return x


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


converts(*(f"upsample_nearest{rank}d.vec" for rank in (1, 2, 3)))(partial(nearest, 0.0))
converts(*(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)))(partial(nearest, 0.5))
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
