"""The expressions that a `Formula` is made of, and the statements of a user's schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Self

from ..ir import Size, Symbol
from ..ir import sizes as sz
from .terms import is_float

DIVISIONS = ("div", "fmod", "floordiv", "floormod")


@cache
def axis(number: int) -> Symbol:
    """An index of the result, or after those of a reduction, or of a loop inside so many others."""
    return Symbol(f"#v{number}", 0)


@dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """Trees are compared, hashed and printed as `plain` tuples, which tasks' keys are made from."""

    plain: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        words = (part.plain if isinstance(part, Tree) else part for part in self._words())
        object.__setattr__(self, "plain", tuple(words))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and self.plain == other.plain

    def __hash__(self) -> int:
        return hash(self.plain)

    def __repr__(self) -> str:
        return repr(self.plain)

    def branches(self) -> list[Tree]:
        return [part for part in self._words() if isinstance(part, Tree)]

    def walk(self) -> Iterator[Tree]:
        pending: list[Tree] = [self]
        while pending:
            yield (tree := pending.pop())
            pending += tree.branches()

    def map(self, visit: Callable[[Any], Tree]) -> Self:
        """A copy whose branches have been visited."""
        changes: dict[str, Any] = {}
        for name in (entry.name for entry in fields(self) if entry.init):
            if isinstance(part := getattr(self, name), Tree | tuple):
                changes[name] = visit(part) if isinstance(part, Tree) else tuple(map(visit, part))
        return replace(self, **changes)

    def _words(self) -> tuple[Any, ...]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Expression(Tree):
    dtype: str


@dataclass(frozen=True, eq=False, repr=False)
class Sized(Expression):
    """What follows from sizes and from the indices `axis(k)`."""

    size: Size


@dataclass(frozen=True, eq=False, repr=False)
class Integer(Sized):
    def _words(self) -> tuple[Any, ...]:
        return "size", self.dtype, self.size


@dataclass(frozen=True, eq=False, repr=False)
class Holds(Sized):
    """Whether the size is at least 0."""

    def _words(self) -> tuple[Any, ...]:
        return "holds", self.dtype, self.size


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Expression):
    text: str  # As text, NaN equals itself and 0.0 is not -0.0.

    @property
    def number(self) -> float:
        return float(self.text) if is_float(self.dtype) else int(self.text)

    def _words(self) -> tuple[Any, ...]:
        return "literal", self.dtype, self.text


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expression):
    """An element of the operand at `place`."""

    place: int
    index: tuple[Expression, ...] = ()

    def _words(self) -> tuple[Any, ...]:
        return "load", self.dtype, self.place, *self.index


@dataclass(frozen=True, eq=False, repr=False)
class Choice(Expression):
    """Computes only the side that it picks."""

    condition: Expression
    yes: Expression
    no: Expression

    def _words(self) -> tuple[Any, ...]:
        return "if", self.dtype, self.condition, self.yes, self.no


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expression):
    function: str  # One of `FUNCTIONS`, "floordiv", "floormod", "cast" or "bits".
    operands: tuple[Expression, ...]

    def _words(self) -> tuple[Any, ...]:
        return self.function, self.dtype, *self.operands


@dataclass(frozen=True, eq=False, repr=False)
class Total(Expression):
    """Within a reduction, one of its results so far."""

    number: int

    def _words(self) -> tuple[Any, ...]:
        return "total", self.dtype, self.number


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Expression):
    """One of the results of nested loops. It is the root of its tree."""

    number: int
    extents: tuple[Expression, ...]
    firsts: tuple[Expression, ...]
    updates: tuple[Expression, ...]

    def _words(self) -> tuple[Any, ...]:
        lists = map(Block, (self.extents, self.firsts, self.updates))
        return "reduce", self.dtype, self.number, *lists


@dataclass(frozen=True, eq=False, repr=False)
class Block(Tree):
    parts: tuple[Tree, ...]

    def _words(self) -> tuple[Any, ...]:
        return "list", "", *self.parts


@dataclass(frozen=True, eq=False, repr=False)
class For(Tree):
    kind: str  # TVM's, as "PARALLEL".
    extent: Expression
    body: Tree

    def _words(self) -> tuple[Any, ...]:
        return "for", "", self.kind, self.extent, self.body


@dataclass(frozen=True, eq=False, repr=False)
class When(Tree):
    condition: Expression
    yes: Tree
    no: Tree

    def _words(self) -> tuple[Any, ...]:
        return "when", "", self.condition, self.yes, self.no


@dataclass(frozen=True, eq=False, repr=False)
class Store(Tree):
    target: Load  # Places count the operands, then the results, then the temporaries.
    value: Expression

    def _words(self) -> tuple[Any, ...]:
        return "store", "", self.target, self.value


@dataclass(frozen=True, eq=False, repr=False)
class Allocate(Tree):
    dtype: str
    place: int
    shape: tuple[Integer, ...]
    body: Tree

    def _words(self) -> tuple[Any, ...]:
        return "allocate", self.dtype, self.place, Block(self.shape), self.body


def sizes_in(*trees: Tree) -> list[Size]:
    return [part.size for tree in trees for part in tree.walk() if isinstance(part, Sized)]


def implied(condition: Expression, truth: bool) -> list[Size]:
    """Sizes that are at least 0 wherever the condition has that truth."""
    match condition:
        case Holds(size=size):
            return [size if truth else -size - 1]
        case Apply(function="not", operands=[operand]):
            return implied(operand, not truth)
        case Apply(function=function) if function == ("and" if truth else "or"):
            return [size for operand in condition.operands for size in implied(operand, truth)]
    return []


def may_trap(tree: Tree) -> bool:
    """Whether this one operation may divide an integer by zero."""
    if not isinstance(tree, Apply) or tree.function not in DIVISIONS or is_float(tree.dtype):
        return False
    divisor = tree.operands[1]
    return not (isinstance(divisor, Integer) and sz.at_most(1, divisor.size))
