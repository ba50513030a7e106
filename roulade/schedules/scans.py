"""What the kernel of a scan does on any machine, at the points of the channels that it is given.

The state and what a trip keeps (see `KeptValues`) lie in small buffers. A trip fills those in
order, and then writes its rows. A subclass says how the elements of one value are gone through.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property

from ..codegen import Builder
from ..codegen.statements import Memory, Variable
from ..controlflow.channels import Channels, KeptValues, Scan, stacked
from ..ir import Index, Node, Size, Value
from ..ir.indexing import broadcast_index, flatten
from ..ir.sizes import product
from ..ops.elementwise import Elementwise
from ..ops.primitive import static
from ..ops.reductions import COMBINE, Reduce, identity
from ..ops.terms import Term, literal
from .segments import accumulator
from .template import Template

# Of an element's index, and of which lanes are new, if the vector overlaps the one before.
Visit = Callable[[Index, Term | None], None]


class ScanTemplate(Template):
    @cached_property
    def node(self) -> Node:
        return self.task.graph.nodes[-1]

    @cached_property
    def loop(self) -> Scan:
        assert isinstance(self.node.op, Scan)
        return self.node.op

    @cached_property
    def channels(self) -> Channels:
        return Channels(self.node)

    @cached_property
    def values(self) -> KeptValues:
        return KeptValues(self.node)

    @cached_property
    def point_bytes(self) -> int:
        return self.task.typical(self.values.nbytes(self.channels))

    def inner(self, x: Value) -> tuple[int, ...]:
        return static(self.channels.inner(x))


class Steps:
    def __init__(self, template: ScanTemplate, code: Builder) -> None:
        self.template, self.code = template, code
        self.channels, self.values = template.channels, template.values
        self.node, self.body = template.node, template.node.bodies[0]
        self.point: Index = ()  # Where in the channels the code is: the first point, of a vector.
        self.buffers: dict[Value, Memory] = {}

    def allocate(self, x: Value) -> Memory:
        raise NotImplementedError

    def slot(self, x: Value, place: Size) -> Size:
        """Where in its buffer an element of a value lies, by its place within one point."""
        raise NotImplementedError

    def each(self, x: Value, visit: Visit) -> None:
        """Visits the elements of a value at the present points."""
        raise NotImplementedError

    def reserve(self) -> None:
        for x in (*self.body.inputs, *self.values.kept):
            shared = self.values.in_place.get(x)
            self.buffers[x] = self.allocate(x) if shared is None else self.buffers[shared]

    def start(self) -> None:
        for x, first in zip(self.body.inputs, self.node.inputs, strict=True):
            self.fill(x, first)

    def trip(self, count: Size, writes: bool = True) -> None:
        """The trip that has `count` others before it."""
        code, loop, carried = self.code, self.template.loop, self.body.inputs
        assert loop.trips is not None
        t = code.name(loop.trips - 1 - count if loop.reverse else count, 0, loop.trips - 1)
        if loop.index:
            code.symbols[loop.index] = code.integer(t)
        for x in self.values.kept:
            code.held.pop(x, None)
        for x in self.values.kept:
            self.compute(x)
        for row, whole in zip(self.values.rows, self.node.outputs[len(carried) :], strict=True):
            if writes:
                self._write(row, whole, t)
        for x, after in zip(carried, self.body.outputs, strict=False):
            if after not in self.values.in_place:
                self.fill(x, after)

    def finish(self) -> None:
        for x, last in zip(self.body.inputs, self.node.outputs, strict=False):
            self._write(x, last)

    def compute(self, x: Value) -> None:
        if isinstance(x.op, Reduce):
            self.fill(x, x, lambda index: self.reduced(x, index))
        else:
            self.fill(x, x)

    def fill(self, x: Value, source: Value, element: Callable[[Index], Term] | None = None) -> None:
        """Fills the buffer of `x`, which is read from there afterwards."""

        def store(index: Index, fresh: Term | None) -> None:
            term = element(index) if element else self.code.read(source, index)
            if fresh is not None and x in self.values.in_place:
                term = fresh.pick(term, self.load(x, index))
            self.code.store(self.buffers[x], self.position(x, index), term)

        with self.code.scoped():
            self.each(x, store)
        self.code.held[x] = lambda index: self.load(x, index)

    def load(self, x: Value, index: Index) -> Term:
        return self.code.load(self.buffers[x], self.position(x, index))

    def position(self, x: Value, index: Index) -> Size:
        inner = [i if c is None else 0 for i, c in zip(index, self.channels.of(x), strict=True)]
        return self.slot(x, flatten(inner, self.template.inner(x)))

    def reduced(self, x: Value, index: Index) -> Term:
        """One element of a reduction, summed in order."""
        assert x.node and isinstance(x.op, Reduce)
        code, window = self.code, x.node.inputs[0].shape[-x.op.depth :]
        total = Variable(code, accumulator(x, product(window)), code.width)
        total.set(literal(code, identity(x.op.function, total.dtype), total.dtype))
        with ExitStack() as loops:
            within = [loops.enter_context(code.loop(extent)) for extent in window]
            total.set(self.combined(x, total.get(), (*index[: -x.op.depth], *within)))
        return total.get().to(x.dtype)

    def combined(self, x: Value, total: Term, index: Index) -> Term:
        """The running total of a reduction, with one more element of its operand."""
        assert x.node and isinstance(x.op, Reduce)
        (operand,), function = x.node.inputs, x.op.function
        fuses = function == "sum" and operand.op == Elementwise("mul") and total.dtype == x.dtype
        if fuses and operand.node and operand not in self.code.held:
            a, b = (self.code.read(y, broadcast_index(index, y.shape)) for y in operand.node.inputs)
            return a.fma(b, total)
        return COMBINE[function](total, self.code.read(operand, index).to(total.dtype))

    def _write(self, x: Value, result: Value, t: Size | None = None) -> None:
        """The first point of a channel writes the values that lack it."""
        code = self.code

        def store(index: Index, _: Term | None) -> None:
            place = index if t is None else stacked(index, t, self.template.loop.axis)
            code.store(code.memory[result], flatten(place, result.shape), code.read(x, index))

        if result in code.memory:
            distance = sum(self.point[c] for c in self.channels.lacking(x))
            with self.code.scoped():
                self.write_if_zero(distance, x, store)

    def write_if_zero(self, distance: Size, x: Value, store: Visit) -> None:
        self.code.if_at_most(distance, 0, lambda: self.each(x, store))
