"""Operators that only rearrange: all are one primitive, `View`, and a view of a view is one too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np

from ..errors import ModelError
from ..ir import Graph, Index, Node, Shape, Size, Symbol, Type, Value, emit
from ..ir import sizes as sz
from ..ir.control import size_symbols
from ..ir.indexing import any_index, axis_symbols, flatten, is_axis, map_index, strides, unflatten
from .checks import axes_of, axis_of, require, require_equal
from .primitive import Kind, Primitive, constant, static
from .terms import Scope, Term

# The most divisions in an index map. A longer chain of reshapes and transposes is cut by a copy.
_MAP_LIMIT = 24
# Exporters write "to the end" as the largest int32 or int64.
_FAR = 2**31 - 1


@dataclass(frozen=True)
class Copy(Primitive):
    """Puts its operand in memory of its own, in row-major order."""

    def infer(self, node: Node) -> list[Type]:
        return [node.inputs[0].type]

    def element(self, node: Node, index: Index, scope: Scope) -> Term:
        return scope.read(node.inputs[0], index)

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def lift(self, operands: list[Value]) -> Value:
        return copy(operands[0])


@dataclass(frozen=True)
class View(Primitive):
    """The element at `any_index(shape)` is the operand's element at `source`."""

    shape: Shape
    source: Index
    kind = Kind.FREE

    def infer(self, node: Node) -> list[Type]:
        return [Type(self.shape, node.inputs[0].dtype)]

    def at(self, index: Index) -> Index:
        return map_index(self.source, self.shape, tuple(index))

    def element(self, node: Node, index: Index, scope: Scope) -> Term:
        return scope.read(node.inputs[0], self.at(index))

    def simplify(self, node: Node) -> Sequence[Value] | None:
        (x,) = node.inputs
        if x.shape == self.shape and self.source == any_index(self.shape):
            return [x]
        if x.node and isinstance(x.node.op, View):
            source = x.node.op.at(self.source)
            if sum(sz.key(i).count("//(") + sz.key(i).count("%(") for i in source) > _MAP_LIMIT:
                return emit(self, [copy(x)])
            return emit(View(self.shape, source), x.node.inputs)
        return super().simplify(node)

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        (array,), shape = arrays, static(self.shape)
        if 0 in shape:
            return np.empty(shape, array.dtype)
        # Strides keep the transpose or slice of a large weight from being a copy.
        offset = sum(i * step for i, step in zip(self.source, array.strides, strict=True))
        if affine := strides(offset, self.shape):
            corner: Any = (..., *(np.s_[i:] for i in self.at((0,) * len(shape))))
            return np.lib.stride_tricks.as_strided(array[corner], shape, static((*affine[1],)))
        in_order = flatten(self.source, array.shape) == flatten(any_index(shape), shape)
        if in_order and array.size == sz.product(shape):
            return array.reshape(shape)
        grids = dict(zip(axis_symbols(shape), np.indices(shape, sparse=True), strict=True))
        index = [sz.fold(i, lambda x: grids.get(x, x), sz.ON_ARRAYS) for i in self.source]  # type: ignore[arg-type]
        return np.broadcast_to(array[*index], shape)

    def lift(self, operands: list[Value]) -> Value:
        (x,) = operands
        return view(x, (x.shape[0], *self.shape), lambda t, *index: (t, *self.at(index)))

    def substitute(self, values: Mapping[Symbol, Size]) -> Self:
        shape = tuple(sz.substitute(extent, values) for extent in self.shape)
        axes = dict(zip(axis_symbols(self.shape), any_index(shape), strict=True))
        return super().substitute({**values, **axes})


def copy(x: Value) -> Value:
    return emit(Copy(), [x])[0]


def view(x: Value, shape: Iterable[Size], source: Callable[..., Iterable[Size]]) -> Value:
    """`result[*index] = x[*source(*index)]`, which the caller keeps in bounds."""
    shape = tuple(shape)
    if 0 in shape or 0 in x.shape:
        return emit(View(shape, ()), [constant(0, x.dtype)])[0]
    index = (0 if n == 1 else i for i, n in zip(source(*any_index(shape)), x.shape, strict=True))
    return emit(View(shape, tuple(index)), [x])[0]


def with_shape(x: Value, shape: Iterable[Size], message: str | None = None) -> Value:
    """`x` with its extents written another way. They must turn out equal."""
    shape = tuple(shape)
    message = message or f"expected the shape {list(shape)}, got {list(x.shape)}"
    for own, other in zip(x.shape, shape, strict=True):
        require_equal(own, other, message)
    return x if x.shape == shape else view(x, shape, lambda *index: index)


def base_of(x: Value) -> Value:
    """The value whose elements `x` shows."""
    return x.node.inputs[0] if x.node and isinstance(x.node.op, View) else x


def readers_in(graph: Graph) -> defaultdict[Value, list[Node | None]]:
    """The nodes that read each value, through any view and in bodies too. None is the caller.

    A loop or a branch reads the outputs of its bodies.
    """
    readers = defaultdict[Value, list[Node | None]](list)
    for node in graph.walk():
        results = (x for body in node.bodies for x in body.outputs)
        for x in () if isinstance(node.op, View) else (*results, *node.inputs):
            readers[base_of(x)].append(node)
    for x in graph.outputs:
        readers[base_of(x)].append(None)
    return readers


def source_of(x: Value, index: Index | None = None) -> Index:
    """The index in `base_of(x)` of an element of `x`, by default of `any_index(x.shape)`."""
    if index is None:
        return x.op.source if isinstance(x.op, View) else any_index(x.shape)
    return x.op.at(index) if isinstance(x.op, View) else index


def position(x: Value, index: Index) -> Size:
    """Where in `base_of(x)` an element of `x` lies."""
    return flatten(source_of(x, index), base_of(x).shape)


def constant_shift(a: Index, b: Index) -> Index | None:
    """`b - a` for two index maps, if that is the same for all elements."""
    shift = tuple(j - i for i, j in zip(a, b, strict=True))
    return None if any(map(is_axis, sz.symbols(*shift))) else shift


def known(x: Value) -> np.ndarray | None:
    """The elements of `x`, if they are known while compiling."""
    data = base_of(x).data
    if data is None or x.node is None:
        return data
    assert isinstance(x.op, View)
    return None if size_symbols(x.node) else x.op.fold(x.node, data)


def full(shape: Iterable[Size], fill: Any, dtype: str) -> Value:
    return view(constant(fill, dtype), shape, lambda *_: ())


def reshape(x: Value, shape: Iterable[Size]) -> Value:
    """One extent may be -1: whatever is left."""
    shape = tuple(shape)
    message = f"a tensor of shape {list(x.shape)} cannot be reshaped to {list(shape)}"
    if -1 in shape:
        rest = sz.product(extent for extent in shape if extent != -1)
        if shape.count(-1) > 1 or rest == 0:
            raise ModelError(message)
        require(1, rest, message)
        shape = tuple(x.count // rest if extent == -1 else extent for extent in shape)
    for extent in shape:
        require(0, extent, message)
    require_equal(x.count, sz.product(shape), message)

    def source(*index: Size) -> Iterable[Size]:
        for old, new in _matching_runs(x.shape, shape):
            yield from unflatten(flatten(index[new], shape[new]), x.shape[old])

    return view(x, shape, source)


def _matching_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cuts two shapes of one tensor wherever both have the same number of elements so far."""
    runs, i, j = [], 0, 0
    for end in range(1, len(old)):
        count = sz.product(old[i:end])
        ends = [k for k in range(j, len(new) + 1) if sz.product(new[j:k]) == count]
        if ends:
            runs.append((slice(i, end), slice(j, ends[0])))
            i, j = end, ends[0]
    return [*runs, (slice(i, None), slice(j, None))]


def transpose(x: Value, order: Sequence[int]) -> Value:
    """Axis `k` of the result is axis `order[k]` of `x`."""
    order = axes_of(order, x.rank)
    if len(order) != x.rank:
        raise ModelError(f"{order} is not an order of the axes of a tensor of rank {x.rank}")
    shape = (x.shape[axis] for axis in order)
    return view(x, shape, lambda *index: (index[order.index(k)] for k in range(x.rank)))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return transpose(x, order)


def swap_axes(x: Value, a: int = -1, b: int = -2) -> Value:
    order = list(range(x.rank))
    order[axis_of(a, x.rank)], order[axis_of(b, x.rank)] = b, a
    return transpose(x, order)


def unsqueeze(x: Value, axes: int | Sequence[int]) -> Value:
    """Adds axes of extent 1, at these places in the result."""
    rank = x.rank + (1 if isinstance(axes, int) else len(axes))
    new, extents = axes_of(axes, rank), iter(x.shape)
    shape = [1 if axis in new else next(extents) for axis in range(rank)]
    return view(x, shape, lambda *index: (i for k, i in enumerate(index) if k not in new))


def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    gone = axes_of(axes, x.rank)
    for axis in sorted(gone, reverse=True):
        require_equal(x.shape[axis], 1, f"axis {axis} of {list(x.shape)} must have extent 1")
        x = _along(x, axis, (), lambda: 0)
    return x


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Two symbolic extents that meet must turn out equal: a symbol is not stretched from 1."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        min((n for n in column if n != 1), key=_complexity, default=1) for column in columns
    )


def _complexity(extent: Size) -> int:
    return 0 if isinstance(extent, int) else len(sz.key(extent))


def broadcast_to(x: Value, shape: Iterable[Size]) -> Value:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    message = f"the shape {list(x.shape)} cannot be broadcast to {list(shape)}"
    require(x.rank, len(shape), message)
    extra = len(shape) - x.rank
    for old, new in zip(x.shape, shape[extra:], strict=True):
        if old != 1:
            require_equal(old, new, message)
    return view(x, shape, lambda *index: index[extra:])


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """`count` elements along an axis, from `start`. They must exist."""
    axis = axis_of(axis, x.rank)
    if count != 0:
        message = f"{count} elements from {start} do not fit in axis {axis} of {list(x.shape)}"
        first, last = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
        for low, high in (0, count), (0, first), (last + 1, x.shape[axis]):
            require(low, high, message)
    return _along(x, axis, (count,), lambda i: start + i * step)


def slice_axis(
    x: Value, axis: int, start: Size | None = None, stop: Size | None = None, step: int = 1
) -> Value:
    """`x[start:stop:step]` along an axis, by Python's rules."""
    axis = axis_of(axis, x.rank)
    extent = x.shape[axis]
    if step == 0:
        raise ModelError("a slice cannot have a step of 0")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if isinstance(bound, int) and abs(bound) >= _FAR and not sz.at_most(_FAR, extent):
            return high if bound > 0 else low
        return sz.minimum(sz.maximum(from_front(bound, extent), low), high)

    if step > 0:
        first = clamped(start, low)
        span = clamped(stop, high) - first
    else:
        first = clamped(start, high)
        span = first - clamped(stop, low)
    count = sz.ceildiv(sz.maximum(span, 0), abs(step))
    return _along(x, axis, (count,), lambda i: first + i * step)


def select(x: Value, axis: int, index: Size) -> Value:
    """`x[index]` along an axis, which goes away."""
    axis = axis_of(axis, x.rank)
    message = f"index {index} is out of range for axis {axis} of {list(x.shape)}"
    index = from_front(index, x.shape[axis])
    require(0, index, message)
    require(index + 1, x.shape[axis], message)
    return _along(x, axis, (), lambda: index)


def split(x: Value, axis: int, parts: int | Sequence[Size]) -> list[Value]:
    """Cuts an axis into a number of equal parts, or into parts of the given extents."""
    extent = x.shape[axis_of(axis, x.rank)]
    counts = [extent // parts] * parts if isinstance(parts, int) else parts
    require_equal(sum(counts), extent, f"an axis of {extent} cannot be split into {parts}")
    starts = accumulate(counts, initial=0)
    return [narrow(x, axis, start, count) for start, count in zip(starts, counts, strict=False)]


def flip(x: Value, axes: int | Sequence[int]) -> Value:
    for axis in axes_of(axes, x.rank):
        x = slice_axis(x, axis, step=-1)
    return x


def tile(x: Value, repeats: Sequence[Size]) -> Value:
    """One count of repeats for each axis."""
    shape = [n * repeat for n, repeat in zip(x.shape, repeats, strict=True)]
    return view(x, shape, lambda *index: (i % n for i, n in zip(index, x.shape, strict=True)))


def _along(x: Value, axis: int, extents: Shape, source: Callable[..., Size]) -> Value:
    """Replaces one axis by any number of new ones."""
    end = axis + len(extents)
    shape = (*x.shape[:axis], *extents, *x.shape[axis + 1 :])
    return view(x, shape, lambda *i: (*i[:axis], source(*i[axis:end]), *i[end:]))


def from_front(index: Size, extent: Size) -> Size:
    """An index that counts from the end if it is negative, even where its sign is not known."""
    return index + extent * sz.minimum(sz.maximum(-index, 0), 1)
