"""Positions in tensors, which are always dense and row-major."""

from collections.abc import Sequence
from typing import TypeAlias

from .sizes import Shape, Size, Symbol, divide, product, recombine, remembered, stride, substitute

Index: TypeAlias = tuple[Size, ...]


@remembered
def axis_symbols(shape: Shape) -> tuple[Symbol, ...]:
    return tuple(Symbol(f"#{axis}", 0, extent - 1) for axis, extent in enumerate(shape))


def is_axis(symbol: Symbol) -> bool:
    return symbol.name.startswith("#") and symbol.low == 0


@remembered
def any_index(shape: Shape) -> Index:
    """The index of an arbitrary element. Index maps are written in terms of it."""
    return tuple(0 if symbol.high == 0 else symbol.size for symbol in axis_symbols(shape))


@remembered
def map_index(index_map: Index, shape: Shape, index: Index) -> Index:
    """Applies a map written for `any_index(shape)` to `index`."""
    values = dict(zip(axis_symbols(shape), index, strict=True))
    return tuple(recombine(substitute(entry, values)) for entry in index_map)


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The element of an operand of `shape` that broadcasting puts at `index`."""
    return tuple(0 if extent == 1 else i for i, extent in zip(index, shape, strict=True))


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    position: Size = 0
    for i, extent in zip(index, shape, strict=True):
        position = position * extent + i
    return recombine(position)


def unflatten(position: Size, shape: Sequence[Size]) -> Index:
    index: list[Size] = [0] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes[1:]):
        position, index[axis] = divide(position, shape[axis])
    if axes:
        index[axes[0]] = position
    return tuple(index)


def strides(position: Size, shape: Shape) -> tuple[Size, list[Size]] | None:
    """The offset and strides of a position written for `any_index(shape)`, if it has any."""
    axes = axis_symbols(shape)
    steps = [stride(position, symbol) for symbol in axes]
    found = [step for step in steps if step is not None]
    offset = substitute(position, dict.fromkeys(axes, 0))
    if (
        len(found) < len(axes)
        or offset + sum(map(product, zip(found, any_index(shape), strict=True))) != position
    ):
        return None
    return offset, found


def dense_order(position: Size, shape: Shape) -> tuple[int, ...] | None:
    """The order of axes, outermost first, in which `position` counts 0, 1, 2..., if there is one.

    Axes of extent 1 keep their places.
    """
    affine = strides(position, shape)
    if affine is None or affine[0] != 0:
        return None
    moving = [axis for axis, extent in enumerate(shape) if extent != 1]
    by_stride = {affine[1][axis]: axis for axis in moving}
    order = list(range(len(shape)))
    expected: Size = 1
    for place in reversed(moving):
        if expected not in by_stride:
            return None
        order[place] = by_stride.pop(expected)
        expected = expected * shape[order[place]]
    return tuple(order)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def with_axis(items: Sequence[Size], axis: int, item: Size) -> Index:
    """An index or a shape with another entry for one axis."""
    return (*items[:axis], item, *items[axis + 1 :])
