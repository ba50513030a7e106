"""Turns a lookup whose indices follow from a loop's index into a view, however it was written."""

import operator

import numpy as np

from .. import ops
from ..ir import Graph, Loop, Node, Require, Size, Value, emit
from ..ir import sizes as sz
from ..ir.control import is_index
from ..ir.indexing import any_index, axis_symbols, broadcast_index, map_index, strides, with_axis
from ..ir.ranges import bounds, is_within
from ..ir.rewrite import rewrite
from ..ops.arithmetic import Arithmetic
from ..ops.concatenation import Concat
from ..ops.elementwise import Cast, Elementwise, Iota
from ..ops.lookups import Bounded, Gather
from ..ops.views import Copy, View

_OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
_DEPTH = 40  # Of the nodes that one index is followed through.


class Subscripts:
    """Gives an element of a tensor of indices as a size, whatever the tensor's shape."""

    def __init__(self) -> None:
        self._arithmetic = Arithmetic()
        self._found: dict[tuple[Value, tuple[Size, ...]], Size | None] = {}

    def at(self, x: Value, index: tuple[Size, ...], depth: int = 0) -> Size | None:
        if (x, index) not in self._found:
            followed = x.dtype in ("int32", "int64") and depth < _DEPTH
            self._found[x, index] = self._element(x, index, depth + 1) if followed else None
        return self._found[x, index]

    def _element(self, x: Value, index: tuple[Size, ...], depth: int) -> Size | None:
        if x.data is not None:
            return _progression(x.data, index)
        if x.count == 1 and (found := self._arithmetic.known(x)):
            return found[0]
        inputs = x.node.inputs if x.node else []
        match x.op:
            case Iota(start=start):
                return start + index[0]
            case View() as view:
                return self.at(inputs[0], view.at(index), depth)
            case Cast() | Copy():
                return self.at(inputs[0], index, depth)
            case Bounded(extent=extent):
                i = self.at(inputs[0], index, depth)
                return i if i is not None and is_within(i, extent) else None
            case Elementwise(function) if function in _OPERATORS:
                terms = [self.at(y, broadcast_index(index, y.shape), depth) for y in inputs]
                return None if None in terms else _OPERATORS[function](*terms)
            case Concat(axis):
                place = index[axis]
                for y in inputs:
                    if is_within(place, y.shape[axis]):
                        return self.at(y, with_axis(index, axis, place), depth)
                    place -= y.shape[axis]
        return None


def resolve_subscripts(graph: Graph) -> None:
    if not any(isinstance(node.op, Loop) and node.op.index for node in graph.walk()):
        return
    subscripts = Subscripts()

    def rule(node: Node) -> list[Value] | None:
        if not isinstance(node.op, Bounded | Gather):
            return None
        indices = node.inputs[-1]
        i = subscripts.at(indices, any_index(indices.shape))
        if i is None or not any(map(is_index, sz.symbols(i))):
            return None
        if isinstance(node.op, Bounded):
            return _checked(indices, i, node.op)
        x, axis = node.inputs[0], node.op.axis

        def source(*index: Size) -> tuple[Size, ...]:
            (row,) = map_index((i,), indices.shape, broadcast_index(index, indices.shape))
            return with_axis(index, axis, row)

        return [ops.view(x, node.output.shape, source)]

    rewrite(graph, rule)


def _checked(indices: Value, i: Size, op: Bounded) -> list[Value] | None:
    """The indices, with a rule about sizes in place of the check of each."""
    if strides(i, indices.shape) is None:
        return None
    low = high = i
    for axis in axis_symbols(indices.shape):
        low, high = bounds(low, axis)[0], bounds(high, axis)[1]
    if op.wrap and sz.at_most(high, -1):
        indices, low, high = indices + op.extent, low + op.extent, high + op.extent
    elif op.wrap and not sz.at_most(0, low):
        return None
    for guard in low, op.extent - 1 - high:
        guard = guard if sz.at_most(1, indices.count) else sz.maximum(guard, -indices.count)
        if not sz.at_most(0, guard):
            emit(Require(guard, f"an index is out of range for an axis of {op.extent}"), [])
    return [indices]


def _progression(data: np.ndarray, index: tuple[Size, ...]) -> Size | None:
    """An element of a constant that rises evenly along each axis that the index leaves open."""
    data = data[tuple(i if isinstance(i, int) else slice(None) for i in index)].astype("int64")
    if data.size == 0:
        return None
    element: Size = int(data.flat[0])
    for axis, i in enumerate(i for i in index if not isinstance(i, int)):
        steps = np.unique(np.diff(data, axis=axis))
        if len(steps) > 1:
            return None
        element += i * int(steps.sum())
    return element
