"""Convolution and pooling."""

from collections.abc import Sequence

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Size, Value
from ....ir import sizes as sz
from ....ops.resampling import sample
from ..registry import Sizes, converts, one_of
from .layers import lp_norm

Numbers = list[int] | None


def window_of(
    space: Sequence[Size],
    size: Sequence[Size],
    strides: Numbers,
    pads: Numbers,
    dilations: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> ops.Window:
    rank = len(space)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    if not rank or {len(size), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ModelError(
            f"its kernel, strides, pads or dilations do not fit the axes {list(space)}"
        )
    if min(*strides, *dilations) < 1:
        raise ModelError("its strides and dilations must be positive")
    padding: list[tuple[Size, Size]] = list(zip(pads, pads[rank:], strict=False))
    auto_pad = auto_pad or "NOTSET"
    if one_of("auto_pad", auto_pad, NOTSET=False, VALID=False, SAME_UPPER=True, SAME_LOWER=True):
        for k, (extent, stride) in enumerate(zip(space, strides, strict=True)):
            reach = (sz.ceildiv(extent, stride) - 1) * stride + (size[k] - 1) * dilations[k] + 1
            padding[k] = _halves(sz.maximum(reach - extent, 0), auto_pad)
    elif auto_pad == "VALID":
        padding = [(0, 0)] * rank
    return ops.Window(size, strides, padding, dilations, bool(ceil_mode))


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


@converts("Conv")
def conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    window = window_of(x.shape[2:], kernel_shape or w.shape[2:], strides, pads, dilations, auto_pad)
    return ops.conv(x, w, b, window, group)


@converts("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    space = x.shape[2:]
    given = window_of(space, kernel_shape or w.shape[2:], strides, pads, dilations, auto_pad)
    padding = []
    for k, extra in zip(range(len(space)), output_padding or [0] * len(space), strict=True):
        before, after = given.padding[k]
        if output_shape or auto_pad.startswith("SAME"):
            whole = (space[k] - 1) * given.stride[k] + (given.size[k] - 1) * given.dilation[k] + 1
            wanted = output_shape[k - len(space)] if output_shape else space[k] * given.stride[k]
            # A result that is asked to be longer than the whole grows at its end.
            before = _halves(sz.maximum(whole + extra - wanted, 0), auto_pad)[0]
            after = whole + extra - wanted - before
        padding.append((before, after - extra))
    window = ops.Window(given.size, given.stride, padding, given.dilation)
    return ops.conv_transpose(x, w, b, window, group)


@converts("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    offset_group: int = 1,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    batch, channels, *space = x.shape
    window = window_of(space, kernel_shape or w.shape[2:], strides, pads, dilations)
    steps, rank = [count for count, _ in window.steps(space)], len(space)
    images, taps = batch * offset_group, sz.product(window.size)
    shifts = ops.reshape(ops.widened(offset), (images, *window.size, rank, *steps))
    point = [
        ops.select(shifts, rank + 1, k) + ops.cast(place, shifts.dtype)
        for k, place in enumerate(_places(window, steps))
    ]
    grouped = ops.reshape(ops.widened(x), (images, channels // offset_group, *space))
    read = sample(grouped, point, "linear", "zeros")
    if mask is not None:
        read = read * ops.reshape(ops.widened(mask), (images, 1, *window.size, *steps))
    # What is left is a convolution of size 1, with the taps as more channels.
    columns = ops.cast(ops.reshape(read, (batch, channels * taps, *steps)), x.dtype)
    return conv(columns, ops.reshape(w, (w.shape[0], -1, *[1] * rank)), b, group=group)


@converts("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Sizes,
    block_shape: Sizes,
    *,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    window = window_of(image_shape, block_shape, strides, pads, dilations)
    return ops.add_patches(x, window, image_shape)


def _places(window: ops.Window, steps: Sequence[Size]) -> list[Value]:
    """For each axis, where each tap of each window lies. They broadcast to [*window, *steps]."""
    shape = *window.size, *steps
    return [
        ops.positions(shape, k) * window.dilation[k]
        + (ops.positions(shape, len(steps) + k) * window.stride[k] - window.padding[k][0])
        for k in range(len(steps))
    ]


@converts("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    storage_order: int = 0,
    strides: Numbers = None,
    outputs: list[str],
) -> tuple[Value, ...]:
    window = window_of(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    y = ops.max_pool(x, window)
    return (y, _max_indices(x, window, bool(storage_order))) if any(outputs[1:]) else (y,)


def _max_indices(x: Value, window: ops.Window, column_major: bool) -> Value:
    """Where in the flattened `x` the first maximum of each window lies."""
    first = ops.max_pool_places(x, ops.numbered(x.shape), window)
    if not column_major:
        return first
    order = [0, 1, *range(x.rank - 1, 1, -1)]
    stored = ops.numbered([x.shape[axis] for axis in order])
    return ops.take(ops.ravel(ops.transpose(stored, order)), first)


@converts("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: list[int],
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    window = window_of(x.shape[2:], kernel_shape, strides, pads, None)
    axes = zip(x.shape[2:], window.stride, window.size, window.padding, strict=True)
    shape = output_shape or [*x.shape[:2], *((n - 1) * s + k - a - b for n, s, k, (a, b) in axes)]
    flat = ops.put(ops.full((sz.product(shape),), 0, x.dtype), [indices], x, wrap=False)
    return ops.reshape(flat, shape)


@converts("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    window = window_of(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    overhangs = any(overhang != 0 for _, overhang in window.steps(x.shape[2:]))
    if count_include_pad and overhangs and max(window.dilation) > 1:
        raise UnsupportedError(
            "count_include_pad with a dilated window that overhangs is not supported: "
            "ONNX Runtime and ONNX's reference divide by different counts"
        )
    return ops.average_pool(x, window, bool(count_include_pad))


@converts("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    p: int = 2,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Value:
    window = window_of(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    taps = range(x.rank - 1, 2 * x.rank - 3)
    return ops.move_axis(ops.squeeze(lp_norm(ops.patches(x, window), taps, p), taps), -1, 1)


@converts("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.rank), keep=True)


@converts("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.max_of(x, range(2, x.rank), keep=True)


@converts("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return lp_norm(x, range(2, x.rank), p)
