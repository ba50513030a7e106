"""Traces the other side of each guard on sizes, so that one library serves both."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from ...errors import RouladeError
from ...ir import Graph, building
from .capture import Tracer
from .comparison import fingerprint
from .guards import Guard
from .regions import Point, Space
from .state import State
from .trace import Trace

CASE_LIMIT = 8  # Traces from one state that succeed. As many more may fail.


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
    while (traces := _other_sides(tracer, state, first, example)) is None:
        first = tracer.trace(state)
    space, cases = Space(first), list[Case]()
    for trace in sorted(traces, key=lambda trace: len(fixed_by(trace))):
        if case := next((c for c in cases if _serves(space, c.trace, trace)), None):
            case.twins.append(trace)
        else:
            cases.append(Case(trace))
    return cases


def fixed_by(trace: Trace) -> set[str]:
    """The sizes that tracing took for numbers."""
    axes = trace.dimensions.items()
    return {dim.name for (k, axis), dim in axes if isinstance(trace.extents[k][axis], int)}


def _other_sides(tracer: Tracer, state: State, first: Trace, example: Point) -> list[Trace] | None:
    """None if another side has shown that a constant is a variable, which all traces must know."""
    space, traces, failed = Space(first), [first], list[Point]()
    points = [first.sizes | example, *space.around(first)] if first.guards else []
    emptiable = first.caches | {name for name in first.sizes if not example.get(name)}
    while len(traces) < CASE_LIMIT and len(failed) < CASE_LIMIT:
        if (point := _untried(space, traces, failed, points, emptiable)) is None:
            break
        try:
            trace = tracer.trace(state, point)
            if state.variables != first.variables:
                return None
            _fingerprint(space, trace, trace, [])
        except RouladeError:
            if state.variables != first.variables:
                return None
            failed.append(point)
            continue
        if any(_fixes_again(trace, earlier) for earlier in traces) or space.broken(
            trace.guards, point
        ):
            failed.append(point)
        else:
            traces.append(trace)
            points += space.around(trace)
    return traces


def _fixes_again(trace: Trace, earlier: Trace) -> bool:
    """What fixes a size at two values above 1, as `len` does, would do so at every other."""
    pairs = (
        (trace.sizes[name], earlier.sizes[name]) for name in fixed_by(trace) & fixed_by(earlier)
    )
    return any(a != b and min(a, b) > 1 for a, b in pairs)


def _untried(
    space: Space,
    traces: Sequence[Trace],
    failed: Iterable[Point],
    points: list[Point],
    emptiable: set[str],
) -> Point | None:
    """Calls that leave each trace at the same guard are taken to fare alike."""

    def exits(point: Point) -> tuple[Guard | None, ...]:
        return tuple(space.broken(trace.guards, point) for trace in traces)

    def is_wanted(point: Point, found: tuple[Guard | None, ...]) -> bool:
        """Nothing but a cache is worth a case for its being empty, unless the model makes one."""
        filled = {name: n or int(name not in emptiable) for name, n in point.items()}
        pairs = () if filled == point else zip(found, exits(filled), strict=True)
        return filled == point or any(a and a.is_models and a != b for a, b in pairs)

    hopeless = set(map(exits, failed))
    for place, point in enumerate(points):
        found = exits(point)
        is_open = all(guard and not guard.is_demand for guard in found) and found not in hopeless
        if is_open and is_wanted(point, found):
            del points[:place]
            return point
    return None


def _serves(space: Space, general: Trace, special: Trace) -> bool:
    """Code such as `causal = length > 1 and is_decoder` sets a size apart, mostly for nothing."""
    if general.form != special.form or general.after.differences(special.after):
        return False
    sources = [special.after.source(variable) for variable in general.after.variables]
    try:
        return _fingerprint(space, general, special, general.after.variables) == _fingerprint(
            space, special, special, sources
        )
    except RouladeError:
        return False


def _fingerprint(space: Space, trace: Trace, within: Trace, kept: Sequence[object]) -> Hashable:
    """Of a trace on the sizes that `within` has. `kept` are variables that it leaves."""
    graph, places = Graph(space.inputs()), [getattr(x, "output", None) for x in kept]
    with building(graph):
        outputs = trace.convert(within.narrowed(graph.inputs), [k for k in places if k is not None])
    order = [*trace.results.values(), *trace.written.values(), *places]
    graph.outputs = [outputs[place] for place in order if place is not None]
    return fingerprint(graph), list(trace.written), [place is None for place in places]
