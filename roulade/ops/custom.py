"""What the graph knows of a custom operator: its name, and the loops that its user laid out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Protocol

from ..ir import Node, Shape, Size, Symbol, Type, Value
from ..ir.sizes import product
from . import scalar
from .bits import bit_cast
from .elementwise import cast
from .expressions import Tree
from .primitive import Kind, Primitive
from .terms import Term
from .views import narrow, reshape

_WIDE_INTEGERS = ("int64", "uint64")


class Custom(str):
    """The origin of a node that a custom operator has made. Its kernel takes the name."""

    operator: str


class Loops(Protocol):
    space: dict[str, list[int]]  # A knob for each decision that the schedule samples.
    default: dict[str, int]

    def allows(self, knobs: Mapping[str, int]) -> bool: ...

    def statements(self, knobs: Mapping[str, int]) -> Tree: ...


@cache
def argument(number: int) -> Symbol:
    """How statements name a size."""
    return Symbol(f"#s{number}", 0)


@dataclass(frozen=True)
class Scheduled(Primitive):
    """Several results lie end to end in one, in a dtype that holds them all."""

    operator: str
    digest: str  # Of the definition and the schedule.
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    arguments: Shape
    work: Size
    is_regular: bool  # Whether every read of the definition is known to be in range.
    loops: Loops = field(compare=False, repr=False)
    kind = Kind.OPAQUE

    @property
    def name(self) -> str:
        return self.operator

    @property
    def carrier(self) -> str:
        return self.dtypes[0] if len(set(self.dtypes)) == 1 else "float64"

    @property
    def offsets(self) -> list[Size]:
        return list(accumulate(map(product, self.shapes), initial=0))

    def infer(self, node: Node) -> list[Type]:
        return [
            Type(self.shapes[0] if len(self.shapes) == 1 else (self.offsets[-1],), self.carrier)
        ]

    def flops(self, node: Node) -> Size:
        return self.work

    def may_fail(self, node: Node) -> bool:
        return True

    def convert(self, term: Term, dtype: str) -> Term:
        """To or from the carrier. Integers that a float64 would round go as their bits."""
        if dtype == term.dtype:
            return term
        if term.dtype in _WIDE_INTEGERS or dtype in _WIDE_INTEGERS:
            return term.view(dtype)
        return scalar.cast(term, dtype)

    def results(self, whole: Value) -> Sequence[Value]:
        found = []
        for shape, dtype, offset in zip(self.shapes, self.dtypes, self.offsets, strict=False):
            part = reshape(narrow(reshape(whole, (whole.count,)), 0, offset, product(shape)), shape)
            found.append((bit_cast if dtype in _WIDE_INTEGERS else cast)(part, dtype))
        return found
