"""Reading and writing at indices that are data. An index out of range ends the call."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roulade_runtime.faults import Fault

from ..errors import ModelError
from ..ir import Index, Node, Size, Type, Value, emit
from ..ir.indexing import broadcast_index
from ..ir.sizes import product
from . import scalar
from .checks import axis_of, require
from .elementwise import Pointwise, align, cast
from .primitive import Kind, Primitive
from .terms import Scope, Term, is_float
from .views import broadcast_shapes, broadcast_to, reshape, view


@dataclass(frozen=True)
class Bounded(Pointwise):
    """An int64 index, checked against `extent`. With `wrap`, a negative one counts from the end."""

    extent: Size
    wrap: bool

    def infer(self, node: Node) -> list[Type]:
        return [node.inputs[0].type]

    def compute(self, *terms: Term) -> Term:
        (given,) = terms
        extent = given.scope.integer(self.extent)
        i = (given < 0).pick(given + extent, given) if self.wrap else given
        outside = (i < 0) | (i >= extent)

        def failed() -> Term:
            culprit = outside.pick(given, 2**63 - 1).across_lanes("smin")
            return outside.pick(scalar.fail(i, Fault.INDEX, culprit, extent), i)

        return i.scope.choose(outside.in_any_lane(), failed, lambda: i)

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray | None:
        assert isinstance(self.extent, int)
        index = arrays[0] + self.extent * ((arrays[0] < 0) & self.wrap)
        return index if ((index >= 0) & (index < self.extent)).all() else None

    def may_fail(self, node: Node) -> bool:
        return True


@dataclass(frozen=True)
class Gather(Primitive):
    """NumPy's `take_along_axis`, on indices that are already checked."""

    axis: int

    def infer(self, node: Node) -> list[Type]:
        x, indices = node.inputs
        others = (*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :])
        return [Type(broadcast_shapes(others, indices.shape), x.dtype)]

    def element(self, node: Node, index: Index, scope: Scope) -> Term:
        x, indices = node.inputs
        source = list(broadcast_index(index, x.shape))
        given = scope.read(indices, broadcast_index(index, indices.shape))
        source[self.axis] = inside(given, x.shape[self.axis])
        return scope.read(x, tuple(source))

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return np.take_along_axis(arrays[0], arrays[1], self.axis)

    def lift(self, operands: list[Value]) -> Value:
        return emit(Gather(self.axis + 1), operands)[0]


@dataclass(frozen=True)
class Scatter(Primitive):
    """A copy of a matrix in which, in order, row `rows[k]` is combined with `updates[k]`.

    `combine` is "replace", "add", "mul", "maximum" or "minimum".
    """

    combine: str
    kind = Kind.OPAQUE

    def infer(self, node: Node) -> list[Type]:
        return [node.inputs[0].type]

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        result, rows, updates = np.array(arrays[0]), *arrays[1:]
        if self.combine == "replace":
            result[rows] = updates
        else:
            getattr(np, self.combine.replace("mul", "multiply")).at(result, rows, updates)
        return result

    def flops(self, node: Node) -> Size:
        return node.inputs[2].count


def inside(index: Term, extent: Size) -> Size:
    """A checked index, clamped as well: no values, not even a trial's, lead out of bounds."""
    last = index.scope.integer(extent - 1)
    return index.scope.as_index(scalar.maximum(scalar.minimum(index, last), index.like(0)), extent)


def bounded(indices: Value, extent: Size, wrap: bool = True) -> Value:
    """Indices as int64 in `range(extent)`, or an InputError at run time."""
    if is_float(indices.dtype) or indices.dtype == "bool":
        raise ModelError(f"indices must be integers, got {indices.dtype}")
    return emit(Bounded(extent, wrap), [cast(indices, "int64")])[0]


def take_along(x: Value, indices: Value, axis: int, wrap: bool = True) -> Value:
    """`result[i, j] = x[i, indices[i, j]]` for axis 1. The other axes broadcast."""
    axis = axis_of(axis, x.rank)
    if indices.rank != x.rank:
        raise ModelError(f"indices of rank {indices.rank} do not fit a tensor of rank {x.rank}")
    others = view(x, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), lambda *index: index)
    return _gather(x, align(others, bounded(indices, x.shape[axis], wrap))[1], axis)


def take(x: Value, indices: Value | Sequence[Value], axis: int = 0, wrap: bool = True) -> Value:
    """`x[:, indices]` for axis 1. Several index tensors broadcast, and take an axis each."""
    axis = axis_of(axis, x.rank)
    indices = [indices] if isinstance(indices, Value) else indices
    before, extents = x.shape[:axis], x.shape[axis : axis + len(indices)]
    after = x.shape[axis + len(indices) :]
    rows = _linear(indices, extents, wrap)
    table = reshape(x, (*before, product(extents), *after))
    column = reshape(rows, (*(1,) * len(before), rows.count, *(1,) * len(after)))
    return reshape(_gather(table, column, axis), (*before, *rows.shape, *after))


def put(
    x: Value, indices: Sequence[Value], updates: Value, combine: str = "replace", wrap: bool = True
) -> Value:
    """A copy of `x` after `x[*indices] = updates`, or `+=` and the like: see `Scatter`."""
    if updates.dtype != x.dtype:
        raise ModelError(f"{updates.dtype} cannot be written into a tensor of {x.dtype}")
    if x.dtype == "bool":
        combine = {"add": "maximum", "mul": "minimum"}.get(combine, combine)
    extents, after = x.shape[: len(indices)], x.shape[len(indices) :]
    rows = _linear(indices, extents, wrap)
    updates = broadcast_to(updates, (*rows.shape, *after))
    if 0 in updates.shape:
        return x
    _require_target(product(extents), rows)
    width = product(after)
    table, updates = reshape(x, (product(extents), width)), reshape(updates, (rows.count, width))
    operands = [table, reshape(rows, (rows.count,)), updates]
    return reshape(emit(Scatter(combine), operands)[0], x.shape)


def _gather(x: Value, indices: Value, axis: int) -> Value:
    _require_target(x.shape[axis], indices)
    return emit(Gather(axis), [x, indices])[0]


def _require_target(extent: Size, indices: Value) -> None:
    require(indices.count, indices.count * extent, "an empty axis cannot be indexed")


def _linear(indices: Sequence[Value], extents: Sequence[Size], wrap: bool) -> Value:
    if len(indices) != len(extents):
        raise ModelError(f"{len(indices)} index tensors are too many for {len(extents)} axes")
    rows = bounded(indices[0], extents[0], wrap)
    for index, extent in zip(indices[1:], extents[1:], strict=True):
        rows = rows * extent + bounded(index, extent, wrap)
    return rows
