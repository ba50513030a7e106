"""Reading a tensor between its elements: image resizing and grid sampling.

Element `k` of an axis lies at coordinate `k`. Coordinates to interpolate at are float64 where they
follow from sizes alone. Those that pick the nearest element are rounded to float32 at each step, as
in ONNX Runtime, since there the last bit decides which element it is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add, mul

from ..errors import ModelError
from ..ir import Size, Value
from ..ir import sizes as sz
from ..ir.indexing import with_axis
from .checks import axis_of, require_equal
from .concatenation import pad
from .elementwise import (
    absolute,
    apply,
    arange,
    as_value,
    cast,
    clamp,
    floor,
    is_nan,
    maximum,
    minimum,
    positions,
    remainder,
    where,
)
from .layers import in_float32
from .lookups import take
from .reductions import sum_of, widened
from .terms import is_float
from .views import known, move_axis, reshape, select, unsqueeze, view

# How far from a coordinate each mode looks.
_REACH = {"linear": 1, "cubic": 2}
# Up to this many taps are written out one by one, so that they fuse into one kernel.
_UNROLLED = 4
# ONNX Runtime takes a coordinate for a tie if it is this close to the middle of two elements.
_TIE = 1e-6
_PERIODIC = "asymmetric", "half_pixel", "pytorch_half_pixel"


@dataclass(frozen=True)
class Filter:
    """How the elements around a coordinate make up its value."""

    mode: str = "linear"  # Or "nearest" or "cubic".
    rounding: str = "floor"  # For "nearest". Or "ceil", "round_prefer_floor", "round_prefer_ceil".
    cubic: float = -0.75  # The slope of the cubic kernel at distance 1.
    antialias: bool = False  # Widens the kernel by the factor by which an axis shrinks.
    exclude_outside: bool = False  # Leaves out taps beyond the edge, instead of repeating the edge.

    @property
    def dtype(self) -> str:
        """That of its coordinates."""
        return "float32" if self.mode == "nearest" else "float64"

    def weight(self, distance: Value) -> Value:
        d, a = absolute(distance), self.cubic
        if self.mode == "linear":
            return maximum(1 - d, 0)
        near = ((a + 2) * d - (a + 3)) * d * d + 1
        return where(d <= 1, near, where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))

    def nearest(self, at: Value) -> Value:
        half = 0.5 + _TIE
        shifts = {"floor": 0, "round_prefer_ceil": half, "ceil": 0, "round_prefer_floor": -half}
        if self.rounding not in shifts:
            raise ModelError(f"{self.rounding!r} is not a way of rounding: expected {list(shifts)}")
        upwards = self.rounding in ("ceil", "round_prefer_floor")
        return apply("ceil" if upwards else "floor", cast(at, "float64") + shifts[self.rounding])


def coordinates(
    extent: Size, count: Size, transform: str, scale: float | None, dtype: str
) -> Value:
    """Where in an axis of `extent` each of `count` new elements lies.

    `transform` is one of ONNX's. PyTorch interpolates at "align_corners" or "half_pixel".
    `scale` is `count / extent` unless it is given.
    """
    i, old, new = arange(count, dtype=dtype), as_value(extent, dtype), as_value(count, dtype)
    factor = new / old if scale is None else as_value(scale, dtype)
    match transform:
        case "asymmetric":
            return i / factor
        case "align_corners":
            return i * (old - 1) / maximum(new - 1, 1)
        case "half_pixel":
            return (i + 0.5) / factor - 0.5
        case "pytorch_half_pixel":
            return where(new > 1, (i + 0.5) / factor - 0.5, 0)
        case "half_pixel_symmetric":
            offset = cast(old / 2 * (1 - new / (factor * old)), "float64")
            return cast(offset + (cast(i, "float64") + 0.5) / cast(factor, "float64") - 0.5, dtype)
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / factor
    raise ModelError(f"{transform!r} is not a coordinate transformation")


def resample(x: Value, axis: int, at: Value, filter: Filter, scale: float | None = None) -> Value:
    """`x` at a vector of coordinates along one axis. `scale` matters only for antialiasing."""
    axis = axis_of(axis, x.rank)
    extent, (count,) = x.shape[axis], at.shape
    if filter.mode == "nearest":
        return take(x, _index(filter.nearest(at), extent), axis)
    if not is_float(x.dtype):
        raise ModelError(f"{filter.mode} interpolation is not defined on {x.dtype}")
    reach: Size = _reach(filter.mode)
    stretch = as_value(1, at.dtype)
    if filter.antialias and scale is None:
        stretch = maximum(as_value(extent, at.dtype) / count, 1)
        reach = sz.maximum(reach, sz.ceildiv(reach * extent, sz.maximum(count, 1)))
    elif filter.antialias and scale is not None and scale < 1:
        stretch, reach = as_value(1 / scale, at.dtype), math.ceil(_reach(filter.mode) / scale)
    at, taps = unsqueeze(at, 1), 2 * reach
    places = floor(at) + arange(taps, 1 - reach, at.dtype)
    weights = filter.weight((places - at) / stretch)
    if filter.exclude_outside:
        weights = where((places >= 0) & (places < extent), weights, 0)
    if filter.exclude_outside or filter.antialias:
        weights = weights / sum_of(weights, 1, keep=True)
    wide, indices = widened(x), _index(places, extent)
    weights = reshape(cast(weights, wide.dtype), (count, taps, *(1,) * (x.rank - axis - 1)))
    if isinstance(taps, int) and taps <= _UNROLLED:
        terms = (
            take(wide, select(indices, 1, k), axis) * select(weights, 1, k) for k in range(taps)
        )
        return cast(reduce(add, terms), x.dtype)
    return cast(sum_of(take(wide, indices, axis) * weights, axis + 1), x.dtype)


def by_whole_factor(
    x: Value, axis: int, count: Size, filter: Filter, transform: str, scale: float | None
) -> Value | None:
    """Enlarges an axis of symbolic extent, if the taps and weights repeat for each old element.

    It then reads views, which do not depend on the extent, and so can be streamed.
    """
    axis = axis_of(axis, x.rank)
    extent = x.shape[axis]
    if isinstance(extent, int) or not sz.at_most(1, extent) or filter.exclude_outside:
        return None
    times, is_nearest = count // extent, filter.mode == "nearest"
    if not isinstance(times, int) or times < 2 or times * extent != count:
        return None
    if scale not in (None, times) or transform not in _PERIODIC or filter.antialias:
        return None
    at = coordinates(1, times, transform, times, filter.dtype)
    below = filter.nearest(at) if is_nearest else floor(at)
    if (places := known(below)) is None or not (is_nearest or is_float(x.dtype)):
        return None
    shift = int(places.sum())  # By Hermite's identity, element `i` lies at `(i + shift) // times`.
    taps = range(1) if is_nearest else range(1 - _reach(filter.mode), 1 + _reach(filter.mode))
    before, after = max(-int(places[0]) - taps[0], 0), max(int(places[-1]) + taps[-1], 0)
    padded = pad(x if is_nearest else widened(x), [(0, 0)] * axis + [(before, after)], "edge")

    def term(k: int) -> Value:
        def source(*i: Size) -> Sequence[Size]:
            return with_axis(i, axis, (i[axis] + shift) // times + before + k)

        tap = view(padded, with_axis(x.shape, axis, count), source)
        if is_nearest:
            return tap
        weights = cast(filter.weight(below + k - at), tap.dtype)
        return tap * view(
            weights, with_axis([1] * x.rank, axis, count), lambda *i: [i[axis] % times]
        )

    return cast(reduce(add, map(term, taps)), x.dtype)


def resize(
    x: Value,
    shape: Sequence[Size],
    filter: Filter,
    transform: str,
    scales: Sequence[float | None] | None = None,
) -> Value:
    """Gives the last axes the extents `shape`, one axis after the other. See `coordinates`."""
    y = x if filter.mode == "nearest" else widened(x)
    scales = [None] * len(shape) if scales is None else scales
    for axis, count, scale in zip(range(-len(shape), 0), shape, scales, strict=True):
        if (larger := by_whole_factor(y, axis, count, filter, transform, scale)) is not None:
            y = larger
        elif count != x.shape[axis] or scale not in (None, 1):
            at = coordinates(x.shape[axis], count, transform, scale, filter.dtype)
            y = resample(y, axis, at, filter, scale)
    return cast(y, x.dtype)


@in_float32
def grid_sample(x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    """[batch, channels, *space] at the points of [batch, *points, axes], which run from -1 to 1.

    A point names the last axis first. The result is [batch, channels, *points].
    """
    space = x.shape[2:]
    if x.rank < 3 or grid.rank != x.rank:
        raise ModelError(f"a grid {grid.type} does not fit an input {x.type}")
    require_equal(grid.shape[-1], len(space), f"a grid {grid.type} does not fit an input {x.type}")
    point = []
    for k, extent in enumerate(space):
        unit = select(grid, -1, len(space) - 1 - k) + 1
        point.append(unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2)
    return sample(x, point, mode, padding, align_corners)


def sample(
    x: Value, point: Sequence[Value], mode: str, padding: str, align_corners: bool = False
) -> Value:
    """[batch, channels, *space] at one tensor of coordinates [batch, *points] for each axis.

    `mode` is that of a `Filter`. `padding` is "zeros", "border" or "reflection"; the last mirrors
    about the outermost elements with `align_corners`, and otherwise about their outer edges.
    """
    if padding not in ("zeros", "border", "reflection"):
        raise ModelError(f"{padding!r} is not a padding mode")
    space, table = x.shape[2:], move_axis(x, 1, -1)
    require_equal(point[0].shape[0], x.shape[0], f"the points do not fit the batch of {x.type}")
    batch = positions(point[0].shape, 0)

    def padded(at: Value, extent: Size) -> Value:
        if padding != "reflection":
            return at
        edge = 0 if align_corners else 0.5
        span = maximum(as_value(extent, at.dtype) - (1 - 2 * edge), 1)
        offset = remainder(at + edge, 2 * span)
        return minimum(offset, 2 * span - offset) - edge

    def taps(at: Value, extent: Size) -> list[tuple[Value, Value]]:
        """The places that a coordinate reads, each with its weight."""
        if mode == "nearest":
            return [(apply("round", padded(at, extent)), as_value(1, at.dtype))]
        places = [floor(at) + k for k in range(1 - _reach(mode), _reach(mode) + 1)]
        return [(padded(place, extent), Filter(mode).weight(place - at)) for place in places]

    terms = []
    for corner in product(*map(taps, point, space)):
        places, weights = zip(*corner, strict=True)
        term = take(table, [batch, *map(_index, places, space)])
        if mode != "nearest":
            term = term * unsqueeze(cast(reduce(mul, weights), x.dtype), -1)
        if padding == "zeros":
            inside = ((place >= 0) & (place < n) for place, n in zip(places, space, strict=True))
            term = where(unsqueeze(reduce(Value.__and__, inside), -1), term, 0)
        terms.append(term)
    return move_axis(reduce(add, terms), -1, 1)


def _reach(mode: str) -> int:
    if mode not in _REACH:
        raise ModelError(f"{mode!r} is not an interpolation mode")
    return _REACH[mode]


def _index(place: Value, extent: Size) -> Value:
    """The element nearest to a whole coordinate."""
    last = as_value(extent - 1, place.dtype)
    return cast(clamp(where(is_nan(place), 0, place), 0, last), "int64")
