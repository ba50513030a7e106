"""Elements that no view can express: guarded reads, indices that are data, loops of any length."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

from roulade_runtime.faults import Fault

from ..ir import Expr, Index, Node, Shape, Size, Symbol, Type
from ..ir import sizes as sz
from . import scalar
from .elementwise import FUNCTIONS, Elementwise
from .expressions import (
    Apply,
    Choice,
    Expression,
    Holds,
    Integer,
    Literal,
    Load,
    Reduction,
    Sized,
    Total,
    Tree,
    axis,
    implied,
    may_trap,
    sizes_in,
)
from .primitive import Primitive
from .terms import Scope, Term, is_float, literal

_UNROLLED = 16  # The most trips of a guarded loop to write out, so that its guards become cuts.


@dataclass(frozen=True)
class Evaluation:
    """Turns trees into terms. An index that is not proven to be in range is checked."""

    scope: Scope
    shapes: Mapping[int, Shape]  # By place.
    read: Callable[[int, Index], Term]
    indices: Mapping[Symbol, Size]
    facts: tuple[Size, ...] = ()  # Each is at least 0 here.
    totals: Sequence[Term] = ()
    stops: tuple[Callable[[], None], ...] = ()  # Each ends one of the loops around this place.
    trusted: bool = False  # Whether indices that are sizes are known to be in range.

    def at(self, size: Size) -> Size:
        return sz.substitute(size, self.indices)

    def knowing(self, facts: Sequence[Size]) -> Evaluation:
        return replace(self, facts=(*self.facts, *map(self.at, facts)))

    def proves(self, size: Size) -> bool:
        return any(sz.at_most(fact, size) for fact in (0, *self.facts))

    def term(self, tree: Expression) -> Term:
        match tree:
            case Integer(dtype, size):
                size = self.at(size)
                if isinstance(size, int) and abs(size) < 2**31:
                    return literal(self.scope, size, dtype)
                return self.scope.integer(size).to(dtype)
            case Holds(size=size):
                return self._holds(size)
            case Literal():
                return literal(self.scope, tree.number, tree.dtype)
            case Total():
                return self.totals[tree.number]
            case Load(place=place):
                return self.access(tree, lambda index: self.read(place, index))
            case Choice():
                return self._choose(tree.condition, tree.yes, tree.no)
            case Reduction():
                start = replace(self, totals=[self.term(first) for first in tree.firsts])
                return start._loop(tree.extents, tree.updates)[tree.number]
        assert isinstance(tree, Apply)
        name, terms = tree.function, [self.term(operand) for operand in tree.operands]
        if name in ("cast", "bits"):
            return (
                scalar.cast(terms[0], tree.dtype) if name == "cast" else terms[0].view(tree.dtype)
            )
        return _floored(name, *terms) if name not in FUNCTIONS else _apply(name, *terms)

    def access(self, load: Load, use: Callable[[Index], Term], index: Index = ()) -> Term:
        """Uses the element's index, unless that is out of range."""
        if len(index) == len(load.index):
            return use(index)
        entry, extent = load.index[len(index)], self.shapes[load.place][len(index)]
        if isinstance(entry, Integer) and self._is_inside(entry, extent):
            return self.access(load, use, (*index, self.at(entry.size)))
        i, limit = self.scope.keep(self.term(entry).to("int64")), self.scope.integer(extent)

        def inside() -> Term:
            if isinstance(entry, Integer):
                return self.access(load, use, (*index, self.at(entry.size)))
            return self.access(load, use, (*index, self.scope.as_index(i, extent)))

        def outside() -> Term:
            for stop in self.stops:
                stop()
            return scalar.cast(scalar.fail(i, Fault.INDEX, i, limit), load.dtype)

        if extent == 0:
            return self.scope.choose(i.equals(i), outside, outside)
        return self.scope.choose((i >= 0) & (i < limit), inside, outside)

    def count(self, extent: Expression) -> Size:
        """The trips of a loop, or a negative number for none."""
        if isinstance(extent, Integer):
            return self.at(extent.size)
        given = self.term(extent).to("int64")
        return self.scope.as_index(scalar.maximum(given, given.like(0)), 2**62)

    def _is_inside(self, entry: Expression, extent: Size) -> bool:
        if not isinstance(entry, Integer):
            return False
        i = self.at(entry.size)
        return self.trusted or (self.proves(i) and self.proves(extent - 1 - i))

    def _holds(self, size: Size) -> Term:
        yes, no = (literal(self.scope, truth, "bool") for truth in (True, False))
        guard = self.at(size)
        if self.proves(guard) or self.proves(-guard - 1):
            return yes if self.proves(guard) else no
        # Vectors lie along the last index. A schedule can cut its loop only on a rising size.
        steps = (sz.stride(size, s) for s, i in self.indices.items() if isinstance(i, Expr))
        if [0, *filter(None, steps)][-1] == -1:
            return self.scope.split(-guard, 1, lambda: yes, lambda: no)
        return self.scope.split(guard, 0, lambda: no, lambda: yes)

    def _choose(self, condition: Expression, yes: Expression, no: Expression) -> Term:
        test = self.term(condition)
        if test.lanes > 1 and all(map(self._is_harmless, (*yes.walk(), *no.walk()))):
            return test.pick(self.term(yes), self.term(no))
        return self.scope.choose(
            test,
            lambda: self.knowing(implied(condition, True)).term(yes),
            lambda: self.knowing(implied(condition, False)).term(no),
        )

    def _is_harmless(self, tree: Tree) -> bool:
        if isinstance(tree, Load):
            is_inside = replace(self, trusted=False)._is_inside
            return all(map(is_inside, tree.index, self.shapes[tree.place]))
        return not may_trap(tree)

    def _loop(self, extents: Sequence[Expression], updates: Sequence[Expression]) -> Sequence[Term]:
        if not extents:
            return [self.scope.keep(self.term(update)) for update in updates]

        def step(i: Size, totals: Sequence[Term], *stop: Callable[[], None]) -> Sequence[Term]:
            indices = {**self.indices, axis(len(self.indices)): i}
            inner = replace(self, indices=indices, totals=totals, stops=(*self.stops, *stop))
            return inner._loop(extents[1:], updates)

        count = self.count(extents[0])
        guarded = any(isinstance(part, Holds) for update in updates for part in update.walk())
        trips = sz.product(n.size if isinstance(n, Integer) else _UNROLLED + 1 for n in extents)
        if guarded and isinstance(count, int) and isinstance(trips, int) and trips <= _UNROLLED:
            return reduce(lambda totals, i: step(i, totals), range(count), self.totals)
        return self.scope.repeat(count, self.totals, step)


@dataclass(frozen=True)
class Formula(Primitive):
    shape: Shape
    tree: Expression

    def infer(self, node: Node) -> list[Type]:
        return [Type(self.shape, self.tree.dtype)]

    def sizes(self) -> list[Expr]:
        return [size for size in (*self.shape, *sizes_in(self.tree)) if isinstance(size, Expr)]

    def substitute(self, values: Mapping[Symbol, Size]) -> Self:
        def visit(tree: Any) -> Any:
            if isinstance(tree, Sized):
                return replace(tree, size=sz.substitute(tree.size, values))
            return tree.map(visit)

        return replace(super().substitute(values), tree=visit(self.tree))

    def element(self, node: Node, index: Index, scope: Scope) -> Term:
        return Evaluation(
            scope,
            {place: x.shape for place, x in enumerate(node.inputs)},
            lambda place, at: scope.read(node.inputs[place], at),
            {axis(k): i for k, i in enumerate(index)},
        ).term(self.tree)

    def flops(self, node: Node) -> Size:
        return work(self.shape, self.tree, [x.shape for x in node.inputs])

    def may_fail(self, node: Node) -> bool:
        return True


def work(shape: Shape, tree: Expression, shapes: Sequence[Shape]) -> Size:
    """Estimates the operations. Loops whose lengths vary are taken to cover one axis together."""
    parts = list(tree.walk())
    applied = (
        x for x in parts if isinstance(x, Apply) and is_float(x.dtype) == is_float(tree.dtype)
    )
    each = sum(FUNCTIONS[x.function].flops for x in applied if x.function in FUNCTIONS)
    count = sz.product(shape)
    for k, extent in enumerate(tree.extents if isinstance(tree, Reduction) else (), len(shape)):
        used = sz.symbols(*sizes_in(extent))
        rows = [n for a, n in enumerate(shape) if axis(a) in used]
        if isinstance(extent, Integer) and not any(s.name[0] == "#" for s in used):
            count *= extent.size
            continue
        covered = (
            n
            for load in parts
            if isinstance(load, Load)
            for entry, n in zip(load.index, shapes[load.place], strict=True)
            if not isinstance(entry, Load) and axis(k) in sz.symbols(*sizes_in(entry))
        )
        count *= sz.maximum(next(covered, 1) // sz.maximum(sz.product(rows), 1), 1)
    return each * count


def _apply(function: str, *terms: Term) -> Term:
    return Elementwise(function).compute(*terms)


def _floored(kind: str, a: Term, b: Term) -> Term:
    """Python's `//` or `%`."""
    rest = a.scope.keep(_apply("fmod", a, b))
    borrows = ~rest.equals(0) & ((rest < 0) ^ (b < 0))
    if kind == "floormod":
        return borrows.pick(rest + b, rest)
    if is_float(a.dtype):
        return _apply("floor", a / b)
    return _apply("div", a, b) - scalar.cast(borrows, a.dtype)
