"""Writes a kernel: a schedule lays out the loops, and the operators fill in the elements.

Every kernel is a C function `int kernel(inputs..., outputs..., int64 sizes..., int64 trip)`, where
`trip` counts the runs of the loop around it. Outputs overlap neither the inputs nor each other.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx

from ..ir import Graph, Index, Size, Symbol, Value
from ..ir import sizes as sz
from ..ir.indexing import flatten, unflatten
from ..ops.primitive import Primitive
from ..ops.terms import Term, literal
from .scratch import ATTRIBUTE
from .statements import Divergent, Memory, Statements, Variable, sequence, stored_as


class Builder(Statements):
    """The `Scope` in which primitives compute."""

    def __init__(self, graph: Graph, symbols: Sequence[Symbol]) -> None:
        super().__init__()
        self.pointers: dict[Value, Any] = {}
        self.memory: dict[Value, Memory] = {}
        for x in graph.inputs + graph.outputs:
            dtype = stored_as(x.dtype)
            self.pointers[x] = tirx.Var("data", ir.PointerType(ir.PrimType(dtype)))
            buffer = tirx.decl_buffer((1 << 30,), dtype, "tensor", layout=None)
            self.add(tirx.DeclBuffer(buffer, data=self.pointers[x]))
            self.memory[x] = Memory(buffer, x.dtype)
        trip = Symbol("trip", 0)
        self.trip = trip.size
        self.scalars = [tirx.Var("size", "int64") for _ in (*symbols, trip)]
        for symbol, variable in zip((*symbols, trip), self.scalars, strict=True):
            self.symbols[symbol] = Term(self, variable, "int64")
        self.sizes = frozenset(symbols)
        # What a schedule has computed: from a flat position to the element, or to None if that
        # element is not among them.
        self.computed: dict[Value, Callable[[Size], Term | None]] = {}
        # What a schedule holds in memory of its own: from an index to the element.
        self.held: dict[Value, Callable[[Index], Term]] = {}
        self._elements = ChainMap[tuple[Value, Size], Term]()

    def finish(self, name: str) -> Any:
        (body,) = self.blocks
        parameters = [*self.pointers.values(), *self.scalars]
        body = sequence(self.scratch.prologue() + body)
        attributes = {"global_symbol": name, "tirx.noalias": True, ATTRIBUTE: self.scratch.nbytes}
        return tirx.PrimFunc(parameters, body, ir.PrimType("int32")).with_attr(attributes)

    @contextmanager
    def block(self) -> Iterator[list[Any]]:
        outer, self._elements = self._elements, self._elements.new_child()
        try:
            with super().block() as statements:
                yield statements
        finally:
            self._elements = outer

    def read(self, value: Value, index: Index) -> Term:
        if value.data is not None:
            return literal(self, value.data.item(), value.dtype)
        if value in self.held:
            return self.held[value](index)
        position = flatten(index, value.shape)
        if value.node is None:
            return self.load(self.memory[value], position)
        if (value, position) not in self._elements:
            element = self.computed[value](position) if value in self.computed else None
            if element is None:
                assert isinstance(value.op, Primitive)
                element = value.op.element(value.node, index, self)
            self._elements[value, position] = element
        return self._elements[value, position]

    def read_flat(self, value: Value, position: Size) -> Term:
        return self.read(value, unflatten(position, value.shape))

    def write(self, output: Value, position: Size) -> None:
        """Computes an element of an output, and stores it."""
        self.store(self.memory[output], position, self.read_flat(output, position))

    def as_index(self, term: Term, extent: Size) -> Size:
        return self.name(term, 0, extent - 1)

    def choose(self, condition: Term, yes: Callable[[], Term], no: Callable[[], Term]) -> Term:
        if condition.lanes > 1:
            raise Divergent
        sides = []
        for side in yes, no:
            with self.block() as statements:
                sides.append((statements, side()))
        result = Variable(self, sides[0][1].dtype, max(term.lanes for _, term in sides))

        def finish(statements: list[Any], term: Term) -> None:
            self.blocks[-1] += statements
            result.set(term)

        self.branch(condition, lambda: finish(*sides[0]), lambda: finish(*sides[1]))
        return result.get()

    def split(self, i: Size, at: Size, low: Callable[[], Term], high: Callable[[], Term]) -> Term:
        if sz.at_most(i + 1, at):
            return low()
        if sz.at_most(at, i):
            return high()
        if self.step(i) == 1:
            cut = at - sz.substitute(i, dict.fromkeys(self.ramps, 0))
            raise Divergent(cut if sz.symbols(cut) <= self.sizes else None)
        return self.choose(self.integer(i) < self.integer(at), low, high)

    def repeat(
        self, count: Size, first: Sequence[Term], step: Callable[..., Sequence[Term]]
    ) -> list[Term]:
        if sz.at_most(count, 0):
            return list(first)
        if (given := self.integer(count)).lanes > 1:
            raise Divergent
        i, end, zero = Variable(self, "int64"), Variable(self, "int64"), self.integer(0)
        carried = [Variable(self, term.dtype, self.width) for term in first]
        for variable, term in zip((i, end, *carried), (zero, given, *first), strict=True):
            variable.set(term)
        with self.block() as body:
            before = [Variable(self, term.dtype, self.width) for term in first]
            for copy, variable in zip(before, carried, strict=True):
                copy.set(variable.get())
            index = self.name(i.get(), 0, count - 1)
            after = step(index, [copy.get() for copy in before], lambda: end.set(zero))
            for variable, term in zip(carried, after, strict=True):
                variable.set(term)
            i.set(i.get().apply(tirx.Add, 1))
        self.add(tirx.While((i.get() < end.get()).expr, sequence(body)))
        return [variable.get() for variable in carried]

    def call(self, function: str, dtype: str, *arguments: Term) -> Term:
        lanes = max(term.lanes for term in arguments)
        if lanes == 1:
            expr = tirx.call_extern(dtype, function, *(term.expr for term in arguments))
            return self.keep(Term(self, expr, dtype, nodes=2))
        # One call for each lane, while all around it stays in vectors.
        whole = [self._ramp(0, lanes)]
        result, *operands = (self.stack(t, lanes) for t in (dtype, *(x.dtype for x in arguments)))
        for memory, term in zip(operands, arguments, strict=True):
            self.add(tirx.BufferStore(memory.buffer, term.spread(lanes), whole))
        with self.loop(lanes) as lane:
            scalars = (self.load(memory, lane) for memory in operands)
            self.store(result, lane, self.call(function, dtype, *scalars))
        return Term(self, tirx.BufferLoad(result.buffer, whole), dtype, lanes)
