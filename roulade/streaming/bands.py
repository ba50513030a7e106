"""Narrows attention to the band that its mask leaves.

A reduction along one time axis of a `[T, T]` tensor can skip the elements that are proven to be its
identity. If all but a band are, the tensor is computed as `[T, W]`, from windows of its operands.
No softmax is looked for: its maximum, its sum and the matmul after it each pass this same test.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from .. import ops
from ..ir import Graph, Index, Node, Shape, Size, Symbol, Value, emit, originating
from ..ir import sizes as sz
from ..ir.indexing import any_index, axis_symbols, broadcast_index, is_axis, with_axis
from ..ir.rewrite import rewrite
from ..ops.contraction import Contract
from ..ops.elementwise import ON_VALUES, Pointwise
from ..ops.lookups import Gather
from ..ops.reductions import Reduce, identity
from ..ops.views import Copy, View
from .clock import Clock
from .elements import Element, Float, is_masked, reader
from .roles import refuse

_WIDEST = 1 << 16
NO_BAND = "relates every frame to every other, and no mask limits that to a window of fixed size"


class Band(NamedTuple):
    """Row `i` has the columns from `i // block * block - past`, which are `width`."""

    length: Size
    block: int
    past: int
    width: int

    @property
    def symbols(self) -> tuple[Symbol, Symbol]:
        return Symbol("row@band", 0, self.length - 1), Symbol("column@band", 0, self.length - 1)


def narrow_to_bands(graph: Graph, clock: Clock) -> None:
    rewrite(graph, _Bands(clock).rule)


class _Bands:
    def __init__(self, clock: Clock) -> None:
        self.clock, self.read = clock, reader()
        self.banded = cache(self._banded)

    def rule(self, node: Node) -> list[Value] | None:
        if not isinstance(node.op, Reduce | Contract):
            return None
        x = node.inputs[0]
        axes = self.clock.growing_axes(x.shape)
        if len(axes) != 2 or axes[1] != x.rank - 1 or x.shape[axes[0]] != x.shape[-1]:
            return None
        if node.op.depth != 1 if isinstance(node.op, Reduce) else axes[0] < node.op.batch:
            return None
        if isinstance(node.op, Contract) and node.inputs[1].rank != node.op.batch + 2:
            return None
        function = node.op.function if isinstance(node.op, Reduce) else "sum"
        band, axis = self._find(node, axes[0], function), axes[0]
        i, j = (symbol.size for symbol in band.symbols)
        others = (*x.shape[:axis], *x.shape[axis + 1 : -1])
        own = any_index(others)
        rows = self._at(band, x, others, (*own[:axis], i, *own[axis:], j))
        exists = self._at(band, ops.full((band.length,), True, "bool"), others, (j,))
        rows = ops.where(exists, rows, identity(function, x.dtype))
        if isinstance(node.op, Reduce):
            y = ops.reduce(function, rows, -1, keep=True)
        else:
            columns = node.inputs[1]
            shape = (*others, columns.shape[-1])
            *index, column = any_index(shape)
            taken = self._at(band, columns, shape, (*index[: node.op.batch], j, column))
            y = ops.sum_of(ops.move_axis(ops.unsqueeze(rows, -3) * taken, -3, -2), -1)
        return [ops.move_axis(y, -2, axis)]

    def _find(self, node: Node, axis: int, function: str) -> Band:
        """Reads elements at a symbolic row and gap, so that one answer holds for all lengths."""
        x = node.inputs[0]
        length, neutral = x.shape[-1], identity(function, x.dtype)

        def at(i: Size, j: Size) -> Element:
            return self.read(x, (*with_axis(any_index(x.shape), axis, i)[:-1], j))

        # Masked scores are no maximum, as long as the row has one that is not masked.
        diagonal = Symbol("row@band", 0).size
        is_open = function == "max" and at(diagonal, diagonal) is Float.DATA

        def is_skipped(i: Size, j: Size) -> bool:
            element = at(i, j)
            return element == neutral or (is_open and is_masked(element))

        found = []
        for block in self._blocks(x):
            first = Symbol("block@band", 0).size * block
            within = Symbol("within@band", 0, block - 1).size if block > 1 else 0

            def is_past(n: int, first: Size = first, within: Size = within, b: int = block) -> bool:
                """Of the columns that lie over `n` before a block. They go by blocks too."""
                column = Symbol("column@band", 0, b - 1).size if b > 1 else 0
                gap = Symbol("gap@band", -(-n // b) + 1).size * b
                return is_skipped(first + gap + within, first + column)

            def is_future(n: int, first: Size = first, within: Size = within) -> bool:
                return is_skipped(first + within, first + Symbol("gap@band", n + 1).size)

            past, future = _least(is_past), _least(is_future)
            if past is not None and future is not None:
                past = -(-past // block) * block
                found.append((future, Band(length, block, past, past + future + 1)))
        if not found or sz.at_most(length, min(band.past for _, band in found) + 1):
            refuse(node, NO_BAND)
        # The one that waits the least, on average.
        return min(found, key=lambda x: (x[0] - (x[1].block - 1) / 2, x[1].width))[1]

    def _blocks(self, x: Value) -> list[int]:
        """1, and the numbers by which a mask divides positions."""
        found, seen, pending = {1}, set[Value](), [x]
        while pending:
            if (y := pending.pop()) in seen or y.node is None:
                continue
            seen.add(y)
            if self.clock.degree(y.count) > 1 or y.dtype in ("int32", "int64"):
                pending += y.node.inputs
            if y.dtype in ("int32", "int64") and y.node.op.name in ("div", "fmod"):
                divisor = self.read(y.node.inputs[1], any_index(y.node.inputs[1].shape))
                found |= {divisor} if isinstance(divisor, int) and divisor > 0 else set()
        return sorted(found)

    def _at(self, band: Band, x: Value, shape: Shape, index: Index) -> Value:
        """`x[index]` as `[*shape, T, W]`. The index is in those axes and the band's symbols.

        All that does not follow the band is computed in the tensor's own axes, and so only once.
        """
        moving = [k for k, i in enumerate(index) if not sz.symbols(i).isdisjoint(band.symbols)]
        if any(map(is_axis, sz.symbols(*(index[k] for k in moving)))):
            return self.banded(band, x, shape, index)
        fixed = [k for k in range(x.rank) if k not in moving]
        own = tuple(x.shape[k] for k in fixed)
        places = dict(zip(fixed, any_index(own), strict=True))
        y = self.banded(band, x, own, tuple(places.get(k, i) for k, i in enumerate(index)))
        return _view(
            y, band, shape, lambda values: [sz.substitute(index[k], values) for k in fixed]
        )

    def _banded(self, band: Band, x: Value, shape: Shape, index: Index) -> Value:
        row, column = band.symbols
        if not {row, column} <= sz.symbols(*index):
            return self._operand(band, x, shape, index)
        if (node := x.node) is None:
            return self._table(band, x, shape, index)
        with originating(node.origin):
            return self._computed(band, node, shape, index)

    def _computed(self, band: Band, node: Node, shape: Shape, index: Index) -> Value:
        def at(x: Value) -> Value:
            return self._at(band, x, shape, broadcast_index(index, x.shape))

        match node.op:
            case View() as view:
                return self._at(band, node.inputs[0], shape, view.at(index))
            case Copy():
                return at(node.inputs[0])
            case Pointwise():
                return emit(node.op, list(map(at, node.inputs)))[0]
            case Gather(axis=axis) if not self.clock.is_in(*node.inputs[0].shape):
                x, places = node.inputs
                rest = with_axis(broadcast_index(index, x.shape), axis, 0)
                wide = (*shape, x.shape[axis])
                entries = self._at(band, x, wide, with_axis(rest, axis, any_index(wide)[-1]))
                picked = emit(Gather(len(shape)), [entries, ops.unsqueeze(at(places), -3)])[0]
                return ops.select(picked, -3, 0)
            case Contract(batch=batch) if not self.clock.is_in(*node.inputs[1].shape[batch:-1]):
                a, b = node.inputs
                wide = (*shape, *b.shape[batch:-1])
                depth = any_index(wide)[len(shape) :]
                left = self._at(band, a, wide, (*index[:-1], *depth))
                right = self._at(band, b, wide, (*index[:batch], *depth, index[-1]))
                order = [*range(len(shape)), -2, -1, *range(len(shape), len(wide))]
                left, right = (ops.transpose(y, order) for y in (left, right))
                return ops.sum_of(left * right, range(-len(depth), 0))
        refuse(node, NO_BAND)

    def _operand(self, band: Band, x: Value, shape: Shape, index: Index) -> Value:
        """One that follows the rows or the columns. Those that the stream lacks are zeros."""
        (row, column), axes = band.symbols, axis_symbols(shape)
        used = sz.symbols(*index)

        def source(t: Size, *place: Size) -> Iterator[Size]:
            values = dict(zip(axes, place, strict=True)) | {row: t, column: t}
            return (sz.substitute(i, values) for i in index)

        narrow = [n if axis in used else 1 for n, axis in zip(shape, axes, strict=True)]
        y = ops.view(x, (band.length if used & {row, column} else 1, *narrow), source)
        if column in used:
            y = ops.pad(y, [(band.past, band.width - band.past - 1)])

        def windows(*place: Size) -> Index:
            *rest, t, w = place
            return (t // band.block * band.block + w if column in used else t, *rest)

        return ops.view(y, (*shape, band.length, band.width), windows)

    def _table(self, band: Band, x: Value, shape: Shape, index: Index) -> Value:
        """A mask that is stored, for streams up to some length."""
        row, column = band.symbols
        position = ops.arange(band.length)
        i, j = (self._at(band, position, shape, (symbol.size,)) for symbol in band.symbols)
        leaves = {row: i, column: j} | {
            axis: ops.positions(i.shape, k) for k, axis in enumerate(axis_symbols(shape))
        }

        def leaf(n: int | Symbol) -> Value:
            if isinstance(n, int):
                return ops.as_value(n, "int64")
            return leaves[n] if n in leaves else ops.as_value(n.size, "int64")

        places = [ops.broadcast_to(sz.fold(n, leaf, ON_VALUES), i.shape) for n in index]
        return ops.take(x, places)


def _view(
    y: Value, band: Band, shape: Shape, source: Callable[[dict[Symbol, Size]], Sequence[Size]]
) -> Value:
    def place(*index: Size) -> Index:
        return (*source(dict(zip(axis_symbols(shape), index[:-2], strict=True))), *index[-2:])

    return ops.view(y, (*shape, band.length, band.width), place)


def _least(holds: Callable[[int], bool]) -> int | None:
    """The least distance from which something holds for good."""
    end = next((n for n in (4**k for k in range(9)) if n <= _WIDEST and holds(n)), None)
    return None if end is None else bisect_left(range(end), True, key=holds)
