"""What a program takes for granted about its inputs' symbolic axes, and how to take less.

ONNX promises neither that axes of one name are equal, nor that an axis has any elements. But the
more is assumed, the more is proven: `x[-1:]` has one row only if `x` has any. So a model is
imported under the strictest assumptions, and then under looser ones. The loosest import that does
the same work is kept, and a call that it does not serve gets a program of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from networkx.utils import UnionFind

from ...errors import ModelError, RouladeError
from ...ir import Graph, Loop, Program, Require, Size, Symbol
from ...ir import sizes as sz
from ..outline import outline_of
from .inputs import Axis
from .partial_evaluation import CallNeeded


@dataclass(frozen=True)
class Assumptions:
    leaders: Mapping[Axis, Axis]  # For each axis, the first of those that it is taken to equal.
    filled: frozenset[Axis]  # Those that are taken not to be empty.

    @classmethod
    def none(cls, axes: Iterable[Axis]) -> Self:
        return cls({axis: axis for axis in axes}, frozenset())

    @classmethod
    def strictest(cls, axes: Iterable[Axis], extents: Mapping[Axis, int]) -> Self:
        """All that a call with these extents, if there is one, does not contradict."""
        first: dict[Hashable, Axis] = {}
        leaders = {axis: first.setdefault((axis.name, extents.get(axis)), axis) for axis in axes}
        return cls(leaders, frozenset(axis for axis in leaders if extents.get(axis, 1)))

    @property
    def untied(self) -> Self:
        """With no two axes taken to be equal."""
        return replace(self, leaders={axis: axis for axis in self.leaders})

    @cached_property
    def symbols(self) -> dict[Axis, Symbol]:
        """The first axis of a name keeps it. One that may differ from it is named by its place."""
        declared, names = {axis.name for axis in self.leaders}, dict[str, Axis]()
        for leader in dict.fromkeys(self.leaders.values()):
            name = leader.name
            if name in names:
                name = leader.place
                while name in declared or name in names:
                    name += "_"
            names[name] = leader
        own = {axis: Symbol(name, int(axis in self.filled)) for name, axis in names.items()}
        return {axis: own[leader] for axis, leader in self.leaders.items()}

    def admits(self, extents: Mapping[Axis, int]) -> bool:
        equal = all(extents[axis] == extents[leader] for axis, leader in self.leaders.items())
        return equal and all(extents[axis] for axis in self.filled)

    def adding(self, equal: Iterable[tuple[Axis, Axis]] = (), filled: Iterable[Axis] = ()) -> Self:
        roots = _roots([*self.leaders.items(), *equal])
        first: dict[Hashable, Axis] = {}
        leaders = {axis: first.setdefault((axis.name, roots[axis]), axis) for axis in self.leaders}
        full = {leaders[axis] for axis in (*self.filled, *filled)}
        return type(self)(leaders, frozenset(a for a in leaders if leaders[a] in full))


@dataclass(frozen=True)
class Attempt:
    """A model as it was imported under some assumptions."""

    assumed: Assumptions
    program: Program
    decisions: dict[Size, int]

    @cached_property
    def implied(self) -> Assumptions:
        """The assumptions, with those that the operators' own rules come down to."""
        symbols = self.assumed.symbols
        axes = {symbols[leader]: leader for leader in self.assumed.leaders.values()}
        decided = {k * (size - value) for size, value in self.decisions.items() for k in (1, -1)}
        rules = {g for g in _rules(self.program.graph) if sz.symbols(g) <= axes.keys()} - decided
        known = self.assumed
        while True:
            now = {symbol: known.symbols[axis].size for symbol, axis in axes.items()}
            more = _following(known, {sz.substitute(rule, now) for rule in rules})
            if more == known:
                return known
            known = more


def loosest(
    convert: Callable[[Assumptions], Attempt], strict: Assumptions
) -> tuple[Attempt, Assumptions, Assumptions]:
    """The import to keep, the most that can be assumed, and the least that the model needs."""
    base, needed = _baseline(convert, strict), Assumptions.none(strict.leaders)
    outline, refused = outline_of(base.program.graph), list[Assumptions]()
    for wish in _wishes(base.assumed):
        assumed = wish.adding(needed.leaders.items(), needed.filled)
        with suppress(RouladeError, CallNeeded):
            while assumed not in refused:
                attempt = base if assumed == base.assumed else convert(assumed)
                refused.append(assumed)
                if len(attempt.decisions) > len(base.decisions):
                    break
                if assumed == needed:
                    needed = attempt.implied
                if attempt.implied == assumed and outline_of(attempt.program.graph) == outline:
                    return attempt, base.assumed, needed
                assumed = attempt.implied
    return base, base.assumed, needed


def _baseline(convert: Callable[[Assumptions], Attempt], strict: Assumptions) -> Attempt:
    """Some models give one name to axes that cannot be equal, as a chunk's and its mask's."""
    try:
        return convert(strict)
    except ModelError:
        if strict.untied != strict:
            with suppress(RouladeError):
                return convert(convert(strict.untied).implied)
        raise


def _wishes(strict: Assumptions) -> list[Assumptions]:
    """From the loosest on. What stays empty last is a cache, which is seldom the first input."""
    first = next((axis.input for axis in strict.leaders), None)
    data = frozenset(axis for axis in strict.filled if axis.input == first)
    none = Assumptions.none(strict.leaders)
    return [none, none.adding(filled=data), replace(strict, filled=data), strict.untied]


def _rules(graph: Graph) -> Iterator[Size]:
    """Of a loop, only the equations count: it may rule out the 0 at which it does not run."""
    for node in graph.nodes:
        if isinstance(node.op, Require):
            yield node.op.guard
        elif isinstance(node.op, Loop):
            inner = set(_rules(node.bodies[0]))
            yield from (rule for rule in inner if -rule in inner)


def _following(known: Assumptions, rules: set[Size]) -> Assumptions:
    """Axes of one name are equal if equations give them one value. A rule may also exclude 0."""
    axes = {known.symbols[leader]: leader for leader in known.leaders.values()}
    solutions, filled = list[tuple[Size, Size]](), list[Axis]()
    for rule in rules:
        for symbol in sz.symbols(rule):
            rest, factor = sz.substitute(rule, {symbol: 0}), sz.stride(rule, symbol)
            if sz.at_most(rest, -1):
                filled.append(axes[symbol])
            if factor and -rule in rules and sz.at_most(0, factor) and rest % factor == 0:
                solutions.append((symbol.size, -rest // factor))
    roots, groups = _roots(solutions), defaultdict[Size, list[Axis]](list)
    for symbol, axis in axes.items():
        groups[roots[symbol.size]].append(axis)
    return known.adding(((group[0], axis) for group in groups.values() for axis in group), filled)


def _roots(pairs: Iterable[tuple[Hashable, Hashable]]) -> UnionFind:
    """Gives for any item the one that stands for all that the pairs connect it with."""
    roots = UnionFind()
    for pair in pairs:
        roots.union(*pair)
    return roots
