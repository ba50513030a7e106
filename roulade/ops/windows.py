"""Convolution and pooling, over any number of spatial axes.

They take and give [batch, channels, *space], and compute with the channels last. The transposes
between two such operators cancel, so a network stays channels-last from end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import ModelError
from ..ir import Size, Value
from ..ir.sizes import ceildiv, maximum, minimum
from .checks import require, require_equal
from .concatenation import pad
from .contraction import contract
from .elementwise import cast
from .reductions import identity, max_of, sum_of, widened
from .views import full, move_axis, reshape, select, transpose, view

# The longest stride along a line that lies in vectors. Its phases are shuffled apart.
PLANAR_STRIDE = 8


@dataclass(frozen=True)
class Window:
    """How a window moves. Each sequence has one entry for each spatial axis."""

    size: Sequence[Size]
    stride: Sequence[Size]
    padding: Sequence[tuple[Size, Size]]
    dilation: Sequence[int]
    ceil: bool = False  # Keeps a last window that overhangs, unless it starts in the padding.

    def steps(self, space: Sequence[Size]) -> list[tuple[Size, Size]]:
        """For each axis, the number of windows, and how far the last one overhangs."""
        if {len(self.size), len(self.stride), len(self.padding), len(self.dilation)} != {
            len(space)
        }:
            raise ModelError(f"a window of {list(self.size)} does not fit the axes {list(space)}")
        steps = []
        for k, extent in enumerate(space):
            (before, after), stride = self.padding[k], self.stride[k]
            for number in self.size[k], stride, self.dilation[k]:
                require(1, number, "a window's size, stride and dilation must be positive")
            room = extent + before + after - (self.size[k] - 1) * self.dilation[k] - 1
            count = room // stride + 1
            if self.ceil:
                count = minimum(ceildiv(room, stride) + 1, ceildiv(extent + before, stride))
            require(1, count, f"an axis of {extent} is too short for a window of {self.size[k]}")
            steps.append((count, maximum((count - 1) * stride - room, 0) if self.ceil else 0))
        return steps


def patches(x: Value, window: Window, fill: float = 0) -> Value:
    """[batch, channels, *space] as [batch, *steps, *window, channels]."""
    steps = window.steps(x.shape[2:])
    widths = [(a, b + over) for (a, b), (_, over) in zip(window.padding, steps, strict=True)]
    padded, rank = pad(move_axis(x, 1, -1), [(0, 0), *widths], fill=fill), len(steps)

    def source(n: Size, *rest: Size) -> Sequence[Size]:
        moves = zip(rest[:rank], window.stride, rest[rank:-1], window.dilation, strict=True)
        return (n, *(i * stride + j * dilation for i, stride, j, dilation in moves), rest[-1])

    return view(padded, (x.shape[0], *(n for n, _ in steps), *window.size, x.shape[1]), source)


def check_weight(x: Value, weight: Value, window: Window, groups: int) -> str:
    """Of a convolution, transposed or not. Gives the message for the checks of its channels."""
    message = f"a weight {weight.type} in {groups} groups does not fit an input {x.type}"
    if x.rank != weight.rank or x.rank < 3 or groups < 1 or tuple(window.size) != weight.shape[2:]:
        raise ModelError(message)
    return message


def conv(x: Value, weight: Value, bias: Value | None, window: Window, groups: int = 1) -> Value:
    """The weight is [out, in / groups, *window.size]."""
    message = check_weight(x, weight, window, groups)
    outputs, inputs = weight.shape[:2]
    require_equal(inputs * groups, x.shape[1], message)
    require_equal(outputs % groups, 0, message)
    taps, rank = patches(widened(x), window), x.rank - 2
    kernel = transpose(widened(weight), [*range(2, x.rank), 1, 0])
    if groups == 1:
        y = contract(taps, kernel)
    elif inputs == 1 and outputs == groups:  # Depthwise: nothing is summed across channels.
        y = sum_of(taps * select(kernel, -2, 0), range(-rank - 1, -1))
    else:
        taps, kernel = (
            move_axis(reshape(v, (*v.shape[:-1], groups, v.shape[-1] // groups)), -2, 0)
            for v in (taps, kernel)
        )
        y = move_axis(contract(taps, kernel, batch=1), 0, -2)
        y = reshape(y, (*y.shape[:-2], outputs))
    return move_axis(cast(y if bias is None else y + widened(bias), x.dtype), -1, 1)


def max_pool(x: Value, window: Window) -> Value:
    return move_axis(max_of(*_pooled(x, window, identity("max", x.dtype))), -1, 1)


def sum_pool(x: Value, window: Window) -> Value:
    return move_axis(sum_of(*_pooled(x, window, 0)), -1, 1)


def average_pool(x: Value, window: Window, count_padding: bool) -> Value:
    """A window's overhang never counts towards the divisor; its padding does if asked."""
    wide, counted = widened(x), window
    space = list(x.shape[2:])
    total = sum_pool(wide, window)
    if count_padding:
        space = [n + a + b for n, (a, b) in zip(space, window.padding, strict=True)]
        overhang = [(0, over) for _, over in window.steps(x.shape[2:])]
        counted = Window(window.size, window.stride, overhang, window.dilation)
    return cast(total / sum_pool(full((1, 1, *space), 1, wide.dtype), counted), x.dtype)


def _pooled(x: Value, window: Window, fill: float) -> tuple[Value, range]:
    """[batch, *steps, channels, *window], and the window's axes."""
    rank = x.rank - 2
    return move_axis(patches(x, window, fill), -1, rank + 1), range(-rank, 0)
