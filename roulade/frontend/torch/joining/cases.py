"""Joins the graphs of a phase's cases into one, which picks by the sizes of a call."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import NamedTuple

from .... import ops
from ....errors import UnsupportedError
from ....ir import Graph, Size, Value, building
from ....ir import sizes as sz
from ....ir.conditions import as_range
from ....ir.graph import inline
from ....ops.flow import choose
from ..exporting.guards import Guard, evaluate, renamed
from ..scalars import Scalar, Truth, as_tensor, calculate, check
from .exploration import Case
from .regions import Point, Space


class Rule(NamedTuple):
    """Holds if all the guards of any one region do."""

    regions: Sequence[Sequence[Guard]]

    def condition(self, axes: Mapping[str, Size]) -> Scalar:
        def whole(guards: Sequence[Guard]) -> Scalar:
            parts: list[Scalar] = [True, *(evaluate(guard.text, axes) for guard in guards)]
            return reduce(lambda a, b: calculate("and_", a, b), parts)

        return reduce(lambda a, b: calculate("or_", a, b), map(whole, self.regions))

    def text(self, axes: Mapping[str, Size]) -> str:
        """Each side that has a size of 0 only adds to another, and is left out."""
        with building(Graph()), suppress(UnsupportedError):  # `axes` may lack those of the state.
            condition = self.condition(axes)
            if isinstance(condition, Truth) and (text := as_range(condition.guard)):
                return text
        sides = [_clauses(guards, axes) for guards in self.regions]
        sides = [x for x in sides if not any(re.fullmatch(r"\S+ == 0", c) for c in x)] or sides
        texts = list(dict.fromkeys(map(" and ".join, sides)))
        return texts[0] if len(texts) == 1 else " or ".join(f"({text})" for text in texts)

    def require(self, axes: Mapping[str, Size]) -> None:
        check(self.condition(axes), f"the model was traced for sizes with {self.text(axes)}")


def _clauses(guards: Sequence[Guard], axes: Mapping[str, Size]) -> list[str]:
    """Without those that say nothing, the same as another, or only that a size is not 0."""
    texts = (renamed(guard.text, axes) for guard in guards)
    found = {frozenset(text.split(" == ")): text for text in texts}
    telling = [text for sides, text in found.items() if len(sides) > 1 or " == " not in text]
    return [text for text in telling if not re.fullmatch(r"\w+ >= 1", text)] or telling


class Cases:
    def __init__(self, cases: Sequence[Case]) -> None:
        self.cases, self.space = cases, Space(cases[0].trace)
        regions = [guards for case in cases for guards in case.regions]
        texts = [{guard.text for guard in guards} for guards in regions]
        self.common = [guard for guard in regions[0] if all(guard.text in t for t in texts)]
        traces = (trace for case in cases for trace in (case.trace, *case.twins) if trace.guards)
        self.points = [point for trace in traces for point in self.space.around(trace)]

    def rules(self) -> list[Rule]:
        """What a call's sizes must meet: each guard that all cases have, then the rest as one."""
        rest = Rule([self._own(guards) for case in self.cases for guards in case.regions])
        return [*(Rule([[guard]]) for guard in self.common), *[rest] * all(rest.regions)]

    def unmet(self, allowed: Callable[[Point], bool]) -> list[Rule]:
        """The rules that some sizes break, though the user has allowed them."""
        found, points = [], list(filter(allowed, self.points))
        for rule in self.rules():
            left = [p for p in points if not all(self.space.broken(g, p) for g in rule.regions)]
            found += [rule] * (len(left) < len(points))
            points = left
        return found

    def serve_empty(self, name: str) -> bool:
        def is_served(point: Point) -> bool:
            return any(case.serves(self.space, point) for case in self.cases)

        traced = [trace.sizes for case in self.cases for trace in (case.trace, *case.twins)]
        return all(is_served(sizes | {name: 0}) for sizes in traced)

    def join(self, graphs: Sequence[Graph], axes: Mapping[str, Size]) -> list[Value]:
        """`graphs` are those of the cases."""
        for rule in self.rules():
            rule.require(axes)
        self._align(graphs)
        tests = (partial(self._serves, case, axes) for case in self.cases)
        return switch(list(zip(tests, graphs, strict=True)))

    def _serves(self, case: Case, axes: Mapping[str, Size]) -> Value:
        rule = Rule([self._own(guards) for guards in case.regions])
        return ops.reshape(as_tensor(rule.condition(axes)), ())

    def _own(self, guards: Sequence[Guard]) -> list[Guard]:
        common = {guard.text for guard in self.common}
        return [guard for guard in guards if guard.text not in common]

    def _align(self, graphs: Sequence[Graph]) -> None:
        """A result of 1 row where T is 1, and of T rows elsewhere, has T rows."""
        for case, graph in zip(self.cases[1:], graphs[1:], strict=True):
            inside = [point for point in self.points if case.serves(self.space, point)]
            with building(graph):
                graph.outputs = [
                    _like(x, like, [case.trace.sizes, *inside])
                    for x, like in zip(graph.outputs, graphs[0].outputs, strict=True)
                ]


def switch(branches: Sequence[tuple[Callable[[], Value], Graph]]) -> list[Value]:
    """Runs the first graph whose test is true, or else the last. A test is built in its place."""
    *others, (_, chosen) = branches
    for test, graph in reversed(others):
        with building(both := Graph()):
            both.outputs = choose(test(), graph, chosen)
        chosen = both
    return inline(chosen)


def _like(x: Value, like: Value, points: Sequence[Point]) -> Value:
    """With the extents of `like`, where they equal its own at all these points."""
    pairs = zip(x.shape, like.shape, strict=True)
    return ops.with_shape(x, (b if _agree(a, b, points) else a for a, b in pairs))


def _agree(a: Size, b: Size, points: Sequence[Point]) -> bool:
    found = sz.symbols(a, b)
    with suppress(KeyError):
        values = ({symbol: point[symbol.name] for symbol in found} for point in points)
        return a == b or all(sz.evaluate(a - b, at) == 0 for at in values)
    return False
