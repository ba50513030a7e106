"""Traces several methods of one model, which may be called in any order.

What one method leaves in the model, another may read. So the phases are all the states that any
sequence of calls leads to, and every method is traced from each. A method that raises an error in
some phase, as a decoder does before anything is encoded, is refused when it is called there.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from .... import ops
from ....errors import ModelError, RouladeError, UnsupportedError, some, within
from ....ir import Graph, Program, building
from ....ir.graph import inline
from ....ops.flow import require_true
from ...source import Call
from ..exporting.capture import Tracer
from ..exporting.trace import Trace
from ..flow.following import answering_as, with_fallbacks
from ..mutation.state import Axes, State, axes_by_path
from ..source import TorchSource, general_sizes
from .carried import Carried
from .cases import switch
from .equality import fingerprint, needed
from .exploration import Case, explore
from .phases import PHASE_LIMIT, Phase, phase_of
from .program import Builder, Machine, add_phase, is_among
from .regions import Point


def convert_methods(model: Any, sources: Mapping[str, TorchSource]) -> dict[str, Program]:
    """`model` is what the paths of the state start from, or None."""
    methods = {name: _Method.of(source) for name, source in sources.items()}

    def attempt() -> dict[str, Program]:
        found = _explored(_tracers(model, methods))
        phases = _reachable({name: found.phases_of(name) for name in methods})
        by_state = zip(*phases.values(), strict=True)
        carried = Carried([phase for alike in by_state for phase in alike])
        programs = {}
        for name, method in methods.items():
            with within(f"the method {name!r}"):
                refusals = [found.refusals[name][p.state] for p in phases[name] if not p.cases]
                machine = _Machine(name, phases[name], method.example, carried, refusals)
                programs[name] = machine.program(None, {})
        return programs

    dimensions = (dim for method in methods.values() for dim in method.dimensions.values())
    programs, notes = with_fallbacks(attempt, any(dim.optional for dim in dimensions))
    next(iter(programs.values())).graph.notes += notes
    return programs


class _Method(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    dimensions: Any
    example: Point
    general: Point

    @classmethod
    def of(cls, source: TorchSource) -> "_Method":
        assert isinstance(source.example, Call)
        arguments, dimensions = source.read(source.example)
        return cls(source.model, arguments, dimensions, *general_sizes(arguments, dimensions))


class _Tracer(Tracer):
    """One method's. A state may come from a call of another, which had other sizes."""

    method: _Method

    def trace(
        self, state: State, sizes: Mapping[str, int] | None = None, values: Mapping[str, Any] = {}
    ) -> Trace:
        own = dict(self.method.general)
        for dim in self.dimensions.values():
            n = state.sizes.get(dim.name, 0)
            if max(dim.low, 2) <= n <= (dim.high or n) and dim.named:
                own[dim.name] = n
        with answering_as(self):
            return super().trace(state, own | dict(sizes or {}), values)


def _tracers(model: Any, methods: Mapping[str, _Method]) -> dict[str, _Tracer]:
    """They see one heap, so that a path means the same to all."""
    roots = {} if model is None else {"": model}
    inner = list(model.modules()) if isinstance(model, nn.Module) else [model]
    for name, method in methods.items():
        if not any(method.function is x for x in inner):
            roots[name if model is None else f"{name}()"] = method.function
        classes = method.arguments.classes.items()
        roots |= {f"{name}: {k}": x for k, x in classes if not isinstance(x, type)}
    tracers: dict[str, _Tracer] = {}
    for name, method in methods.items():
        first = next(iter(tracers.values()), None)
        tracers[name] = _Tracer(*method[:3], roots=roots, beside=first)
        tracers[name].method = method
    return tracers


class _Grows(Exception):
    """More extents of the state have turned out to change, and the search starts again."""


def _explored(tracers: Mapping[str, _Tracer]) -> "_Search":
    """A cache may be traced for any length from the first call on, from the second, or never."""
    growing = set[tuple[str, int]]()
    with suppress(_Grows):
        return _Search(tracers, {}, 0, growing).run()
    for since in 0, 1:
        with suppress(RouladeError):
            if (found := _growing(tracers, growing, since)).has_any_length():
                return found
    return _Search(tracers, {}, 0, None).run()


def _growing(
    tracers: Mapping[str, _Tracer], growing: set[tuple[str, int]], since: int
) -> "_Search":
    while True:
        with suppress(_Grows):
            return _Search(tracers, axes_by_path(growing), since, growing).run()


class _Search:
    """Breadth first, from the model as it is."""

    def __init__(
        self,
        tracers: Mapping[str, _Tracer],
        axes: Axes,
        since: int,
        growing: set[tuple[str, int]] | None,
    ) -> None:
        """`axes` vary from the state numbered `since` on. One that changes at two calls in a row
        joins `growing`, if that is given, and ends the search.
        """
        self.tracers, self.axes, self.since, self.growing = tracers, axes, since, growing
        self.states = [next(iter(tracers.values())).first_state({})]
        self.cases = {name: dict[State, list[Case]]() for name in tracers}
        self.refusals = {name: dict[State, ModelError]() for name in tracers}
        self._resized = {self.states[0]: set[tuple[str, int]]()}  # By the call that led there.

    def run(self) -> "_Search":
        for number, state in enumerate(self.states):
            if number >= self.since:
                state.let_grow(self.axes)
            count = None
            while count != len(state.variables):  # What any method writes, all must read anew.
                count = len(state.variables)
                for name in self.tracers:
                    self._trace(name, state)
                    if count != len(state.variables):
                        break
            for cases in self.cases.values():
                for case in cases.get(state, ()):
                    self._reach(state, case.trace.after)
        for name, cases in self.cases.items():
            if not cases:
                *_, last = self.refusals[name].values()
                raise ModelError(f"the method {name!r}: {last}") from last.__cause__
        return self

    def has_any_length(self) -> bool:
        """Whether no method fixes an extent that grows."""
        return all(
            any(isinstance(case.trace.extents[place][axis], str) for case in cases)
            for by_state in self.cases.values()
            for cases in by_state.values()
            for first in [cases[0].trace]
            for place, variable in enumerate(first.variables, len(first.input_names))
            for axis in variable.varying & self.axes.get(variable.path, frozenset())
        )

    def phases_of(self, name: str) -> list[Phase]:
        """One for each state. It has no cases where the method cannot be called."""
        phases = [Phase(state, self.cases[name].get(state, [])) for state in self.states]
        for phase in phases:
            for after in (case.trace.after for case in phase.cases):
                if (target := phase_of(after, phases)) is None:
                    raise _unsettled(phase.state, after)
                phase.targets.append(target)
        return phases

    def _trace(self, name: str, state: State) -> None:
        tracer = self.tracers[name]
        self.cases[name].pop(state, None)
        self.refusals[name].pop(state, None)
        try:
            first = tracer.trace(state)
        except ModelError as error:
            self.refusals[name][state] = error
            return
        except UnsupportedError as error:
            raise UnsupportedError(f"the method {name!r}: {error}") from error.__cause__
        self.cases[name][state] = explore(tracer, state, first, tracer.method.example)

    def _reach(self, state: State, after: State) -> None:
        if not all(known.differences(after) for known in self.states):
            return
        resized = self._resized[after] = state.resized(after)
        if self.growing is not None and resized & self._resized[state] - self.growing:
            self.growing |= resized
            raise _Grows
        if len(self.states) == PHASE_LIMIT:
            raise _unsettled(state, after)
        self.states.append(after)


def _reachable(phases: Mapping[str, list[Phase]]) -> dict[str, list[Phase]]:
    """A state may have become a case of another, once more of that one's tensors were variables."""
    found = [own[0].state for own in phases.values()][:1]
    for state in found:
        leaving = (phase for own in phases.values() for phase in own if phase.state is state)
        found += dict.fromkeys(x.state for p in leaving for x in p.targets if x.state not in found)
    return {
        name: [phase for state in found for phase in own if phase.state is state]
        for name, own in phases.items()
    }


def _unsettled(state: State, after: State) -> UnsupportedError:
    return UnsupportedError(
        f"the methods keep state in {some(list(map(repr, state.differences(after))))}, which takes "
        f"more than {PHASE_LIMIT} forms: keep a number in a tensor, and give each tensor its "
        "shape when the model is made"
    )


class _Machine(Machine):
    def __init__(
        self,
        name: str,
        phases: Sequence[Phase],
        example: Point,
        carried: Carried,
        refusals: Collection[ModelError],
    ) -> None:
        super().__init__([phase for phase in phases if phase.cases], example)
        self.name, self.every_phase, self.carried, self.refusals = name, phases, carried, refusals

    def builder(self, form: str) -> Builder:
        return _Builder(self, form, self.every_phase, self.carried)


class _Builder(Builder):
    """All methods number the phases alike, and have all the state."""

    machine: _Machine

    def join(self, program: Program) -> list[Phase]:
        """Phases in which the method computes the same share a branch."""
        graph = program.graph
        graphs = {k: self.phase(phase) for k, phase in enumerate(self.phases) if phase.cases}
        if len(self.phases) == 1:
            with building(graph):
                graph.outputs = inline(graphs[0])[:-1]
            return self.phases
        phase = add_phase(program, len(self.phases))
        # A constant step is taken out of its graph, so that phases which differ only in it agree.
        steps, alike = np.zeros(len(self.phases), "int64"), dict[object, list[int]]()
        for k, own in graphs.items():
            with building(own):
                if (step := own.outputs[-1].data) is not None:
                    steps[k], own.outputs[-1] = step, ops.constant(0, "int64")
            needed(own)
            key = fingerprint(Graph(graph.inputs, own.nodes, own.outputs))
            alike.setdefault(key, []).append(k)

        with building(graph):
            for error in list(self.machine.refusals)[:1]:
                message = f"the method {self.machine.name!r} cannot be called in this state"
                graph.notes.append(f"in some states a call is refused, as {_cause(error)}")
                require_true(is_among(phase, graphs), f"{message}: {_cause(error)}")
            branches = [(partial(is_among, phase, x), graphs[x[0]]) for x in alike.values()]
            *results, by_sizes = switch(branches)  # The step, where a call's sizes decide it.
            after = phase if by_sizes.data is not None else phase + by_sizes
            for k in np.flatnonzero(steps).tolist():
                after = ops.where(ops.equal(phase, k), ops.constant(k + steps[k], "int64"), after)
            graph.outputs = [*results, after]
        return self.phases


def _cause(error: ModelError) -> str:
    line = str(error).partition("\n")[0]
    return line.replace("torch.export could not trace the model", "the original fails", 1)
