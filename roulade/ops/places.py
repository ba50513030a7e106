"""Composites that pick or write elements by their places, written once for both frontends."""

from collections.abc import Sequence

from ..ir import Size, Value
from ..ir import sizes as sz
from .checks import axis_of
from .concatenation import concat, pad
from .elementwise import arange, equal, is_nan, positions, where
from .lookups import put
from .reductions import identity, max_of, min_of
from .views import from_front, full, move_axis, narrow, reshape, swap_axes, unsqueeze
from .windows import Window, patches


def ravel(x: Value) -> Value:
    return reshape(x, (x.count,))


def numbered(shape: Sequence[Size]) -> Value:
    """Each element is its own place in the whole."""
    return reshape(arange(sz.product(shape)), shape)


def corner(x: Value, shape: Sequence[Size], but: int | None = None) -> Value:
    """The start of each axis, `but` one that stays whole."""
    for axis, extent in enumerate(shape):
        x = x if axis == but else narrow(x, axis, 0, extent)
    return x


def put_row(x: Value, axis: int, index: Size, row: Value) -> Value:
    """A copy of `x` after `x[index] = row` along an axis."""
    axis = axis_of(axis, x.rank)
    before = from_front(index, x.shape[axis])
    after = narrow(x, axis, before + 1, x.shape[axis] - before - 1)
    return concat([narrow(x, axis, 0, before), unsqueeze(row, axis), after], axis)


def triangle(x: Value, diagonal: Value | Size, upper: bool) -> Value:
    offset = positions(x.shape, -1) - positions(x.shape, -2)
    return where(offset >= diagonal if upper else offset <= diagonal, x, 0)


def pad_then_cut(
    x: Value, widths: Sequence[tuple[Size, Size]], mode: str, fill: Value | float = 0
) -> Value:
    """As `pad`, but what a negative width removes is there while the other end is padded."""
    grown = pad(x, [(sz.maximum(a, 0), sz.maximum(b, 0)) for a, b in widths], mode, fill)
    return pad(grown, [(sz.minimum(a, 0), sz.minimum(b, 0)) for a, b in widths])


def places_along(indices: Value, axis: int) -> list[Value]:
    """The indices for `put` that keep each update's own place on the other axes."""
    axis = axis_of(axis, indices.rank)
    return [indices if k == axis else positions(indices.shape, k) for k in range(indices.rank)]


def place_of_max(taps: Value, places: Value, axes: Sequence[int]) -> Value:
    """The last NaN, or else the first of the largest. Padding has the place -1."""
    largest = equal(taps, max_of(taps, axes, keep=True)) & (places >= 0)
    gap = max_of(where(is_nan(taps), places, -1), axes)
    return where(gap >= 0, gap, min_of(where(largest, places, 2**62), axes))


def max_pool_places(x: Value, places: Value, window: Window) -> Value:
    """For each result of `max_pool`, the entry of `places` that goes with it."""
    taps, axes = patches(x, window, identity("max", x.dtype)), range(1 - x.rank, -1)
    return move_axis(place_of_max(taps, patches(places, window, -1), axes), -1, 1)


def add_patches(x: Value, window: Window, space: Sequence[Size]) -> Value:
    """[..., channels * taps, steps] as [..., channels, *space], each patch added where it lies."""
    area = sz.product(space)  # Also the one spare place, which takes what was padding.
    places = reshape(patches(numbered((1, 1, *space)), window, -1), (-1, sz.product(window.size)))
    outer = (*x.shape[:-2], x.shape[-2] // places.shape[1])
    columns = swap_axes(reshape(x, (sz.product(outer), *places.shape[::-1])), 0, 2)
    image = put(full((area + 1, sz.product(outer)), 0, x.dtype), [places], columns, "add")
    return reshape(swap_axes(narrow(image, 0, 0, area)), (*outer, *space))
