"""Concatenation, and padding, which is made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ..errors import ModelError
from ..ir import Index, Node, Size, Type, Value, emit
from ..ir.indexing import with_axis
from ..ir.sizes import maximum
from .checks import axis_of, require, require_equal
from .elementwise import as_value
from .primitive import Primitive
from .terms import Scope, Term
from .views import base_of, broadcast_shapes, broadcast_to, flip, narrow, reshape, unsqueeze, view

# The most operands of one node. More are joined in stages, to keep each kernel small.
FAN_IN = 32


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def infer(self, node: Node) -> list[Type]:
        extent = sum(x.shape[self.axis] for x in node.inputs)
        return [Type(with_axis(node.inputs[0].shape, self.axis, extent), node.inputs[0].dtype)]

    def element(self, node: Node, index: Index, scope: Scope) -> Term:
        starts = list(accumulate((x.shape[self.axis] for x in node.inputs), initial=0))
        i = index[self.axis]

        def among(low: int, high: int) -> Term:
            if high - low == 1:
                inner = with_axis(index, self.axis, i - starts[low])
                return scope.read(node.inputs[low], inner)
            half = (low + high) // 2
            return scope.split(i, starts[half], lambda: among(low, half), lambda: among(half, high))

        return among(0, len(node.inputs))

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, self.axis)

    def lift(self, operands: list[Value]) -> Value:
        trips = broadcast_shapes(*(x.shape[:1] for x in operands))
        return concat([broadcast_to(x, trips + x.shape[1:]) for x in operands], self.axis + 1)


def is_padding(node: Node) -> bool:
    """Whether a node joins one tensor with constants."""
    given = sum(base_of(x).data is None for x in node.inputs)
    return isinstance(node.op, Concat) and given == 1


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = axis_of(axis, first.rank)

    def fitted(x: Value) -> Value:
        message = f"{first.type} and {x.type} cannot be concatenated along axis {axis}"
        if x.rank != first.rank or x.dtype != first.dtype:
            raise ModelError(message)
        shape = with_axis(first.shape, axis, x.shape[axis])
        for own, wanted in zip(x.shape, shape, strict=True):
            require_equal(own, wanted, message)
        return view(x, shape, lambda *index: index)

    parts = [x for x in map(fitted, parts) if x.shape[axis] != 0] or [first]
    while len(parts) > FAN_IN:
        parts = [concat(parts[k : k + FAN_IN], axis) for k in range(0, len(parts), FAN_IN)]
    return parts[0] if len(parts) == 1 else emit(Concat(axis), parts)[0]


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(x, axis) for x in parts], axis)


def pad(
    x: Value, widths: Sequence[tuple[Size, Size]], mode: str = "constant", fill: Value | float = 0
) -> Value:
    """Adds elements before and after each axis; a negative width removes some.

    The modes are NumPy's: "constant", "edge", "reflect" and "wrap".
    """
    for axis, (before, after) in enumerate(widths):
        cut_before, cut_after = maximum(-before, 0), maximum(-after, 0)
        x = narrow(x, axis, cut_before, x.shape[axis] - cut_before - cut_after)
        ends = [
            _margin(x, axis, width, mode, fill, front)
            for width, front in ((maximum(before, 0), True), (maximum(after, 0), False))
        ]
        x = concat([ends[0], x, ends[1]], axis)
    return x


def _margin(x: Value, axis: int, width: Size, mode: str, fill: Value | float, front: bool) -> Value:
    extent, shape = x.shape[axis], with_axis(x.shape, axis, width)
    if mode == "constant" or width == 0:
        return broadcast_to(reshape(as_value(fill, x.dtype), ()), shape)
    require(1, extent, f"an empty axis cannot be padded in the mode {mode!r}")
    if front:  # The margin before a tensor mirrors the one after its mirror image.
        return flip(_margin(flip(x, axis), axis, width, mode, fill, False), axis)

    def source(i: Size) -> Size:
        if mode == "edge":
            return extent - 1
        if mode == "wrap":
            return i % extent
        if mode != "reflect":
            raise ModelError(f"{mode!r} is not a padding mode")
        offset = (i + 1) % maximum(2 * extent - 2, 1) - (extent - 1)
        return maximum(offset, -offset)

    return view(x, shape, lambda *index: with_axis(index, axis, source(index[axis])))
