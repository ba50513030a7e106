"""Writes statements, and keeps track of where each value lies."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from ...errors import UnsupportedError
from ...ir import Let, Node, Program, Size, Symbol, Value
from ...ir.ranges import bounds
from ...ir.sizes import at_most, evaluate, interval, maximum, symbols
from ...partition.lowering import GUESSED_FROM_DATA
from ...schedules import Knobs, Template
from .allocation import Buffers, Constants, Pool
from .liveness import Liveness
from .statements import (
    LIMIT,
    Address,
    Assign,
    Buffer,
    Copy,
    Limit,
    Pointer,
    Remember,
    Reserve,
    Statement,
    TensorPart,
)

# Where a graph leaves an output: at an address; in a buffer, which grows to fit; or where it is.
Destination: TypeAlias = Address | Buffer | None
Plan: TypeAlias = dict[Reserve | Limit, None]  # An ordered set.

_SURELY_FITS = 1 << 26  # Bytes that a branch may have in the arena, whether it is taken or not.
_GAP = 128  # Bytes between buffers that different cores write. They fetch lines in pairs.


@dataclass
class Shared:
    """What the methods of a library have in common."""

    constants: Constants
    buffers: Buffers = field(default_factory=Buffers)
    sites: list[Node] = field(default_factory=list)  # What can fail or be timed, by its number.
    kernels: dict[str, tuple[Template, Knobs]] = field(default_factory=dict)  # By digest.


class Writer:
    def __init__(self, program: Program, liveness: Liveness, shared: Shared) -> None:
        self.liveness, self.constants, self.buffers = liveness, shared.constants, shared.buffers
        self.given = frozenset(program.sizes)
        self.statements: list[Statement] = []
        self.plan: Plan = {}
        self.sites, self.kernels = shared.sites, shared.kernels
        self.pointers = 0
        self.addresses: dict[Value, Address] = {}
        self.lasting: dict[Value, int] = {}  # Inputs that a failed call must leave as they were.
        self.trip: Size = 0  # Of the innermost loop.
        self._typical = defaultdict(lambda: GUESSED_FROM_DATA, program.sizes)
        self._entry = self.plan  # What runs on entering the innermost branch, if there is one.
        self._indices: list[Symbol] = []  # Of the loops around that go through all their values.
        self._named: list[Symbol] = []  # By a `Let`, with a range.
        self._serial = count()

    def add(self, *statements: Statement) -> None:
        self.statements += statements

    @contextmanager
    def loop_body(self, trip: Size, index: Symbol | None) -> Iterator[list[Statement]]:
        outer = self.statements, self.trip, self._indices
        self.statements, self.trip = [], trip
        self._indices = self._indices if index is None else [index, *self._indices]
        yield self.statements
        self.statements, self.trip, self._indices = outer

    @contextmanager
    def branch_body(self) -> Iterator[list[Statement]]:
        """Sizes are not bounded over the trips of loops outside, as some may not come this way."""
        outer = self.statements, self._entry, self._indices
        self.statements, self._entry, self._indices = [], {}, []
        yield self.statements
        self.statements[:0] = self._entry
        self.statements, self._entry, self._indices = outer

    def variable(self) -> Size:
        return Symbol(f"?host{next(self._serial)}", 0).size

    def let(self, op: Let) -> None:
        """Memory is planned for the symbol's largest value."""
        self.add(Assign((op.size,), (op.value,)))
        self._named += op.defines()
        self._typical.update(dict.fromkeys(op.defines(), op.typical))

    def pointer(self) -> Pointer:
        self.pointers += 1
        return Pointer(self.pointers - 1)

    def site(self, node: Node) -> int:
        self.sites.append(node)
        return len(self.sites) - 1

    def at(self, x: Value) -> Address:
        return self.addresses[x] if x.data is None else self.constants.place(x)

    def allocate(self, nbytes: Size) -> Buffer:
        """Reserves it as soon as its size is known, to keep that work out of calls and loops."""
        nbytes += 0 if self.buffers.held is None else _GAP
        largest = self._largest(nbytes)
        if not symbols(largest) <= self.given:
            self.add(Reserve(buffer := self.growing(nbytes), nbytes))
            return buffer
        planned = self._entry is self.plan or at_most(largest, _SURELY_FITS)
        pool = Pool.ARENA if planned else Pool.BRANCH
        buffer = self.buffers.take(pool, evaluate(largest, self._typical))
        (self.plan if planned else self._entry)[Reserve(buffer, largest)] = None
        return buffer

    def growing(self, nbytes: Size) -> Buffer:
        """A buffer that is reserved by whoever writes to it. `nbytes` is a hint."""
        return self.buffers.take(Pool.GROWING, evaluate(nbytes, self._typical))

    def limit(self, size: Size, what: str, most: int = LIMIT) -> None:
        """Checks a size as early as it is known."""
        low, high = interval(size)
        if low > most and (isinstance(size, int) or self._entry is self.plan):
            raise UnsupportedError(f"{what} would be {low:,}, and the limit is {most:,}")
        if high <= most:
            return
        if symbols(largest := self._largest(size)) <= self.given:
            self._entry[Limit(largest, most)] = None
        else:
            self.add(Limit(size, most))

    def deliver(self, destination: Address | Buffer, x: Value) -> None:
        if isinstance(destination, Buffer):
            self.add(Reserve(destination, x.nbytes))
            destination = Address(destination)
        self.add(Copy(destination, self.at(x), x.nbytes))

    def destination(self, x: Value, growing: bool) -> Address | Buffer:
        """The memory of `x`, to be written."""
        return self.buffer_of(x) if growing else self.at(x)

    def buffer_of(self, x: Value) -> Buffer:
        buffer = self.at(x).base
        assert isinstance(buffer, Buffer) and not buffer.in_arena, "it has no room to grow"
        return buffer

    def remember(self, x: Value, part: TensorPart | None = None) -> None:
        """Comes before a write to the memory of `x`."""
        if (root := self.liveness.root(x)) in self.lasting:
            self.add(Remember(self.lasting[root], self.at(x), x.nbytes, part))

    def _largest(self, size: Size) -> Size:
        for index in *self._indices, *self._named:
            if index in symbols(size) and index.high is not None:
                size = maximum(bounds(size, index)[1], 0)
        return size
