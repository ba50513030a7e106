"""What the forms of a stencil share: how its operands are read, and the sum of a tile.

An index here is one of the reduction's operand: that of an output, and then a place in its window.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from ....codegen import Builder, Target
from ....codegen.statements import Divergent, Variable
from ....ir import Index, Shape, Size, Value
from ....ir.indexing import any_index, axis_symbols, broadcast_index, flatten, map_index, with_axis
from ....ir.sizes import product, symbols, terms
from ....ops.elementwise import Elementwise
from ....ops.reductions import COMBINE, SHORT, Reduce, identity
from ....ops.terms import Term, literal
from ....ops.views import base_of, source_of
from ....partition import Task
from ...segments import FLOAT32_LENGTH
from ...template import Knobs
from ..loops import LINE
from ..matmul.dense import CACHE_BYTES
from ..rows import Rows

LONGEST_UNROLL = 8  # Taps along one axis of the window that are written out.


class Factor(NamedTuple):
    base: Value
    source: Index  # For `any_index(shape)`.
    shape: Shape

    def at(self, index: Index) -> Index:
        return map_index(self.source, self.shape, index)

    def entry_of(self, axis: int | None) -> int | None:
        """The first axis of the base along which an axis of the index moves."""
        return next((k for k, i in enumerate(self.source) if axis in self.axes_in(i)), None)

    def axes_in(self, entry: Size) -> list[int]:
        return [k for k, x in enumerate(axis_symbols(self.shape)) if x in symbols(entry)]


def sliding(task: Task) -> tuple[Factor, Factor | None] | None:
    """The taps and the weights of a task that is one short reduction over sliding windows."""
    node, graph = task.anchor, task.graph
    if not isinstance(node.op, Reduce) or sum(isinstance(n.op, Reduce) for n in graph.nodes) > 1:
        return None
    (x,), rank = node.inputs, node.output.rank - node.op.depth
    operands, index, longest = [x], any_index(x.shape), FLOAT32_LENGTH
    products = base_of(x).node
    if products and products.op == Elementwise("mul") and node.op.function == "sum":
        operands, index, longest = products.inputs, source_of(x), SHORT
    length = product(x.shape[rank:])
    if not isinstance(length, int) or length > longest or x.dtype == "bool":
        return None
    if any(y.count != node.output.count for y in graph.outputs):
        return None

    def slides(factor: Factor) -> bool:
        return any(
            axes[0] < rank <= axes[-1] for axes in map(factor.axes_in, factor.source) if axes
        )

    factors = [
        Factor(base_of(y), source_of(y, broadcast_index(index, y.shape)), x.shape) for y in operands
    ]
    taps, *weights = sorted(factors, key=slides, reverse=True)
    return (taps, weights[0] if weights else None) if slides(taps) else None


class Stencil(Rows):
    def __init__(self, task: Task, target: Target, taps: Factor, weights: Factor | None) -> None:
        super().__init__(task, target)
        self.taps, self.weights, self.shape = taps, weights, taps.shape
        self.node, self.dtype = task.anchor, task.anchor.output.dtype
        assert isinstance(self.node.op, Reduce)
        self.function, self.rank = self.node.op.function, len(self.shape) - self.node.op.depth
        self.window = {k: task.typical(self.shape[k]) for k in range(self.rank, len(self.shape))}
        # The axes of the output that are more than 1 long. Vectors lie along the last.
        *self.outer, self.last = (k for k in range(self.rank) if self.shape[k] != 1)

    def choices(self) -> dict[str, list[int]]:
        return super().choices() | {"fetch_maps": [0, 1]}

    def guess(self) -> Knobs:
        return super().guess() | {"fetch_maps": int(self.task.nbytes > CACHE_BYTES)}

    def write(self, code: Builder, knobs: Knobs) -> None:
        try:
            with code.scoped():
                self.write_tiles(code, knobs)
        except Divergent:
            code.computed.clear()
            super().write(code, knobs)

    def write_tiles(self, code: Builder, knobs: Knobs) -> None:
        raise NotImplementedError

    def extent(self, axis: int | None) -> Size:
        return 1 if axis is None else self.shape[axis]

    def weighs(self, axis: int) -> bool:
        """Whether the weights vary along an axis."""
        return self.weights is not None and self.weights.entry_of(axis) is not None

    def partner(self, axis: int | None) -> int | None:
        """The axis of the window that slides along an axis of the output."""
        entry = self.taps.entry_of(axis)
        axes = [] if entry is None else self.taps.axes_in(self.taps.source[entry])
        return next((k for k in reversed(axes) if k in self.window), None)

    def totals(self, code: Builder, count: int, lanes: int) -> list[Variable]:
        first = literal(code, identity(self.function, self.dtype), self.dtype)
        return code.variables(count, first, lanes)

    @contextmanager
    def window_loops(self, code: Builder, unrolled: Sequence[int | None]) -> Iterator[Index]:
        """Loops over the window's other axes. Yields an index that is 0 on all the rest."""
        with ExitStack() as loops:
            extents = (1 if k in unrolled else n for k, n in self.window.items())
            yield (0,) * self.rank + tuple(loops.enter_context(code.loop(n)) for n in extents)

    def add(
        self,
        steps: Sequence[tuple[Variable, Index]],
        tap: Callable[[Index], Term],
        weight: Callable[[Index], Term],
    ) -> None:
        """Adds to each total its term at an index. The weights stay in registers, and each tap
        passes through one, in the order of memory: so an output rounds alike in any tile."""
        uses = defaultdict[Index, list[tuple[Variable, Index]]](list)
        for total, index in steps:
            uses[self.taps.at(index)].append((total, index))
        weight, held = cache(weight), dict[Index, Index]()
        for source in sorted(uses, key=lambda at: [terms(i).get((), 0) for i in at]):
            term = tap(uses[source][0][1])
            for total, index in uses[source]:
                if self.weights is None:
                    total.set(COMBINE[self.function](total.get(), term))
                else:
                    factor = weight(held.setdefault(self.weights.at(index), index))
                    total.set(term.fma(factor, total.get()))

    def prefetch(
        self, code: Builder, start: Index, sides: Mapping[int | None, int], width: int
    ) -> None:
        """Asks for the lines that a tile will write, so that they arrive while it is summed."""
        with ExitStack() as loops:
            offsets = {axis: loops.enter_context(code.loop(n)) for axis, n in sides.items()}
            place = flatten(moved(start, offsets)[: self.rank], self.shape[: self.rank])
            for x in self.task.graph.outputs:
                for column in range(0, width, LINE // np.dtype(x.dtype).itemsize):
                    code.prefetch(code.memory[x], place + column)

    def finish(self, code: Builder, index: Index, total: Term) -> None:
        """Computes and stores the outputs at an index."""
        code.computed[self.node.output] = lambda _: total
        for x in self.task.graph.outputs:
            code.write(x, flatten(index[: self.rank], self.shape[: self.rank]))


def moved(index: Index, offsets: Mapping[int | None, Size]) -> Index:
    """An axis of None is one that the stencil lacks."""
    for axis, offset in offsets.items():
        if axis is not None:
            index = with_axis(index, axis, index[axis] + offset)
    return index
