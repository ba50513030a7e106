"""A region is a part of a tensor, given as the `View` that shows it."""

from collections.abc import Callable, Iterator

from ..ir import Expr, Index, Shape, Size, Value
from ..ir.indexing import (
    any_index,
    axis_symbols,
    dense_order,
    flatten,
    is_axis,
    strides,
    with_axis,
)
from ..ir.sizes import Binary, at_most, stride, substitute, symbols
from ..ops.views import View, base_of, source_of


def region_of(x: Value) -> View:
    return View(x.shape, source_of(x))


def within(region: View, shape: Shape, source: Callable[[Index], Index]) -> View:
    return View(shape, region.at(source(any_index(shape))))


def narrowed(region: View, axis: int, start: Size, extent: Size) -> View:
    shape = with_axis(region.shape, axis, extent)
    return within(region, shape, lambda index: with_axis(index, axis, index[axis] + start))


def widened(piece: Value, axis: int, start: Size, extent: Size) -> Iterator[View]:
    """The regions of `extent` along an axis that may hold the view `piece`, from `start` on."""
    base, region = base_of(piece), narrowed(region_of(piece), axis, -start, extent)
    along = any_index(region.shape)[axis]
    if piece.shape[axis] == 1:  # It does not show which way the axis runs.
        for k in reversed(range(base.rank)):
            if region.source[k] == start and base.shape[k] == extent:
                yield View(region.shape, with_axis(region.source, k, along))
    elif all(
        at_most(0, i) and at_most(i + 1, n)
        for i, n in zip(region.source, base.shape, strict=True)
        if not symbols(along).isdisjoint(symbols(i))
    ):
        yield region


def layout(region: View, base: Value) -> tuple[Size, Shape] | None:
    """The region's start and strides, if it has any and runs forwards."""
    affine = strides(flatten(region.source, base.shape), region.shape)
    if affine is None or not all(at_most(0, step) for step in affine[1]):
        return None
    return affine[0], tuple(affine[1])


def is_writable(region: View, base: Value) -> bool:
    """Whether the region has a layout, and shows no element twice."""
    if (found := layout(region, base)) is None:
        return False
    own = [set(filter(is_axis, symbols(i))) for i in region.source]
    apart = all({axis} in own for axis in axis_symbols(region.shape) if axis.high != 0)
    distance = flatten(region.source, base.shape) - found[0]
    return apart or dense_order(distance, region.shape) is not None


def unmerged(matrix: View, base: Value) -> tuple[View, int]:
    """A matrix whose axes are cut into those of `base` that were merged to make them.

    Also gives how many of the new axes count the matrix's rows.
    """
    region, row_axes = matrix, 1
    while cut := _cut(region, base):
        axis, inner = cut
        shape = (
            *region.shape[:axis],
            region.shape[axis] // inner,
            inner,
            *region.shape[axis + 1 :],
        )
        index = any_index(shape)
        merged = (*index[:axis], index[axis] * inner + index[axis + 1], *index[axis + 2 :])
        region, row_axes = View(shape, region.at(merged)), row_axes + (axis < row_axes)
    return region, row_axes


def _cut(region: View, base: Value) -> tuple[int, Size] | None:
    """An axis whose index is divided on the way to a position, and by what."""
    position, index = flatten(region.source, base.shape), any_index(region.shape)
    pending = [position]
    while pending:
        size = pending.pop()
        for atom in sorted(size.atoms, key=lambda x: x.key) if isinstance(size, Expr) else ():
            if isinstance(atom, Binary) and atom.operator in ("//", "%"):
                if atom.a in index and region.shape[axis := index.index(atom.a)] % atom.b == 0:
                    return axis, atom.b
                pending.append(atom.a)
    return None


def are_disjoint(written: View, other: View) -> bool:
    """Whether one of two regions is proven to lie before the other, along an axis of their base."""
    axes = axis_symbols(written.shape)
    for i, j in zip(written.source, other.source, strict=True):
        steps = [stride(i, axis) for axis in axes]
        if all(step is not None and at_most(0, step) for step in steps):
            low = substitute(i, dict.fromkeys(axes, 0))
            high = substitute(i, {x: n - 1 for x, n in zip(axes, written.shape, strict=True)})
            if at_most(j + 1, low) or at_most(high + 1, j):
                return True
    return False
