"""Which variables are state: those whose values a later call needs, and that are not constants."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .... import ops
from ....errors import UnsupportedError
from ....ir import Graph, Symbol, Value, building
from ....ir.sizes import symbols
from ..dtypes import held_as, name_of
from ..exporting.trace import Trace, axis_name
from ..interpreter import constant_of
from ..mutation.variables import Variable
from .equality import fingerprint, needed
from .phases import Phase
from .regions import Space


class StateTensor(NamedTuple):
    """One tensor of the library's state. Phases whose variables agree in all this share it."""

    path: str
    dtype: str
    extents: tuple[int | None, ...]


def tensor_of(variable: Variable) -> StateTensor:
    return StateTensor(
        variable.path, name_of(variable.dtype, repr(variable.path)), variable.extents
    )


class Carried:
    """The phases come in the order in which they are reached. Several methods' share a state."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases = phases
        self.live: set[Variable] = set()
        self.constants: dict[Variable, Value] = {}
        self._reads = cache(self._reads)  # type: ignore[method-assign]
        while (found := self._needed()) != self.live:
            self.live = found
        self._fold()

    def stored(self, phase: Phase) -> list[Variable]:
        return [v for v in phase.state.variables if v in self.live and v not in self.constants]

    def inputs(self, trace: Trace, values: Mapping[Variable, Value]) -> list[Value]:
        """For the trace's variables. One that nothing needs may be anything."""
        return [
            values[v] if v in values else self.constants[v] if v in self.constants else _unread(v)
            for v in trace.variables
        ]

    def leave(
        self, trace: Trace, inputs: Sequence[Value], variables: Sequence[Variable]
    ) -> tuple[dict[int, Value], list[Value]]:
        """Converts a trace. Gives its outputs, and what it leaves in the next phase's variables."""
        sources = [_source(trace, variable) for variable in variables]
        places = [x.output for x in sources if isinstance(x, Variable) and x.output is not None]
        outputs = trace.convert(inputs, places)
        return outputs, [
            constant_of(x, variable.path) if isinstance(x, Tensor) else outputs[x.output or 0]
            for variable, x in zip(variables, sources, strict=True)
        ]

    def _needed(self) -> set[Variable]:
        """One step backwards: the variables that results, guards and the live ones come from."""
        found = set(self.live)
        for trace, target in (edge for phase in self.phases for edge in phase.edges()):
            sources = (_source(trace, v) for v in target.state.variables if v in self.live)
            kept = [x for x in sources if isinstance(x, Variable)]
            found |= {x.origin for x in kept if x.origin}
            computed = (x for x in kept if not x.origin)
            found |= self._reads(trace, frozenset(computed)) if trace.variables else set()
        for phase in (phase for phase in self.phases if phase.cases):
            texts = " ".join(g.text for case in phase.cases for r in case.regions for g in r)
            for place, v in enumerate(phase.state.variables, len(phase.cases[0].trace.input_names)):
                found |= {v for axis in v.varying if axis_name(place, axis) in texts}
        return found

    def _reads(self, trace: Trace, kept: frozenset[Variable]) -> set[Variable]:
        graph = trace.graph(Space(trace).inputs(trace), kept)
        live, values = needed(graph), graph.inputs[len(trace.input_names) :]
        pairs = zip(trace.variables, values, strict=True)
        return {v for v, x in pairs if x in live or not live.isdisjoint(symbols(*x.shape))}

    def _fold(self) -> None:
        """What first calls compute from weights alone, and later ones leave alone, is a weight."""
        order = {phase.state: place for place, phase in enumerate(self.phases)}
        changing = {
            v.path
            for phase in self.phases
            for trace, target in phase.edges()
            for v in target.state.variables
            if v in self.live and order[target.state] <= order[phase.state]
            if getattr(_source(trace, v), "origin", None) is not v
        }
        candidates = {
            phase: [v for v in phase.state.variables if v in self.live and v.path not in changing]
            for phase in self.phases
        }
        given: dict[Variable, list[Value]] = {
            v: [constant_of(v.data, v.path)]
            for v in candidates[self.phases[0]]
            if v.data is not None
        }
        for phase in self.phases:
            for v in candidates[phase]:
                if len(prints := set(map(_constant_print, given[v]))) == 1 and None not in prints:
                    self.constants[v] = given[v][0]
            for trace, target in phase.edges():
                if order[target.state] > order[phase.state] and candidates[target]:
                    inputs, count = Space(trace).inputs(trace), len(trace.input_names)
                    values = (
                        dict(zip(trace.variables, inputs[count:], strict=True)) | self.constants
                    )
                    with building(Graph()):
                        inputs[count:] = self.inputs(trace, values)
                        _, left = self.leave(trace, trace.narrowed(inputs), candidates[target])
                    for v, x in zip(candidates[target], left, strict=True):
                        given.setdefault(v, []).append(x)


def first_value(tensor: StateTensor, variable: Variable | None) -> np.ndarray:
    if variable is None or variable.data is None:
        return np.zeros([n or 0 for n in tensor.extents], tensor.dtype)
    return np.array(constant_of(variable.data, tensor.path).data, order="C")


def value_of(tensor: StateTensor, variable: Variable) -> Value:
    extents = enumerate(tensor.extents)
    return Value(
        tuple(Symbol(variable.name_of(k), 0).size if n is None else n for k, n in extents),
        tensor.dtype,
    )


def _source(trace: Trace, variable: Variable) -> Variable | Tensor:
    if (source := trace.after.source(variable)) is None:
        raise UnsupportedError(
            f"the model keeps state in {variable.path!r}, which does not settle: keep a history "
            "in a tensor, or in a deque that starts full"
        )
    return source


def _unread(variable: Variable) -> Value:
    return ops.full(variable.shape, 0, held_as(variable.dtype))


def _constant_print(x: Value) -> Hashable:
    if x.data is None and (data := ops.known(x)) is not None:
        x.data, x.node = data, None
    return None if x.data is None else fingerprint(Graph(outputs=[x]))
