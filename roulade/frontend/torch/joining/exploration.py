"""Traces the other side of each guard on sizes, so that one library serves both."""

from contextlib import suppress
from dataclasses import dataclass, field

from ....errors import RouladeError
from ....ir import Require, Value
from ....ir.sizes import symbols
from ..exporting.capture import Tracer
from ..exporting.guards import Guard
from ..exporting.trace import Trace, axis_name
from ..mutation.state import State
from ..mutation.variables import Variable
from .equality import fingerprint
from .regions import Point, Space

CASE_LIMIT = 8  # Other sides that are traced from one state. As many more may fail.


@dataclass(eq=False)
class Case:
    """A trace, which serves the sizes of its own guards and those of its `twins`."""

    trace: Trace
    twins: list[Trace] = field(default_factory=list)

    @property
    def regions(self) -> list[list[Guard]]:
        return [trace.guards for trace in (self.trace, *self.twins)]

    def serves(self, space: Space, point: Point) -> bool:
        return any(space.broken(guards, point) is None for guards in self.regions)


def explore(tracer: Tracer, state: State, first: Trace, example: Point) -> list[Case]:
    """`first` is the trace at the sizes that led to `state`."""
    while True:
        search = _Search(tracer, state, first, example)
        try:
            search.run(empty=False)
            search.run(empty=True)
            return sorted(search.cases, key=lambda case: len(fixed_by(case.trace)))
        except _Outdated:
            first = tracer.trace(state)


def fixed_by(trace: Trace) -> set[str]:
    """The sizes that tracing took for numbers."""
    axes = trace.dimensions.items()
    return {dim.name for (k, axis), dim in axes if isinstance(trace.extents[k][axis], int)}


class _Outdated(Exception):
    """Another side has shown that a constant is a variable, which every trace must know."""


class _Search:
    def __init__(self, tracer: Tracer, state: State, first: Trace, example: Point) -> None:
        self.tracer, self.state, self.first, self.space = tracer, state, first, Space(first)
        self.cases, self.traces, self.failed = [Case(first)], [first], list[Point]()
        self.points = [first.sizes | example, *self.space.around(first)] if first.guards else []
        # Keys and values start empty together, though either may be unable to be so alone.
        start = first.sizes | dict.fromkeys(first.caches, 0)
        if len(first.caches) > 1 and self.points and self.space.is_plausible(start):
            self.points.insert(1, start)
        # Only these are worth a case of their own for being 0. The state's sizes are among them.
        self.caches = first.caches | {name for name in first.sizes if not example.get(name)}

    def run(self, empty: bool) -> None:
        """Tries the points that have a size of 0, or else those that have none."""
        most_traces, most_failed = len(self.traces) + CASE_LIMIT, len(self.failed) + CASE_LIMIT
        while len(self.traces) < most_traces and len(self.failed) < most_failed:
            if (point := self._untried(empty)) is None:
                return
            if (trace := self._trace(point)) is not None and self._keep(trace):
                self.traces.append(trace)
                self.points += self.space.around(trace)
            else:
                self.failed.append(point)

    def _untried(self, empty: bool) -> Point | None:
        """Calls that leave each trace at the same guard are taken to fare alike."""
        hopeless = set(map(self._exits, self.failed))
        barred = {self._zeros(point) for point in self.failed} - {frozenset[str]()}
        for point in self.points:
            zeros = self._zeros(point)
            if bool(zeros) == empty and not any(others <= zeros for others in barred):
                exits = self._exits(point)
                if all(self._may_pass(guard, point) for guard in exits) and exits not in hopeless:
                    return point
        return None

    def _may_pass(self, guard: Guard | None, point: Point) -> bool:
        """PyTorch demands that two sizes which broadcast be equal, though one may also be 1."""
        if guard is None or not guard.is_demand:
            return guard is not None
        named = {axis_name(*key): dim for key, dim in self.first.dimensions.items() if dim.named}
        dims = [named[side] for side in guard.text.split(" == ") if side in named]
        return len(dims) == 2 and any(dim.extent(point[dim.name]) == 1 for dim in dims)

    def _exits(self, point: Point) -> tuple[Guard | None, ...]:
        return tuple(self.space.broken(trace.guards, point) for trace in self.traces)

    def _zeros(self, point: Point) -> frozenset[str]:
        return frozenset(name for name, n in point.items() if n == 0)

    def _trace(self, point: Point) -> Trace | None:
        trace = None
        with suppress(RouladeError):
            trace = self.tracer.trace(self.state, point)
        if self.state.variables != self.first.variables:
            raise _Outdated
        return trace

    def _keep(self, trace: Trace) -> bool:
        if any(_fixes_again(trace, earlier) for earlier in self.traces):
            return False
        if self.space.broken(trace.guards, trace.sizes):
            return False
        try:
            trace.graph(self.space.inputs(trace))
        except RouladeError:
            return False
        if case := next((c for c in self.cases if _serves(self.space, c.trace, trace)), None):
            case.twins.append(trace)
        elif self._zeros(trace.sizes) <= self.caches:
            self.cases.append(Case(trace))
        else:
            return False
        return True


def _fixes_again(trace: Trace, earlier: Trace) -> bool:
    """What fixes a size at two values above 1, as `len` does, would do so at every other."""
    pairs = (
        (trace.sizes[name], earlier.sizes[name]) for name in fixed_by(trace) & fixed_by(earlier)
    )
    return any(a != b and min(a, b) > 1 for a, b in pairs)


def _serves(space: Space, general: Trace, special: Trace) -> bool:
    """Code such as `causal = length > 1 and is_decoder` sets a size apart, mostly for nothing."""
    if general.form != special.form or general.after.differences(special.after):
        return False
    sources = [special.after.source(variable) for variable in general.after.variables]
    if general.written.keys() != special.written.keys() or not all(
        isinstance(x, Variable) for x in sources
    ):
        return False
    with suppress(RouladeError):
        narrowed = general.graph(space.inputs(special), general.after.variables)
        same = fingerprint(narrowed) == fingerprint(special.graph(space.inputs(special), sources))
        return same and _meets_checks(space, general, special.sizes)
    return False


def _meets_checks(space: Space, trace: Trace, point: Point) -> bool:
    """A converter may take any number, and yet require a symbolic size not to be 0 or 1."""
    inputs = list(map(Value, space.shapes, (x.dtype for x in space.inputs(trace))))
    graph, own = trace.graph(inputs, trace.after.variables), set(space.symbols.values())
    guards = (node.op.guard for node in graph.nodes if isinstance(node.op, Require))
    return all(space.value(guard, point) >= 0 for guard in guards if symbols(guard) <= own)
