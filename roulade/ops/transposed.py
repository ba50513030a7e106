"""Transposed convolutions, as ordinary ones that multiply no zeros put in between the inputs.

With a stride of s, output `q * s + p` meets only the taps that land on its phase p, and those read
consecutive inputs up to q. So each phase is a convolution of stride 1, and the result is the phases
interleaved. Phases that read the same inputs are the channels of one convolution.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ..ir import Size, Value
from ..ir.indexing import with_axis
from ..ir.sizes import at_most, ceildiv, maximum, product
from .checks import require, require_equal
from .concatenation import concat, pad
from .views import broadcast_to, full, move_axis, narrow, reshape, transpose, unsqueeze, view
from .windows import Window, check_weight, conv

_FEW_PHASES = 16  # As many as may each have a kernel.


class Phases(NamedTuple):
    """Consecutive phases of one axis that read the same inputs."""

    width: int
    taps: Size = 0
    last: Size = 0  # The first phase's last tap, which meets the earliest input.
    step: int = 1  # Between a phase's taps.
    lag: Size = 0  # By how much the earliest input lies before q.
    dilation: int = 1


def conv_transpose(
    x: Value, weight: Value, bias: Value | None, window: Window, groups: int = 1
) -> Value:
    """The weight is [in, out / groups, *window.size]. The padding is cut from the result.

    To add to the result's end, as `output_padding` does, give that end less padding.
    """
    message = check_weight(x, weight, window, groups)
    require_equal(weight.shape[0], x.shape[1], message)
    require_equal(weight.shape[0] % groups, 0, message)
    window.steps([n + 2**30 for n in x.shape[2:]])  # Checks the window alone.
    # Within a group, phases would come between its channels and the next group's.
    one_by_one = groups > 1 and at_most(product(window.stride), _FEW_PHASES)
    x, axes, rows, crops = move_axis(x, 1, -1), [], [], []
    for k, (size, stride) in enumerate(zip(window.size, window.stride, strict=True)):
        if not (isinstance(size, int) and isinstance(stride, int)):
            x, stride = _spread(x, k + 1, stride), 1
        (before, after), reach = window.padding[k], (size - 1) * window.dilation[k]
        extent = x.shape[k + 1]
        length = (extent - 1) * stride + reach + 1 - before - after
        require(1, length, f"an axis of {extent} is too short for a padding of {before}")
        first, end = before // stride, ceildiv(before + length, stride)
        front, back = maximum(reach // stride - first, 0), maximum(end - extent, 0)
        x = pad(x, [(0, 0)] * (k + 1) + [(front, back)])
        axes.append(_phases(size, stride, window.dilation[k], one_by_one))
        rows.append((front + first, end - first))
        crops.append((before % stride, length))

    def joined(*chosen: Phases) -> Value:
        if len(chosen) == len(axes):
            return _convolved(x, weight, bias, groups, chosen, rows)
        return concat(
            [joined(*chosen, phases) for phases in axes[len(chosen)]], 2 * len(chosen) + 2
        )

    y = joined()
    space = (product(y.shape[k : k + 2]) for k in range(1, y.rank - 2, 2))
    y = reshape(y, (y.shape[0], *space, product(y.shape[-2:])))
    for k, crop in enumerate(crops):
        y = narrow(y, k + 1, *crop)
    return move_axis(y, -1, 1)


def _phases(size: Size, stride: int, dilation: int, one_by_one: bool) -> list[Phases]:
    if not isinstance(size, int):
        return [Phases(1, size, size - 1, 1, (size - 1) * dilation, dilation)]
    common = math.gcd(stride, dilation)
    step, each = stride // common, [Phases(1)] * stride
    for first in range(min(step, size)):
        taps = range(first, size, step)
        lag, phase = divmod(taps[-1] * dilation, stride)
        each[phase] = Phases(1, len(taps), taps[-1], step, lag, dilation // common)
    if one_by_one:
        return each
    runs = groupby(enumerate(each), lambda x: x[1].taps and (x[1].last - x[0], x[1].taps, x[1].lag))
    alike = ([phase for _, phase in run] for _, run in runs)
    return [run[0]._replace(width=len(run)) for run in alike]


def _convolved(
    x: Value,
    weight: Value,
    bias: Value | None,
    groups: int,
    chosen: Sequence[Phases],
    rows: Sequence[tuple[Size, Size]],
) -> Value:
    """[batch, q, phase, q, phase..., group, channel]. `rows` has the first q and the count."""
    rank, inputs, each = len(chosen), weight.shape[0] // groups, weight.shape[1]
    widths, taps = [p.width for p in chosen], [p.taps for p in chosen]
    channels = groups, *widths, each
    shape = x.shape[0], *(count for _, count in rows), *channels
    if bias is not None:
        bias = broadcast_to(reshape(bias, (groups, *[1] * rank, each)), channels)

    def source(group: Size, *i: Size) -> Sequence[Size]:
        places = zip(chosen, i[:rank], i[-rank:], strict=True)
        return (
            group * inputs + i[rank + 1],
            i[rank],
            *(p.last + j - m * p.step for p, j, m in places),
        )

    if 0 in taps:
        y = full(shape, 0, x.dtype) if bias is None else broadcast_to(bias, shape)
    else:
        for k, (p, (first, count)) in enumerate(zip(chosen, rows, strict=True)):
            x = narrow(x, k + 1, first - p.lag, count + (p.taps - 1) * p.dilation)
        kernel = view(weight, (*channels, inputs, *taps), source)
        kernel = reshape(kernel, (product(channels), inputs, *taps))
        bias = None if bias is None else reshape(bias, kernel.shape[:1])
        window = Window(taps, [1] * rank, [(0, 0)] * rank, [p.dilation for p in chosen])
        y = reshape(
            move_axis(conv(move_axis(x, -1, 1), kernel, bias, window, groups), 1, -1), shape
        )
    pairs = (axis for k in range(rank) for axis in (k + 1, rank + 2 + k))
    return transpose(y, (0, *pairs, rank + 1, 2 * rank + 2))


def _spread(x: Value, axis: int, stride: Size) -> Value:
    """With zeros between the elements, for a window whose phases are not known until it runs."""
    extent = x.shape[axis]
    spread = pad(unsqueeze(x, axis + 1), [(0, 0)] * (axis + 1) + [(0, stride - 1)])
    spread = reshape(spread, with_axis(x.shape, axis, extent * stride))
    return narrow(spread, axis, 0, (extent - 1) * stride + 1)
