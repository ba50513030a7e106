"""Traces call after call until the model settles: until a call leaves it as it found it.

The states on the way are its phases. Most models have one, and a model whose first call differs has
two. Python values are constants of a phase, so one that changes for ever cannot be carried.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ....errors import RouladeError, UnsupportedError, some, warn
from ..exporting.capture import Tracer
from ..exporting.trace import Trace
from ..mutation.state import Axes, State, axes_by_path
from ..mutation.variables import Variable
from .equality import fingerprint, needed
from .exploration import Case, explore
from .regions import Point, Space

CALL_LIMIT = 8
PHASE_LIMIT = 12  # With those that only other sizes lead to.
_STEADY_CALLS = 3  # That must agree after a counter has changed the graph.
_FAR_COUNT = 720720 * 10**4  # Past any threshold, and a multiple of any usual period.


@dataclass(eq=False)
class Phase:
    state: State
    cases: list[Case]
    targets: list["Phase"] = field(default_factory=list)  # Where each case leads.

    def edges(self) -> Iterator[tuple[Trace, "Phase"]]:
        return zip((case.trace for case in self.cases), self.targets, strict=True)


def phase_of(state: State, phases: Sequence[Phase]) -> Phase | None:
    """The first whose traces serve a state."""
    return next((x for x in phases if x.state is state or not x.state.differences(state)), None)


_Chain = list[tuple[State, Trace]]


class _Grows(Exception):
    def __init__(self, axes: Axes, since: int) -> None:
        self.axes, self.since = axes, since


def settle(tracer: Tracer, sizes: Point, example: Point) -> list[Phase]:
    """`sizes` are the example's, but none below 2."""
    try:
        chain = _settled(tracer, _chain(tracer, sizes, None, 0))
    except _Grows as grows:
        chain = _growing(tracer, sizes, grows)
    if phases := _connected(tracer, chain, example):
        return phases
    alone = [Phase(state, [Case(trace)]) for state, trace in chain]
    for phase, target in zip(alone, [*alone[1:], alone[-1]], strict=True):
        phase.targets.append(target)
    return alone


def _growing(tracer: Tracer, sizes: Point, grows: _Grows) -> _Chain:
    """A cache may be traced for any length from the first call on, from the second, or never."""
    for since in grows.since, grows.since + 1:
        try:
            chain = _settled(tracer, _chain(tracer, sizes, grows.axes, since))
        except RouladeError:
            continue
        last = chain[-1][1]
        if all(
            isinstance(last.extents[k][axis], str)
            for k, axis in last.dimensions
            if k >= len(last.input_names)
        ):
            return chain
    return _settled(tracer, _chain(tracer, sizes, {}, 0))


def _chain(tracer: Tracer, sizes: Point, growing: Axes | None, since: int) -> _Chain:
    """Unless `growing` says which extents vary, raises if one changes at two calls in a row."""
    state, chain, resized = tracer.first_state(sizes), _Chain(), set[tuple[str, int]]()
    while len(chain) < CALL_LIMIT and all(old.differences(state) for old, _ in chain):
        if growing and len(chain) == since:
            state.let_grow(growing)
        chain.append((state, trace := tracer.trace(state)))
        again, resized = resized, state.resized(trace.after)
        if growing is None and again & resized:
            raise _Grows(axes_by_path(resized), len(chain) - 2)
        state = trace.after
    return chain


def _settled(tracer: Tracer, chain: _Chain) -> _Chain:
    """Cut off at the phase that leads to itself, if need be by ignoring what goes on changing."""
    changes = [state.differences(trace.after) for state, trace in chain]
    if not changes[-1]:
        return chain
    end = chain[-1][1].after
    cycle = next((k for k, (state, _) in enumerate(chain) if not state.differences(end)), None)
    late = changes[CALL_LIMIT // 2 if cycle is None else cycle :]
    moving = list(dict.fromkeys(path for paths in late for path in paths))
    names, steady = some(list(map(repr, moving))), _steady_since(chain)
    if cycle is None and steady:
        is_steady = len(chain) - steady >= _STEADY_CALLS and _stays(tracer, *chain[-1], moving)
    else:
        is_steady = steady <= (cycle or 0)
    only_moving = (k for k in range(steady, len(chain)) if set(changes[k]) <= set(moving))
    first = next(only_moving, len(chain) - 1)
    if not is_steady:
        raise UnsupportedError(
            f"the model keeps state in {names}, which changes what it computes from call to call "
            f"and does not settle within {CALL_LIMIT} calls: keep a number in a tensor, and a "
            "history in a tensor or in a deque that starts full"
        )
    warn(
        f"the model changes {names} at every call. That has not changed what its last traced "
        "calls compute, so the library leaves it out, but a later call might differ: keep a "
        "number that matters in a tensor"
    )
    chain[first][0].ignored = chain[first][1].after.ignored = tuple(moving)
    return chain[: first + 1]


def _steady_since(chain: _Chain) -> int:
    """The first of the last calls that all compute the same."""
    first, last = len(chain) - 1, _behaviour(chain[-1][1])
    while first and _behaviour(chain[first - 1][1]) == last:
        first -= 1
    return first


def _stays(tracer: Tracer, state: State, trace: Trace, counters: Sequence[str]) -> bool:
    """Whether a call far ahead is as this one, so that the counters only told the first apart."""
    kinds = {path: state.heap.values.get(path) for path in counters}
    far = {
        p: x[0](_FAR_COUNT)
        for p, x in kinds.items()
        if isinstance(x, tuple) and x[0] in (int, float)
    }
    try:
        return not far or _behaviour(tracer.trace(state, values=far)) == _behaviour(trace)
    except RouladeError:
        return False


def _behaviour(trace: Trace) -> object:
    """Equal for traces that compute the same results, and keep the same under the same paths."""
    read: dict[str, Variable] = {}
    while True:
        kept = [trace.after.source(variable) for variable in read.values()]
        graph, count = trace.graph(Space(trace).inputs(trace), kept), len(trace.input_names)
        live, values = needed(graph), dict(zip(trace.variables, graph.inputs[count:], strict=True))
        found = {v.path: v for v in sorted(values, key=lambda v: v.path) if values[v] in live}
        if found.keys() <= read.keys():
            graph.inputs[count:] = [values[variable] for variable in read.values()]
            return trace.form, fingerprint(graph), list(read), [x is None for x in kept]
        read = found


def _connected(tracer: Tracer, chain: _Chain, example: Point) -> list[Phase] | None:
    """The phases that calls of any sizes lead to, or None if they are too many."""
    traces, phases = dict(chain), list[Phase]()
    states = list(traces)
    for state in states:
        if len(states) > PHASE_LIMIT:
            return None
        try:
            cases = explore(tracer, state, traces.get(state) or tracer.trace(state), example)
        except RouladeError:
            if state in traces:
                raise
            return None
        phases.append(Phase(state, cases))
        for case in cases:
            case.trace.after.ignored = state.ignored
            if all(known.differences(case.trace.after) for known in states):
                states.append(case.trace.after)
    for phase in phases:
        for after in (case.trace.after for case in phase.cases):
            if (target := phase_of(after, phases)) is None:
                return None
            phase.targets.append(target)
    return _reachable(phases)


def _reachable(phases: list[Phase]) -> list[Phase]:
    found = phases[:1]
    for phase in found:
        found += dict.fromkeys(target for target in phase.targets if target not in found)
    return found
