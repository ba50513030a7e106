"""Writes the statements of one TIR function: loops, branches, loads and stores, in vectors.

Indices are `Size`s, so a load knows from its index alone whether it is one vector, one scalar for
all lanes, or a gather. No alignment is assumed beyond that of the dtype.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, cast

from tvm import DataType, tirx

from ..ir import Size, Symbol
from ..ir import sizes as sz
from ..ops.terms import Scope, Term, literal, vector_type
from .scratch import Scratch


class Divergent(Exception):
    """The lanes of a vector would take different branches. They part at `cut`, if that is known."""

    def __init__(self, cut: Size | None = None) -> None:
        self.cut = cut


@dataclass(frozen=True, eq=False)
class Memory:
    buffer: Any
    dtype: str


def stored_as(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


class Variable:
    """A term that can change. LLVM keeps it in a register."""

    def __init__(self, code: "Statements", dtype: str, lanes: int = 1) -> None:
        self.code, self.dtype, self.lanes = code, dtype, lanes
        self.buffer = code.stack(vector_type(stored_as(dtype), lanes), 1).buffer

    def get(self) -> Term:
        return self.code.decoded(tirx.BufferLoad(self.buffer, [0]), self.dtype, self.lanes)

    def set(self, term: Term) -> None:
        self.code.add(tirx.BufferStore(self.buffer, _encoded(term, self.lanes), [0]))


class Statements:
    is_device = False
    has_float16 = True

    def __init__(self) -> None:
        self.scope = cast(Scope, self)
        self.blocks: list[list[Any]] = [[]]
        self.symbols: dict[Symbol, Term] = {}
        self.ramps: dict[Symbol, Size] = {}  # What counts up across the lanes, and from where.
        self.width = 1
        self.gathers = 0  # Loads and stores so far whose lanes are not neighbours.
        self.touched: list[tuple[Memory, Size]] = []  # Where all the others began.
        self.scratch = Scratch()
        self._serial = count()

    def add(self, statement: Any) -> None:
        self.blocks[-1].append(statement)

    @contextmanager
    def block(self) -> Iterator[list[Any]]:
        """Collects statements, which the caller may add or drop."""
        self.blocks.append([])
        try:
            yield self.blocks[-1]
        finally:
            self.blocks.pop()

    @contextmanager
    def scoped(self) -> Iterator[None]:
        """A block that is added unless it raises, so that `Divergent` leaves nothing behind.

        No element that is computed within is used afterwards, when memory may have changed.
        """
        with self.block() as statements:
            yield
        self.blocks[-1] += statements

    def name(self, value: Size | Term, low: Size, high: Size) -> Size:
        """A symbol for a value that the caller knows to lie in `low..high`, both included."""
        if isinstance(value, int) or low == high:
            return value if isinstance(value, int) else low
        symbol = Symbol(f"i{next(self._serial)}", low, high)
        self.symbols[symbol] = self.keep(value if isinstance(value, Term) else self.integer(value))
        return symbol.size

    @contextmanager
    def loop(self, extent: Size, parallel: bool = False) -> Iterator[Size]:
        if extent == 1:
            yield 0
            return
        variable = tirx.Var("i", "int64")
        bound = self.keep(self.integer(extent)).expr
        with self.block() as body, self.scratch.other_thread(body) if parallel else nullcontext():
            yield self.name(Term(self.scope, variable, "int64"), 0, extent - 1)
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        self.add(tirx.For(variable, tirx.IntImm("int64", 0), bound, kind, sequence(body)))

    @contextmanager
    def lanes(self, start: Size, width: int, low: Size, high: Size) -> Iterator[tuple[Size, Size]]:
        """Within this, code is for `width` indices from `start`, all in `low..high`.

        Yields the index, and the lane.
        """
        if width == 1:
            yield self.name(start, low, high), 0
            return
        assert self.width == 1, "vectors do not nest"
        index = Symbol(f"j{next(self._serial)}", low, high)
        lane = Symbol(f"l{next(self._serial)}", 0, width - 1)
        ramps = {index: self.name(start, low, high), lane: 0}
        for symbol, first in ramps.items():
            self.symbols[symbol] = Term(self.scope, self._ramp(first, width), "int64", width)
        self.ramps, self.width = ramps, width
        try:
            yield index.size, lane.size
        finally:
            self.ramps, self.width = {}, 1

    def vector(self, width: int) -> AbstractContextManager[tuple[Size, Size]]:
        """`lanes` for the indices of one vector, from 0."""
        return self.lanes(0, width, 0, width - 1)

    def variables(self, count: int, first: Term, lanes: int) -> list[Variable]:
        """Registers to sum in, each of which starts with `first` in all lanes."""
        variables = [Variable(self, first.dtype, lanes) for _ in range(count)]
        for variable in variables:
            variable.set(first)
        return variables

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Code in a function of its own, which has all the registers.

        LLVM takes every loop to be about as long. So it would keep the constants of a short loop
        nearby in registers, and the sums of a long one on the stack.
        """
        with self.block() as body:
            yield
        name = f"outlined{next(self._serial)}"
        self.add(tirx.AttrStmt(0, "compute_scope", name, sequence(body)))
        # Until the next statement, TVM leaves the debug location inside it, which LLVM refuses.
        self.add(sequence([]))

    def branch(self, condition: Term, yes: Callable[[], Any], no: Callable[[], Any] = list) -> None:
        if condition.lanes > 1:
            raise Divergent
        with self.block() as first:
            yes()
        with self.block() as second:
            no()
        self.add(tirx.IfThenElse(condition.expr, sequence(first), sequence(second)))

    def if_at_most(
        self, a: Size, b: Size, yes: Callable[[], Any], no: Callable[[], Any] = list
    ) -> None:
        """A branch on `a <= b`, settled now if it can be."""
        if sz.at_most(a, b):
            yes()
        elif sz.at_most(b + 1, a):
            no()
        else:
            self.branch(self.integer(a) <= self.integer(b), yes, no)

    def stack(self, dtype: str, count: int) -> Memory:
        """A thread's own memory, until the block ends. On a CPU, a large tile is in `scratch`."""
        buffer = tirx.decl_buffer((count,), stored := stored_as(dtype), "local", layout=None)
        nbytes = count * DataType(stored).itemsize if count > 1 else 0
        if not self.is_device and self.scratch.takes(nbytes):
            self.blocks[-1] += self.scratch.place(buffer, stored, nbytes)
        else:
            self.add(tirx.AllocBuffer(buffer))
        return Memory(buffer, dtype)

    def retyped(self, memory: Memory, dtype: str) -> Memory:
        """The same bytes, as elements of another type."""
        buffer = tirx.decl_buffer((1 << 30,), stored_as(dtype), "retyped", layout=None)
        self.add(tirx.DeclBuffer(buffer, data=memory.buffer.data))
        return Memory(buffer, dtype)

    def keep(self, term: Term) -> Term:
        # Not a `Bind`: TVM's code generator substitutes those into each other, in exponential time.
        if term.nodes == 1:
            return term
        variable = Variable(self, term.dtype, term.lanes)
        variable.set(term)
        return variable.get()

    def integer(self, size: Size) -> Term:
        def leaf(x: int | Symbol) -> _Bounded:
            if isinstance(x, int):
                return literal(self.scope, x, "int64"), min(x, 1)
            return self.symbols[x], min(x.interval[0], 1)

        return sz.fold(size, leaf, _INTEGER)[0]

    def load(self, memory: Memory, position: Size) -> Term:
        index, lanes = self._address(memory, position)
        return self.decoded(tirx.BufferLoad(memory.buffer, [index]), memory.dtype, lanes, nodes=4)

    def store(self, memory: Memory, position: Size, term: Term) -> None:
        index, lanes = self._address(memory, position)
        self.add(tirx.BufferStore(memory.buffer, _encoded(term, lanes), [index]))

    def prefetch(self, memory: Memory, position: Size) -> None:
        """Asks for a line to be brought into the second-level cache. It need not exist."""
        address = tirx.address_of(tirx.BufferLoad(memory.buffer, [self.integer(position).expr]))
        self.add(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1)))

    def decoded(self, loaded: Any, dtype: str, lanes: int, nodes: int = 1) -> Term:
        if dtype == "bool":
            zero = Term(self.scope, tirx.IntImm("uint8", 0), "uint8")
            loaded = tirx.NE(loaded, zero.spread(lanes))
        return Term(self.scope, loaded, dtype, lanes, nodes)

    def step(self, size: Size) -> Size | None:
        """How much a size grows from one lane to the next, or None if that varies."""
        varying = [symbol for symbol in sz.symbols(size) if self.symbols[symbol].lanes > 1]
        steps = [sz.stride(size, symbol) if symbol in self.ramps else None for symbol in varying]
        found = [step for step in steps if step is not None]
        return sum(found) if len(found) == len(steps) else None

    def _address(self, memory: Memory, position: Size) -> tuple[Any, int]:
        step = self.step(position)
        if step in (0, 1):
            first = sz.substitute(position, self.ramps)
            self.touched.append((memory, first))
            return (
                (self._ramp(first, self.width), self.width)
                if step
                else (self.integer(first).expr, 1)
            )
        self.gathers += 1
        return self.integer(position).expr, self.width

    def _ramp(self, first: Size, width: int) -> Any:
        return tirx.Ramp(self.integer(first).expr, tirx.IntImm("int64", 1), width)


def sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(tirx.IntImm("int32", 0))


def _encoded(term: Term, lanes: int) -> Any:
    assert term.lanes in (1, lanes), "a vector is stored where there is room for a scalar"
    return replace(term, nodes=0).to(stored_as(term.dtype)).spread(lanes)


# An integer with what is known of its sign: it is at least 1, at least 0, or (if < 0) anything.
_Bounded = tuple[Term, float]


def _plain(node: Any, bound: Callable[[float, float], float] = min) -> Callable[..., _Bounded]:
    return lambda a, b: (a[0].apply(node, b[0]), bound(a[1], b[1]))


def _divisor(b: _Bounded) -> Term:
    """An extent of 0 leaves nothing to compute, but the bounds of loops are worked out anyway."""
    return b[0] if b[1] >= 1 else b[0].apply(tirx.Max, 1)


def _remainder(a: _Bounded, b: _Bounded) -> _Bounded:
    rest = a[0].apply(tirx.Mod, _divisor(b))
    return rest if a[1] >= 0 else (rest < 0).pick(rest.apply(tirx.Add, b[0]), rest), 0


def _quotient(a: _Bounded, b: _Bounded) -> _Bounded:
    whole = a[0] if a[1] >= 0 else a[0].apply(tirx.Sub, _remainder(a, b)[0])
    return whole / _divisor(b), min(a[1], 0)


_INTEGER: Mapping[str, Callable[..., _Bounded]] = {
    "+": _plain(tirx.Add, lambda a, b: max(a, b) if min(a, b) >= 0 else -1),
    "*": _plain(tirx.Mul),
    "min": _plain(tirx.Min),
    "max": _plain(tirx.Max, max),
    "//": _quotient,
    "%": _remainder,
}
