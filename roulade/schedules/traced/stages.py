"""A task as stages, each of which is one block of TensorIR: operands, reductions and outputs.

The stages of a task share its *row* axes, and one reads another only in its own row. So rows can be
padded, skipped and taken in chunks, whatever a schedule has done with their loops.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

from ...codegen import Target
from ...ir import Node, Shape, Size, Symbol, Value
from ...ir import sizes as sz
from ...ir.indexing import broadcast_index, flatten, unflatten
from ...ops.contraction import Contract
from ...ops.elementwise import Elementwise, Pointwise
from ...ops.primitive import Kind
from ...ops.reductions import Reduce
from ...ops.views import Copy, View
from ...partition import Task
from ...partition.groups import kind_of

_REDUCTION_LIMIT = 3  # Each multiplies the design spaces by five.
_WASTE = 1.07  # The most by which padding lengthens an axis, unless it is to fill a vector.
_ROW_TILES = (8, 6)  # What an axis is padded to a multiple of, if it can be.


class Declined(Exception):
    """A task cannot be stated as blocks, or a schedule cannot be written as a kernel."""


@dataclass(eq=False)
class Axis:
    symbol: Symbol
    extent: Size
    stated: int  # Its extent in TensorIR: the typical one, and perhaps padding.


class Element(NamedTuple):
    value: Value
    position: Size

    def at(self, indices: Mapping[Symbol, Size]) -> "Element":
        return Element(self.value, sz.recombine(sz.substitute(self.position, indices)))


@dataclass(frozen=True, eq=False)
class Stage:
    axes: tuple[Axis, ...]
    element: Element  # What it computes, in terms of its axes.

    @cached_property
    def reads(self) -> dict[Element, Size]:
        """What its pointwise operators read, and where that lies under its views."""
        return _reads([self.element])


class Operand(Stage):
    """A copy of what the main stage reads, laid out for its vectors. A schedule may inline it."""

    @property
    def is_strided(self) -> bool:
        return sz.stride(_viewed(self.element).position, self.axes[-1].symbol) != 1


class Output(Stage):
    pass


@dataclass(frozen=True, eq=False)
class Reduction(Stage):
    function: str
    window: tuple[Axis, ...]
    factors: tuple[Element, ...]  # It combines one element, or sums the product of two.

    @cached_property
    def reads(self) -> dict[Element, Size]:
        return _reads(self.factors)


class Stages:
    def __init__(self, task: Task, target: Target) -> None:
        nodes = [n for n in task.graph.nodes if kind_of(n) not in (Kind.FREE, Kind.ELEMENTWISE)]
        if target.device or task.pattern:
            raise Declined("it is sparse, or for a GPU")
        if not all(type(node.op) in (Reduce, Contract) for node in nodes):
            raise Declined("it has more than elementwise operators, reductions and matmuls")
        if len(nodes) > _REDUCTION_LIMIT:
            raise Declined("it has too many reductions")
        if any(node.inputs[-1].dtype == "uint16" != node.output.dtype for node in nodes):
            raise Declined("its weight is in bfloat16")
        self.task, self._numbers = task, count()
        # TVM does not factor a reduction whose result has no axis.
        self.rows = self._axes(_row_shape(task, nodes)) or (Axis(Symbol("a", 0, 0), 1, 1),)
        self.reductions = [self._reduction(node) for node in nodes]
        outputs = [Output(*self._by_rows(x)) for x in task.graph.outputs]
        self.main: Stage = (self.reductions or outputs)[0]
        self.operands = self._reused(self.reductions[0], target) if nodes else self._transposed()
        # A matmul's constant weight is an operand that is copied when compiling.
        packed = None if task.packed is None else task.graph.inputs[task.packed]
        self.weight = next((x for x in self.operands if x.element.value is packed), None)
        copied = [operand for operand in self.operands if operand is not self.weight]
        self.all: list[Stage] = [*copied, *self.reductions, *outputs]
        if packed is not None and (self.pinned or not self.weight):
            raise Declined("its weight would need two layouts")

    @property
    def pinned(self) -> dict[Size, int]:
        """The symbolic extents that are not of rows. The stages hold only at these values."""
        windows = (axis for stage in self.reductions for axis in stage.window)
        axes = (*windows, *(axis for stage in self.all for axis in stage.axes))
        others = (axis for axis in axes if axis not in self.rows)
        return {axis.extent: axis.stated for axis in others if not isinstance(axis.extent, int)}

    def name(self, stage: Stage) -> str:
        """Of its block, and of the buffer that the block writes."""
        return f"s{self.all.index(stage)}"

    def find(
        self, element: Element, reader: Stage, at: Mapping[Symbol, Size]
    ) -> tuple[Stage, Size] | None:
        """The stage that has an element, and the element's column in the reader's row."""
        for operand in self.operands if reader is self.main else ():
            if operand.element.value is element.value and operand.element.at(at) == element:
                return operand, 0
        for stage in self.reductions:
            if stage.element.value is element.value:
                start = {x.symbol: at.get(x.symbol, 0) * (x in self.rows) for x in stage.axes}
                return stage, element.position - stage.element.at(start).position
        return None

    def _axes(self, shape: Shape) -> tuple[Axis, ...]:
        if any(self.task.typical(extent) < 1 for extent in shape):
            raise Declined("it is empty at the typical sizes")
        return tuple(
            Axis(Symbol(f"a{next(self._numbers)}", 0, n - 1), n, self.task.typical(n))
            for n in shape
            if n != 1
        )

    def _by_rows(self, x: Value) -> tuple[tuple[Axis, ...], Element]:
        """Axes for all of a value: the rows, and one more if it has several elements in each."""
        columns, rest = sz.divide(x.count, sz.product(axis.extent for axis in self.rows))
        if rest != 0:
            raise Declined("its results do not have the same rows")
        axes = self.rows + self._axes((columns,))
        return axes, Element(x, _position(axes))

    def _reduction(self, node: Node) -> Reduction:
        axes, element = self._by_rows(node.output)
        if isinstance(node.op, Reduce):
            (x,) = node.inputs
            window = self._axes(x.shape[-node.op.depth :])
            factors = _factors(node.op.function, Element(x, _position(axes + window)))
            return Reduction(axes, element, node.op.function, window, factors)
        assert isinstance(node.op, Contract)
        (a, b), (batch, _, depth, _) = node.inputs, node.op.extents(node)
        window, index = self._axes(depth), unflatten(element.position, node.output.shape)
        k = unflatten(_position(window), depth)
        left, right = (*index[:-1], *k), (*index[: len(batch)], *k, index[-1])
        factors = Element(a, flatten(left, a.shape)), Element(b, flatten(right, b.shape))
        return Reduction(axes, element, "sum", window, factors)

    def _reused(self, stage: Reduction, target: Target) -> list[Operand]:
        """What the reduction reads along its vectors, and again for other rows.

        If there is any, it is worth tiling. Tiles divide their axes, so these are padded.
        """
        *others, last = stage.axes
        packed = [self.task.graph.inputs[k] for k in {self.task.packed} if k is not None]
        operands, is_direct = [], False
        for element, position in stage.reads.items():
            used = sz.symbols(position)
            is_shared = element.value in packed or any(x.symbol not in used for x in others)
            if last.symbol in used and is_shared and any(x.symbol in used for x in stage.window):
                axes = tuple(x for x in (*others, *stage.window, last) if x.symbol in used)
                operands.append(Operand(axes, element))
            else:
                is_direct |= last.symbol in used
        lanes = target.lanes(stage.element.value.dtype)
        if operands and last in self.rows and not is_direct:
            whole = -(-last.stated // lanes) * lanes
            last.stated = _padded(whole, [lanes * n for n in (3, 2)])
        for axis in others[-1:] if operands else ():
            axis.stated = _padded(axis.stated, _ROW_TILES)
        return operands

    def _transposed(self) -> list[Operand]:
        """What an elementwise stage reads across the rows in which it lies."""
        *others, last = self.main.axes
        return [
            Operand((*(x for x in others if x is not along), along, last), element)
            for element, position in self.main.reads.items()
            if sz.stride(position, last.symbol) not in (0, 1, None)
            for along in [x for x in others if sz.stride(position, x.symbol) == 1][:1]
        ]


def _row_shape(task: Task, reductions: Sequence[Node]) -> Shape:
    """A matmul's columns count as rows too, unless its epilogue combines several."""
    if not reductions:
        return task.graph.outputs[-1].shape
    result = reductions[0].output
    is_plain = task.parts == 1 and all(x.count == result.count for x in task.graph.outputs)
    return result.shape if is_plain else result.shape[:-1]


def _position(axes: Sequence[Axis]) -> Size:
    return flatten([axis.symbol.size for axis in axes], [axis.extent for axis in axes])


def _operands(element: Element) -> list[Element]:
    """What an element of a view or of a pointwise operator is made of."""
    x, index = element.value, unflatten(element.position, element.value.shape)
    assert x.node
    return [
        Element(
            y,
            flatten(
                x.op.at(index) if isinstance(x.op, View) else broadcast_index(index, y.shape),
                y.shape,
            ),
        )
        for y in x.node.inputs
    ]


def _factors(function: str, element: Element) -> tuple[Element, ...]:
    """A sum of products takes one instruction for each."""
    inner = _viewed(element)
    is_product = function == "sum" and inner.value.op == Elementwise("mul")
    return tuple(_operands(inner)) if is_product else (element,)


def _viewed(element: Element) -> Element:
    while isinstance(element.value.op, View | Copy):
        (element,) = _operands(element)
    return element


def _reads(elements: Sequence[Element]) -> dict[Element, Size]:
    pending, seen, found = list(elements), set(elements), {}
    while pending:
        inner = _viewed(element := pending.pop())
        if isinstance(inner.value.op, Pointwise):
            fresh = [x for x in dict.fromkeys(_operands(inner)) if x not in seen]
            pending += fresh
            seen.update(fresh)
        else:
            found[element] = inner.position
    return found


def _padded(extent: int, tiles: Sequence[int]) -> int:
    rounded = (-(-extent // tile) * tile for tile in tiles)
    return min((n for n in rounded if n <= extent * _WASTE), default=extent)
