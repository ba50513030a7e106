"""What a host program is made of. Its integers are `Size`s, whose symbols are its variables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from ...ir import Shape, Size, Symbol, Type, Value
from ...partition import Task
from ...schedules import Knobs, Template

# The most bytes in a tensor, elements in a view, and the largest size that a caller may give.
LIMIT = 1 << 40


@dataclass(frozen=True)
class Buffer:
    """Memory of the context: a part of its arena, or an allocation that can grow and so move."""

    number: int
    in_arena: bool


@dataclass(frozen=True)
class Argument:
    """The caller's memory for an input or a result. The inputs come first."""

    number: int


@dataclass(frozen=True)
class Pointer:
    """A variable that holds an address."""

    number: int


class Region(Enum):
    CONSTANTS = auto()
    ZEROS = auto()  # Shared by the large constants that are all zero.
    STATE = auto()  # The state tensors whose extents are fixed.
    REPACKED = auto()  # The weights that a level makes from those of another: see repacking.py.


@dataclass(frozen=True)
class Address:
    """Its base is read at each use, so it stays right when a buffer moves."""

    base: Buffer | Argument | Pointer | Region
    offset: Size = 0

    def __add__(self, nbytes: Size) -> "Address":
        return Address(self.base, self.offset + nbytes)


class Reserve(NamedTuple):
    """Makes a buffer at least this large, and keeps its contents."""

    buffer: Buffer
    nbytes: Size


class Swap(NamedTuple):
    """Two buffers that can grow exchange their memory."""

    first: Buffer
    second: Buffer


class Limit(NamedTuple):
    """Fails the call if a size is over `most`, or if working it out overflows."""

    size: Size
    most: int = LIMIT


class Check(NamedTuple):
    """Fails the call unless `guard >= 0`."""

    guard: Size
    site: int


class Assign(NamedTuple):
    """Sets variables, all at once."""

    variables: Shape
    values: Shape


class ReadSize(NamedTuple):
    """Sets a variable to an int64 that a kernel has written."""

    variable: Size
    source: Address


class Point(NamedTuple):
    pointer: Pointer | Argument
    to: Address


class PointToOther(NamedTuple):
    """Points to whichever of two addresses `avoided` does not hold."""

    pointer: Pointer
    avoided: Pointer
    first: Address
    second: Address


class Copy(NamedTuple):
    to: Address
    source: Address
    nbytes: Size


class Call(NamedTuple):
    """Runs or launches a kernel, unless its results have no `elements`."""

    task: Task
    tensors: Sequence[Address]
    sizes: Shape
    elements: Size
    site: int
    done: Size = 0  # Rows that earlier blocks have had. A profile counts them all as one call.


class TensorPart(NamedTuple):
    """`number` strided blocks of a tensor, each from `start` plus its int64 in `offsets`, if any.

    All of it counts elements.
    """

    start: Size
    offsets: Address | None
    number: Size
    extents: Shape
    strides: Shape
    itemsize: int


class Remember(NamedTuple):
    """Puts a part of a tensor that outlasts the call, or all of it, in the undo log."""

    tensor: int  # Its number among those that outlast the call.
    address: Address
    nbytes: Size
    part: TensorPart | None


class Synchronize(NamedTuple):
    """Waits for a device, and fails the call if one of its kernels has failed."""


class Condition(NamedTuple):
    """That `below[0] < below[1]`, and that the bool at `flag` is true. Either may be left out."""

    below: tuple[Size, Size] | None
    flag: Address | None


class While(NamedTuple):
    condition: Condition
    body: list["Statement"]


class Branch(NamedTuple):
    condition: Condition
    yes: list["Statement"]
    no: list["Statement"]


class Strand(NamedTuple):
    """Statements that run for a block of `rows` trips, once `done` trips have been."""

    trips: Size
    steps: Size  # In each block but the last.
    done: Size
    rows: Size
    team: int
    after: list[int]  # The strands that must have finished a block before this one starts on it.
    body: list["Statement"]


class Strands(NamedTuple):
    """Runs all their blocks, on teams of `width` threads if there are so many. None can fail."""

    teams: int
    width: int
    strands: list[Strand]


Simple: TypeAlias = (
    Reserve
    | Swap
    | Limit
    | Check
    | Assign
    | ReadSize
    | Point
    | PointToOther
    | Copy
    | Call
    | Remember
    | Synchronize
    | Strands
)
Statement: TypeAlias = Simple | While | Branch


def walk(statements: Sequence[Statement]) -> Iterator[Simple]:
    for statement in statements:
        if isinstance(statement, While):
            yield from walk(statement.body)
        elif isinstance(statement, Branch):
            yield from walk([*statement.yes, *statement.no])
        elif isinstance(statement, Strands):
            yield from walk([x for strand in statement.strands for x in strand.body])
        else:
            yield statement


class State(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | None, ...]  # None for an extent that varies.
    outermost: int  # The axis that lies outermost in memory. The others follow in their order.
    address: Address
    first: Address
    first_shape: tuple[int, ...]


@dataclass
class HostProgram:
    """One method."""

    sizes: list[Symbol]  # Those that the caller gives.
    inputs: list[Type]
    results: list[Type]
    owned: list[bool]  # For each result: whether it lies in the context, for lack of its extents.
    state: dict[int, Value]  # By place in the library's state. An extent that varies is a variable.
    plan: list[Reserve | Limit]  # Of the arena. It runs only when the given sizes change.
    body: list[Statement]
    sites: range  # Its own among the library's, as are the buffers.
    buffers: range
    pointers: int


@dataclass
class Repacking:
    """How one level fills `Region.REPACKED`."""

    lines: list[str] = field(default_factory=list)  # Of C.
    nbytes: int = 0
    scratch_bytes: int = 0


@dataclass
class HostLibrary:
    methods: dict[str, HostProgram]
    state: list[State]
    kernels: list[tuple[Template, Knobs]]  # Those that are called.
    buffers: list[Buffer]
    region_bytes: dict[Region, int]
    repacking: Repacking
