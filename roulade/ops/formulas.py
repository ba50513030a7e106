"""Elements that no view can express: guarded reads, indices that are data, loops of any length.

A formula is a tree of tuples, each `(kind, dtype, *parts)`:

    ("size", dtype, Size)               an integer in sizes and in the indices `axis(k)`
    ("holds", "bool", Size)             whether it is at least 0
    ("literal", dtype, text)            as text, so that NaN equals itself and 0.0 is not -0.0
    ("load", dtype, place, *indices)    an element of an operand
    ("if", dtype, condition, yes, no)   computes only the side that it picks
    ("cast" or "bits", dtype, x)
    (function, dtype, *operands)        one of `FUNCTIONS`, "floordiv" or "floormod"
    ("total", dtype, k)                 within a reduction, its k-th result so far
    ("reduce", dtype, k, extents, firsts, updates)   each of the three is `("list", "", *trees)`

A reduction is the root of its tree, and its indices are numbered after the result's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, TypeAlias

from ..ir import Expr, Index, Node, Shape, Size, Symbol, Type
from ..ir import sizes as sz
from ..runtime.faults import Fault
from . import scalar
from .elementwise import FUNCTIONS, Elementwise
from .primitive import Primitive
from .terms import Scope, Term, is_float, literal

Expression: TypeAlias = tuple[Any, ...]

DIVISIONS = ("div", "fmod", "floordiv", "floormod")
_UNROLLED = 16  # The most trips of a guarded loop to write out, so that its guards become cuts.


@cache
def axis(number: int) -> Symbol:
    return Symbol(f"#v{number}", 0)


def branches(tree: Expression) -> list[Expression]:
    return [part for part in tree[2:] if isinstance(part, tuple)]


def walk(tree: Expression) -> Iterator[Expression]:
    pending = [tree]
    while pending:
        yield (tree := pending.pop())
        pending += branches(tree)


def sizes_in(tree: Expression) -> list[Size]:
    return [part[2] for part in walk(tree) if part[0] in ("size", "holds")]


def number_of(tree: Expression) -> float:
    return float(tree[2]) if is_float(tree[1]) else int(tree[2])


def implied(condition: Expression, truth: bool) -> list[Size]:
    """Sizes that are at least 0 wherever the condition has that truth."""
    kind, _, *parts = condition
    if kind == "holds":
        return [parts[0] if truth else -parts[0] - 1]
    if kind == "not":
        return implied(parts[0], not truth)
    joined = kind == ("and" if truth else "or")
    return [size for part in parts for size in implied(part, truth)] if joined else []


def may_trap(tree: Expression) -> bool:
    """Whether this one step may divide an integer by zero."""
    if tree[0] not in DIVISIONS or is_float(tree[1]):
        return False
    return tree[3][0] != "size" or not sz.at_most(1, tree[3][2])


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
        kind, dtype, *parts = tree
        match kind:
            case "size":
                size = self.at(parts[0])
                if isinstance(size, int) and abs(size) < 2**31:
                    return literal(self.scope, size, dtype)
                return self.scope.integer(size).to(dtype)
            case "holds":
                return self._holds(parts[0])
            case "literal":
                return literal(self.scope, number_of(tree), dtype)
            case "total":
                return self.totals[parts[0]]
            case "load":
                return self.access(tree, lambda index: self.read(parts[0], index))
            case "if":
                return self._choose(*parts)
            case "reduce":
                extents, firsts, updates = (part[2:] for part in parts[1:])
                start = replace(self, totals=[self.term(first) for first in firsts])
                return start._loop(extents, updates)[parts[0]]
        terms = [self.term(part) for part in parts]
        if kind in ("cast", "bits"):
            return scalar.cast(terms[0], dtype) if kind == "cast" else terms[0].view(dtype)
        return _floored(kind, *terms) if kind not in FUNCTIONS else _apply(kind, *terms)

    def access(self, load: Expression, use: Callable[[Index], Term], index: Index = ()) -> Term:
        """Uses the element's index, unless that is out of range."""
        _, dtype, place, *entries = load
        if len(index) == len(entries):
            return use(index)
        entry, extent = entries[len(index)], self.shapes[place][len(index)]
        if self._is_inside(entry, extent):
            return self.access(load, use, (*index, self.at(entry[2])))
        i, limit = self.scope.keep(self.term(entry).to("int64")), self.scope.integer(extent)

        def inside() -> Term:
            known = self.at(entry[2]) if entry[0] == "size" else self.scope.as_index(i, extent)
            return self.access(load, use, (*index, known))

        def outside() -> Term:
            for stop in self.stops:
                stop()
            return scalar.cast(scalar.fail(i, Fault.INDEX, i, limit), dtype)

        if extent == 0:
            return self.scope.choose(i.equals(i), outside, outside)
        return self.scope.choose((i >= 0) & (i < limit), inside, outside)

    def count(self, extent: Expression) -> Size:
        """The trips of a loop, or a negative number for none."""
        if extent[0] == "size":
            return self.at(extent[2])
        given = self.term(extent).to("int64")
        return self.scope.as_index(scalar.maximum(given, given.like(0)), 2**62)

    def _is_inside(self, entry: Expression, extent: Size) -> bool:
        if entry[0] != "size":
            return False
        i = self.at(entry[2])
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
        if test.lanes > 1 and all(map(self._is_harmless, (*walk(yes), *walk(no)))):
            return test.pick(self.term(yes), self.term(no))
        return self.scope.choose(
            test,
            lambda: self.knowing(implied(condition, True)).term(yes),
            lambda: self.knowing(implied(condition, False)).term(no),
        )

    def _is_harmless(self, tree: Expression) -> bool:
        if tree[0] == "load":
            return all(map(replace(self, trusted=False)._is_inside, tree[3:], self.shapes[tree[2]]))
        return not may_trap(tree)

    def _loop(self, extents: Sequence[Expression], updates: Sequence[Expression]) -> Sequence[Term]:
        if not extents:
            return [self.scope.keep(self.term(update)) for update in updates]

        def step(i: Size, totals: Sequence[Term], *stop: Callable[[], None]) -> Sequence[Term]:
            indices = {**self.indices, axis(len(self.indices)): i}
            inner = replace(self, indices=indices, totals=totals, stops=(*self.stops, *stop))
            return inner._loop(extents[1:], updates)

        count = self.count(extents[0])
        guarded = any(part[0] == "holds" for update in updates for part in walk(update))
        trips = sz.product(n[2] if n[0] == "size" else _UNROLLED + 1 for n in extents)
        if guarded and isinstance(count, int) and isinstance(trips, int) and trips <= _UNROLLED:
            return reduce(lambda totals, i: step(i, totals), range(count), self.totals)
        return self.scope.repeat(count, self.totals, step)


@dataclass(frozen=True)
class Formula(Primitive):
    shape: Shape
    tree: Expression

    def infer(self, node: Node) -> list[Type]:
        return [Type(self.shape, self.tree[1])]

    def sizes(self) -> list[Expr]:
        return [size for size in (*self.shape, *sizes_in(self.tree)) if isinstance(size, Expr)]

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
    steps = (part[0] for part in walk(tree) if is_float(part[1]) == is_float(tree[1]))
    each = sum(FUNCTIONS[step].flops for step in steps if step in FUNCTIONS)
    count = sz.product(shape)
    for k, extent in enumerate(tree[3][2:] if tree[0] == "reduce" else (), len(shape)):
        rows = [n for a, n in enumerate(shape) if axis(a) in sz.symbols(*sizes_in(extent))]
        if extent[0] == "size" and not any(s.name[0] == "#" for s in sz.symbols(extent[2])):
            count *= extent[2]
            continue
        covered = (
            n
            for load in walk(tree)
            if load[0] == "load"
            for entry, n in zip(load[3:], shapes[load[2]], strict=True)
            if entry[0] != "load" and axis(k) in sz.symbols(*sizes_in(entry))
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
