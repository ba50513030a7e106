"""Restricts a kernel that works on all trips of a loop to a block of them.

The restriction is pushed from the results back to the operands. It gets there if no element depends
on another trip's, as in a matmul whose rows are the trips.
"""

from dataclasses import replace
from typing import NamedTuple

from ..ir import Graph, Node, Op, Shape, Size, Symbol, Value
from ..ir.indexing import any_index, axis_symbols, with_axis
from ..ir.sizes import substitute, symbols
from ..ops.concatenation import Concat
from ..ops.contraction import Contract
from ..ops.elementwise import Pointwise
from ..ops.primitive import Kind
from ..ops.reductions import Reduce
from ..ops.views import Copy, View
from .groups import kind_of
from .kernels import Kernel, Task


class BlockInput(NamedTuple):
    place: int  # Among those of the whole kernel.
    by_rows: bool  # Whether the block gets only its own rows of it.


class Block(NamedTuple):
    """The last two symbols of `task` are the block's first row, and how many it has."""

    task: Task
    operands: list[BlockInput]

    def of(self, rows: int) -> Task:
        """The task, to be scheduled for so many rows."""
        *_, first, count = self.task.symbols
        return replace(self.task, sizes=self.task.sizes | {first: 0, count: rows})


class _Mixes(Exception):
    """A row depends on others."""


def block_of(node: Node, trips: Size) -> Block | None:
    """If each result of a call has a row for each trip, which it computes from that trip alone."""
    assert isinstance(node.op, Kernel)
    task, sizes = node.op.task, dict(zip(node.op.task.symbols, node.op.arguments, strict=True))
    extents = {x.shape[outermost(x.shape)] if x.rank else 1 for x in task.graph.outputs}
    if task.kind not in (Kind.ELEMENTWISE, Kind.REDUCE, Kind.MATMUL) or len(extents) > 1:
        return None
    (extent,) = extents
    if extent == 1 or substitute(extent, sizes) != trips:
        return None
    try:
        return _Restriction(task, extent).block()
    except _Mixes:
        return None


def outermost(shape: Shape) -> int:
    """The first axis that is not of extent 1."""
    return next((axis for axis, extent in enumerate(shape) if extent != 1), 0)


class _Restriction:
    def __init__(self, task: Task, extent: Size) -> None:
        self.task, self.extent, self.graph = task, extent, Graph()
        self.first, self.count = (Symbol(f"s{len(task.symbols) + low}", low) for low in (0, 1))
        self.operands: list[BlockInput] = []
        self._copies: dict[tuple[Value, int | None], Value] = {}

    def block(self) -> Block:
        task = self.task
        self.graph.outputs = [self._rows(x, outermost(x.shape)) for x in task.graph.outputs]
        places = [operand.place for operand in self.operands]
        packed = None if task.packed is None else places.index(task.packed)
        own = [*task.symbols, self.first, self.count]
        block = Task(self.graph, own, task.kind, task.parts, packed, task.pattern, task.sizes)
        block.constants = {
            k: task.constants[n] for k, n in enumerate(places) if n in task.constants
        }
        block.looped = True
        return Block(block, self.operands)

    def _rows(self, x: Value, axis: int | None) -> Value:
        """The block's part of `x` along an axis, or with None all of it."""
        if x.data is None and (x, axis) not in self._copies:
            others = (x.node and kind_of(x.node) not in (Kind.FREE, Kind.ELEMENTWISE)) and any(
                y is x for y, _ in self._copies
            )
            if others:  # A kernel has its matmul, or a reduction, once.
                raise _Mixes
            self._copies[x, axis] = self._computed(x, axis) if x.node else self._given(x, axis)
        return self._copies.get((x, axis), x)

    def _given(self, x: Value, axis: int | None) -> Value:
        if axis not in (None, outermost(x.shape)):
            return self._view(View(x.shape, any_index(x.shape)), x, axis, "")
        self.operands.append(BlockInput(self.task.graph.inputs.index(x), axis is not None))
        self.graph.inputs.append(Value(self._shape(x.shape, axis), x.dtype))
        return self.graph.inputs[-1]

    def _computed(self, x: Value, axis: int | None) -> Value:
        node = x.node
        assert node
        if axis is None and kind_of(node) not in (Kind.FREE, Kind.ELEMENTWISE):
            raise _Mixes  # Each block would do it again.
        if axis is not None and isinstance(node.op, View):
            return self._view(node.op, node.inputs[0], axis, node.origin)
        axes = [None] * len(node.inputs) if axis is None else self._axes(node, axis)
        inputs = [self._rows(y, own) for y, own in zip(node.inputs, axes, strict=True)]
        return self._add(node.op, inputs, self._shape(x.shape, axis), x.dtype, node.origin)

    def _axes(self, node: Node, axis: int) -> list[int | None]:
        """The axis of each operand that becomes this one of the result."""
        op, rank = node.op, node.output.rank
        if isinstance(op, Contract) and op.batch <= axis < rank - 1:
            return [axis, None]
        if (
            isinstance(op, Pointwise | Copy)
            or (isinstance(op, Contract) and axis < op.batch and self.task.packed is None)
            or (isinstance(op, Reduce) and axis < rank - op.depth)
            or (isinstance(op, Concat) and axis != op.axis)
        ):
            return [None if x.shape[axis] == 1 else axis for x in node.inputs]
        raise _Mixes

    def _view(self, op: View, base: Value, axis: int, origin: str) -> Value:
        row, shape = axis_symbols(op.shape)[axis], self._shape(op.shape, axis)
        moving = [k for k, entry in enumerate(op.source) if row in symbols(entry)]
        index, own = any_index(shape), None
        if [(op.source[k], base.shape[k]) for k in moving] == [(row.size, self.extent)] and (
            base.node or moving == [outermost(base.shape)]
        ):
            (own,) = moving
        elif moving and base.node:
            raise _Mixes
        else:  # It looks for its rows in all of an operand.
            index = with_axis(index, axis, index[axis] + self.first.size)
        view = View(shape, op.at(index))
        return self._add(view, [self._rows(base, own)], shape, base.dtype, origin)

    def _add(self, op: Op, inputs: list[Value], shape: Shape, dtype: str, origin: str) -> Value:
        self.graph.nodes.append(node := Node(op, inputs, origin=origin))
        node.outputs = [Value(shape, dtype, node)]
        return node.output

    def _shape(self, shape: Shape, axis: int | None) -> Shape:
        return shape if axis is None else with_axis(shape, axis, self.count.size)
