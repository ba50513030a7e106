"""Resizing and grid sampling."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Size, Value
from ....ir import sizes as sz
from ....ops.resampling import Filter, by_whole_factor, coordinates, grid_sample, resample
from ..partial_evaluation import decide, measured
from ..registry import Floats, Sizes, converts, one_of

_MODES = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_OLD_MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
# For each axis its new extent, and its scale unless that follows from the extents.
Plan: TypeAlias = list[tuple[Size, float | None]]


@converts("Upsample", before=10)
@converts("Resize", before=11)
def upsample(x: Value, scales: Floats, *, mode: str = "nearest") -> Value:
    mode = one_of("mode", mode, nearest="nearest", linear="linear", bilinear="linear")
    plan = _plan(list(x.shape), scales, None, "stretch")
    y = x
    for axis, (count, _) in enumerate(plan):
        if (scale := scales[axis]) != 1:
            filter = Filter(mode, "ceil" if scale < 1 else "floor")
            at = coordinates(x.shape[axis], count, "asymmetric", scale, filter.dtype)
            y = _resample(y, axis, _unless_same(at, filter, x.shape, plan), filter, scale)
    return y


@converts("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Floats | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    chosen = ops.axes_of(axes or range(x.rank), x.rank)
    extents, transform = [x.shape[axis] for axis in chosen], coordinate_transformation_mode
    plan = _plan(extents, scales, sizes, keep_aspect_ratio_policy)
    mode = one_of("mode", mode, **_MODES)
    filter = Filter(mode, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    y, masks = x if mode == "nearest" else ops.widened(x), []
    for k, (axis, extent, (count, scale)) in enumerate(zip(chosen, extents, plan, strict=True)):
        if transform == "tf_crop_and_resize":
            at = _cropped(roi, k, len(chosen), extent, count, filter.dtype)
            inside = (at >= 0) & (at <= extent - 1)
            masks.append(ops.reshape(inside, (count, *[1] * (x.rank - axis - 1))))
        elif count == extent and scale in (None, 1):
            continue
        elif (larger := by_whole_factor(y, axis, count, filter, transform, scale)) is not None:
            y = larger
            continue
        else:
            at = coordinates(extent, count, transform, scale, filter.dtype)
            at = _unless_same(at, filter, extents, plan)
        y = _resample(y, axis, at, filter, scale)
    for inside in masks:
        y = ops.where(inside, y, ops.cast(ops.constant(extrapolation_value), y.dtype))
    return ops.cast(y, x.dtype)


@converts("GridSample")
def sample_grid(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    mode = one_of("mode", mode, **_MODES | _OLD_MODES)
    _check_interpolable(x, mode)
    return grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _plan(
    extents: list[Size], scales: list[float] | None, sizes: list[Size] | None, policy: str
) -> Plan:
    if bool(scales) == bool(sizes):
        raise ModelError("it needs either scales or sizes")
    _check_count("scales" if scales else "sizes", scales or sizes or [], len(extents))
    if scales:
        return [(_scaled(n, scale), scale) for n, scale in zip(extents, scales, strict=True)]
    assert sizes
    for size in sizes:
        ops.require(0, size, f"{sizes} is not a shape")
    common = one_of(
        "keep_aspect_ratio_policy", policy, stretch=None, not_larger=min, not_smaller=max
    )
    if common is None:
        return [(size, None) for size in sizes]
    old, new = ([decide(n, "the aspect ratio") for n in shape] for shape in (extents, sizes))
    scale = common(b / a for a, b in zip(old, new, strict=True))
    return [(math.floor(float(np.float32(scale) * n) + 0.5), scale) for n in old]


def _unless_same(at: Value, filter: Filter, extents: Sequence[Size], plan: Plan) -> Value:
    """ONNX Runtime copies a tensor whose shape stays as it is, whatever the scales."""
    changes = [
        (count - extent, scale) for extent, (count, scale) in zip(extents, plan, strict=True)
    ]
    if filter.mode != "nearest" or not any(scale and 1 < scale < 2 for _, scale in changes):
        return at
    distance = sum(sz.maximum(change, -change) for change, _ in changes)
    return ops.where(ops.as_value(distance, "int64") > 0, at, ops.arange(at.count, dtype=at.dtype))


def _scaled(extent: Size, scale: float) -> Size:
    """`extent * scale` in float32, rounded down."""
    if not 0 < scale < math.inf:
        raise ModelError(f"a scale must be positive, got {scale}")
    # A scale that was rounded up from a simple fraction gives what the fraction gives.
    simple = Fraction(scale).limit_denominator(1024)
    if not isinstance(extent, int) and np.float32(simple) == scale and simple <= scale:
        return extent * simple.numerator // simple.denominator
    return measured(ops.cast(ops.as_value(extent, "float32") * scale, "int64"))


def _cropped(roi: Value | None, k: int, rank: int, extent: Size, count: Size, dtype: str) -> Value:
    """The coordinates of `count` elements that span the region of interest along its axis `k`."""
    if roi is None or roi.shape != (2 * rank,):
        raise ModelError(f"tf_crop_and_resize needs a region of {2 * rank} numbers, got {roi}")
    start, end = (ops.cast(ops.select(roi, 0, i), dtype) for i in (k, rank + k))
    gaps = ops.as_value(count - 1, dtype)
    spread = ops.arange(count, dtype=dtype) * (end - start) * (extent - 1) / gaps
    return ops.where(gaps > 0, spread + start * (extent - 1), (start + end) * (extent - 1) / 2)


def _resample(x: Value, axis: int, at: Value, filter: Filter, scale: float | None) -> Value:
    _check_interpolable(x, filter.mode)
    return resample(x, axis, at, filter, scale)


def _check_interpolable(x: Value, mode: str) -> None:
    if mode != "nearest" and not ops.is_float(x.dtype):
        raise UnsupportedError(f"{mode} interpolation of {x.dtype} is not supported")


def _check_count(name: str, given: list[float] | list[Size], rank: int) -> None:
    if len(given) != rank:
        raise ModelError(f"the {name} {given} do not fit {rank} axes")
