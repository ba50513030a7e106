"""Operators that rearrange, cut, join or pad."""

from .... import ops
from ....errors import ModelError
from ....ir import Size, Value
from ....ir import sizes as sz
from ....ir.control import is_index
from ....ops.arithmetic import equal, less
from ....ops.flow import depends_on_data
from ..partial_evaluation import current, decide, known_size, measured
from ..registry import Ints, SignedSizes, Sizes, converts, one_of
from .indexing import gather

# TensorFlow's converter writes "to the end" as the first, and others as the second or more.
_OPEN, _FAR = 10**9, 2**31 - 1


@converts("Reshape")
def reshape(data: Value, shape: Sizes, *, allowzero: int = 0) -> Value:
    copied = [k for k, extent in enumerate(shape) if extent == 0 and not allowzero]
    if copied and copied[-1] >= data.rank:
        raise ModelError(f"the shape {shape} copies an axis that {data.type} does not have")
    if not allowzero:
        for own, extent in zip(data.shape, shape, strict=False):
            _refuse_hidden_copy(own, extent)
    return ops.reshape(data, (data.shape[k] if k in copied else n for k, n in enumerate(shape)))


def _refuse_hidden_copy(own: Size, extent: Size) -> None:
    """A length that turns out 0 copies the axis too, which is harmless only if that is empty."""
    may_be_empty = any(symbol.low == 0 and not is_index(symbol) for symbol in sz.symbols(extent))
    if extent != own and may_be_empty and not depends_on_data(extent):
        message = f"the extent {extent} must not be 0, for which Reshape would take {own}"
        ops.require(sz.minimum(own, 1), extent, message)


@converts("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else ops.axis_of(axis, x.rank)
    return ops.reshape(x, (sz.product(x.shape[:axis]), sz.product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(data: Value, axes: Ints | None = None) -> Value:
    if not axes:
        ones = (decide(equal(n, 1), f"whether the extent {n} is 1") for n in data.shape)
        axes = [axis for axis, is_one in enumerate(ones) if is_one]
    return ops.squeeze(data, axes)


@converts("Unsqueeze")
def unsqueeze(data: Value, axes: Ints) -> Value:
    return ops.unsqueeze(data, axes)


@converts("Transpose")
def transpose(data: Value, *, perm: list[int] | None = None) -> Value:
    return ops.transpose(data, range(data.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(x: Value, shape: Sizes) -> Value:
    for extent in shape:
        ops.require(0, extent, f"{shape} is not a shape")
    wanted = ops.broadcast_shapes(tuple(shape), x.shape)
    for given, extent in zip(reversed(shape), reversed(wanted), strict=False):
        if given != 1:
            ops.require_equal(given, extent, f"{x.type} cannot be expanded to {shape}")
    return ops.broadcast_to(x, wanted)


@converts("Tile")
def tile(x: Value, repeats: Sizes) -> Value:
    if len(repeats) != x.rank:
        raise ModelError(f"the repeats {repeats} do not fit {x.type}")
    for count in repeats:
        ops.require(0, count, f"the repeats {repeats} must not be negative")
    return ops.tile(x, repeats)


@converts("Concat")
def concat(*inputs: Value, axis: int) -> Value:
    return ops.concat(inputs, axis)


@converts("Split")
def split(
    x: Value,
    split: Sizes | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: list[str],
) -> tuple[Value, ...]:
    extent, count = x.shape[ops.axis_of(axis, x.rank)], len(outputs)
    if not split:
        # Only `num_outputs` allows for a last part that is smaller.
        each = sz.ceildiv(extent, count)
        split = [each] * (count - 1) + [extent - each * (count - 1) if num_outputs else each]
    if {len(split), num_outputs or count} != {count}:
        raise ModelError(f"it has {count} outputs, but {num_outputs or len(split)} parts")
    return tuple(ops.split(x, axis, split))


@converts("Slice", before=10)
def slice_by_attributes(
    data: Value, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Value:
    return slice_(data, ops.constant(starts, "int64"), ops.constant(ends, "int64"), axes)


@converts("Slice", since=10)
def slice_(
    data: Value, starts: Value, ends: Value, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    count = decide(starts.count, "the number of axes to slice")
    starts, ends = (ops.reshape(ops.cast(x, "int64"), (count,)) for x in (starts, ends))
    chosen = ops.axes_of(range(count) if axes is None else axes, data.rank)
    for k, axis, step in zip(range(count), chosen, steps or [1] * count, strict=True):
        data = _slice_axis(data, axis, ops.select(starts, 0, k), ops.select(ends, 0, k), step)
    return data


def _slice_axis(x: Value, axis: int, start: Value, end: Value, step: int) -> Value:
    extent, first, stop = x.shape[axis], known_size(start), known_size(end)
    if step == 0:
        raise ModelError("a slice cannot have a step of 0")
    (far,) = current().arithmetic.elements(end)
    if current().loops and step > 0 and sz.at_most(_OPEN, far) and not sz.at_most(_FAR, far):
        ops.require(extent, _OPEN, f"an axis of {extent} is too long to be sliced to its end")
        if step >= _OPEN:  # TensorFlow's way to take one element.
            return gather(x, ops.reshape(start, (1,)), axis=axis)
        end, stop = ops.as_value(extent, "int64"), extent
    if first is not None and stop is not None:
        if step > 0 and (window := _window(x, axis, first, stop, step)) is not None:
            return window
        # Unlike Python, ONNX starts a backward slice at element 0 if its start lies before that.
        early = step < 0 and not (isinstance(first, int) and first >= -1)
        return ops.slice_axis(x, axis, sz.maximum(first, -extent) if early else first, stop, step)
    width = known_size(end - start)
    is_window = current().loops > 0 and step > 0
    if width is not None and is_window and (width == 1 or current().whole_windows):
        # If it overhangs, that is an index out of range.
        places = ops.arange(sz.ceildiv(sz.maximum(width, 0), step)) * step
        return ops.take(x, ops.where(end < 0, start + extent, start) + places, axis, wrap=False)
    current().measured_windows += is_window and width is not None
    start, end = (ops.where(bound < 0, bound + extent, bound) for bound in (start, end))
    if step < 0:
        last = ops.as_value(extent - 1, "int64")
        start, end = last - ops.maximum(start, 0), last - ops.maximum(end, -1)
        x, step = ops.flip(x, axis), -step
    start, end = (ops.minimum(ops.maximum(bound, 0), extent) for bound in (start, end))
    count = measured((ops.maximum(end - start, 0) + (step - 1)) / step)
    return ops.narrow(x, axis, measured(start), count, step)


def _window(x: Value, axis: int, first: Size, stop: Size, step: int) -> Value | None:
    """A slice that moves with a loop, if its width can be the same on every trip."""
    extent, width = x.shape[axis], stop - first
    if not any(map(is_index, sz.symbols(first))):
        return None
    if any(map(is_index, sz.symbols(width))) or not sz.at_most(1, width):
        return None
    if width != 1 and not current().whole_windows:
        current().measured_windows += 1
        return None
    return ops.narrow(x, axis, first + extent * less(stop, 0), sz.ceildiv(width, step), step)


@converts("Pad")
def pad(
    data: Value,
    pads: SignedSizes,
    value: Value | float = 0,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Value:
    chosen = ops.axes_of(range(data.rank) if axes is None else axes, data.rank)
    if len(pads) != 2 * len(chosen):
        raise ModelError(f"{len(pads)} pads do not fit {len(chosen)} axes")
    ends = dict(zip(chosen, zip(pads, pads[len(chosen) :], strict=False), strict=True))
    widths: list[tuple[Size, Size]] = [ends.get(axis, (0, 0)) for axis in range(data.rank)]
    if one_of("mode", mode, constant=True, reflect=False, edge=False, wrap=False):
        # What is cut from one end may reach into what is added to the other.
        fill = 0 if isinstance(value, Value) and not value.count else value
        return ops.pad_then_cut(data, widths, mode, fill)
    return ops.pad(data, widths, mode)


@converts("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    depth = c // (b * b)
    parts, order = one_of(
        "mode", mode, DCR=((b, b, depth), (3, 4, 1, 5, 2)), CRD=((depth, b, b), (1, 4, 2, 5, 3))
    )
    blocks = ops.transpose(ops.reshape(x, (n, *parts, h, w)), (0, *order))
    return ops.reshape(blocks, (n, depth, h * b, w * b))


@converts("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    order = one_of("mode", mode, DCR=(0, 3, 5, 1, 2, 4), CRD=(0, 1, 3, 5, 2, 4))
    blocks = ops.transpose(ops.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return ops.reshape(blocks, (n, c * b * b, h // b, w // b))


@converts("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise ModelError(f"expected matrices, got {x.type}")
    return ops.triangle(x, 0 if k is None else ops.reshape(k, ()), bool(upper))
