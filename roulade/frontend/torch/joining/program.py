"""Builds the `Program` of a model's phases and cases: its inputs, state and outputs."""

import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from operator import or_

import numpy as np
import torch

from roulade_runtime.phases import PHASE

from .... import ops
from ....errors import RouladeError, UnsupportedError, warn
from ....ir import Graph, Program, Value, building
from ....ir.graph import inline
from ...outline import outline_of
from ..exporting.trace import Trace
from ..nesting import unused
from ..nodes import operations
from ..registry import dtypes_in
from .carried import Carried, StateTensor, first_value, tensor_of, value_of
from .cases import Cases, switch
from .equality import fingerprint, needed
from .inputs import Inputs
from .phases import Phase
from .regions import Point, Space, axes_of


class Machine:
    """All that tracing has found. Results of each form, such as a rank, make one program."""

    def __init__(self, phases: Sequence[Phase], example: Point) -> None:
        self.phases, self.example = phases, example
        self.traces = [t for p in phases for case in p.cases for t in (case.trace, *case.twins)]
        self.forms = {trace.form for trace in self.traces}
        self._space = Space(self.traces[0])
        self.form = self.form_at(example) or self.traces[0].form
        for phase in phases:
            if all(case.trace.form != self.form for case in phase.cases):
                raise UnsupportedError(
                    "the model's result has another nesting, rank or dtype at a later call than "
                    "at the first, so it cannot keep its state: return the same at every call"
                )

    def form_at(self, sizes: Point) -> str | None:
        point = self.traces[0].sizes | sizes
        cases = (case for case in self.phases[0].cases if case.serves(self._space, point))
        return next((case.trace.form for case in cases), None)

    def program(self, form: str | None, typical: Mapping[str, int]) -> Program:
        """A size may be 0 if the model allows that, and it is wanted or it costs no work."""
        builder = self.builder(form or self.form)
        possible, wanted = self._emptiable()
        program = builder.program(typical, wanted)
        with suppress(RouladeError):
            looser = program if possible == wanted else builder.program(typical, possible)
            program = looser if outline_of(looser.graph) == outline_of(program.graph) else program
        builder.warn(program)
        return program

    def builder(self, form: str) -> "Builder":
        return Builder(self, form, self.phases, Carried(self.phases))

    def _emptiable(self) -> tuple[set[str], set[str]]:
        """The sizes that every phase serves at 0, and those of them that are wanted so."""
        dimensions = self.traces[0].dimensions.values()
        possible = {dim.name for dim in dimensions if dim.low == 0 and dim.name in self.example}
        for phase in self.phases:
            possible -= {name for name in possible if not Cases(phase.cases).serve_empty(name)}
        wanted = possible & self.traces[0].caches
        wanted |= {name for name, n in self.example.items() if n == 0}
        return possible | wanted, wanted


class Builder:
    """Each phase's graph gives the results, the written arguments, the state, and then by how much
    the number of the phase changes.
    """

    def __init__(
        self, machine: Machine, form: str, phases: Sequence[Phase], carried: Carried
    ) -> None:
        self.machine, self.form, self.phases, self.carried = machine, form, list(phases), carried
        self.traces = [trace for trace in machine.traces if trace.form == form]
        self.written = sorted({place for trace in self.traces for place in trace.written})
        stored = (variable for phase in self.phases for variable in self.carried.stored(phase))
        self.state = {tensor_of(v): value_of(tensor_of(v), v) for v in stored}

    def program(self, typical: Mapping[str, int], empty: Collection[str]) -> Program:
        self.inputs = Inputs(self.machine.traces, self.machine.example, empty)
        first, graph = self.traces[0], Graph([*self.inputs.values, *self.state.values()])
        starting = {tensor_of(v): v for v in self.carried.stored(self.phases[0])}
        names = list(first.results)
        for place in self.written:
            names.append(unused(first.input_names[place], names))
        program = Program(
            graph,
            first.input_names,
            names,
            replace(
                first.signature,
                contiguous=any(t.signature.contiguous for t in self.traces),
                bfloat16=_bfloat16_places(first),
            ),
            self.inputs.typical(typical),
            [first_value(tensor, starting.get(tensor)) for tensor in self.state],
            state_names=list(self._names().values()),
        )
        numbers = self.join(program)
        for tensor, name in self._names().items():
            held = [
                number for number, phase in enumerate(numbers) if tensor in self._tensors(phase)
            ]
            if len(held) < len(numbers):
                program.state_phases[name] = held
        self._write_back(program)
        return program

    def _tensors(self, phase: Phase) -> list[StateTensor]:
        return list(map(tensor_of, self.carried.stored(phase)))

    def _names(self) -> dict[StateTensor, str]:
        """Where a path has held tensors of several types, the last has the plain name."""
        names: dict[StateTensor, str] = {}
        for tensor in reversed(self.state):
            names[tensor] = unused(tensor.path, list(names.values()))
        return dict(reversed(names.items()))

    def phase(self, phase: Phase) -> Graph:
        graph, pairs = Graph(), zip(phase.cases, phase.targets, strict=True)
        served = {case: target for case, target in pairs if case.trace.form == self.form}
        if not served:
            raise UnsupportedError("these sizes change the rank of the result at only some calls")
        with building(graph):
            values = {v: self.state[tensor_of(v)] for v in self.carried.stored(phase)}
            inputs = [*self.inputs.values, *self.carried.inputs(phase.cases[0].trace, values)]
            graphs = [self._case(case.trace, inputs, to) for case, to in served.items()]
            steps = [self.phases.index(to) - self.phases.index(phase) for to in served.values()]
            for branch, step in zip(graphs, steps, strict=True) if len(set(steps)) > 1 else ():
                branch.outputs.append(ops.constant(step, "int64"))
            graph.outputs = Cases(list(served)).join(graphs, axes_of(inputs))
            graph.outputs += [ops.constant(steps[0], "int64")] * (len(set(steps)) == 1)
        return graph

    def _case(self, trace: Trace, inputs: list[Value], target: Phase) -> Graph:
        graph, kept = Graph(), self.carried.stored(target)
        with building(graph):
            outputs, left = self.carried.leave(trace, trace.narrowed(inputs), kept)
            new = dict(zip(map(tensor_of, kept), left, strict=True))
            graph.outputs = [outputs[place] for place in trace.results.values()]
            for k in self.written:
                x = inputs[k]
                graph.outputs.append(
                    _like(outputs[trace.written[k]], x) if k in trace.written else x
                )
            for tensor, x in self.state.items():
                graph.outputs.append(_like(new[tensor], x, tensor) if tensor in new else x)
        return graph

    def join(self, program: Program) -> list[Phase]:
        """Phases that compute the same share a branch, and a last one that does adds nothing.

        Gives the phases that are left, by number.
        """
        graphs = list(map(self.phase, self.phases))
        graph, is_chain = program.graph, all(len(set(p.targets)) == 1 for p in self.phases)
        keys: list[object] = list(range(len(graphs)))
        numbered = list(self.phases)
        if len(graphs) > 1 and is_chain and len(self.machine.forms) == 1:
            for g in graphs:  # The copies share their nodes, whose dead results `fingerprint` cuts.
                needed(g)
            keys = [fingerprint(Graph(graph.inputs, g.nodes, g.outputs[:-1])) for g in graphs]
            while self.phases[-1].targets[0] is self.phases[-1] and keys[-2:-1] == keys[-1:]:
                del keys[-2], graphs[-2], numbered[-2]
            keys = [(key, str(g.outputs[-1].data)) for key, g in zip(keys, graphs, strict=True)]
        with building(graph):
            if len(graphs) == 1:
                graph.outputs = inline(graphs[0])[:-1]
                return numbered
            phase = add_phase(program, len(graphs))
            alike = {key: [k for k, other in enumerate(keys) if other == key] for key in keys}
            last = alike.pop(keys[-1])
            branches = [(partial(is_among, phase, x), graphs[x[0]]) for x in alike.values()]
            *results, step = switch([*branches, (partial(is_among, phase, last), graphs[-1])])
            graph.outputs = [*results, phase + step]
        return numbered

    def _write_back(self, program: Program) -> None:
        """A tensor that ousts an argument's, and is of its type, is written over it."""
        first, outputs, signature = self.traces[0], program.graph.outputs, program.signature
        program.written = dict(enumerate(self.written, len(first.results)))
        for result, place in first.replaced.items():
            fits = outputs[result].type == self.inputs.values[place].type
            if fits and place not in program.written.values():
                program.written[result] = place
                signature.replaced = [*signature.replaced, place]
        if any(trace.signature.updates is not None for trace in self.traces):
            signature.updates = signature.updates or []

    def warn(self, program: Program) -> None:
        """Of the rules that the arguments alone can break, whatever the state's sizes.

        Those on a stream's length are left out: its chunks need not meet them.
        """
        streamed = {dim.name for dim in self.traces[0].dimensions.values() if dim.streamed}
        texts, empty = dict[str, None](), [s.name for s in program.sizes if s.low == 0]
        inputs = Inputs(self.machine.traces, self.machine.example, empty)
        for phase in self.machine.phases:
            cases, axes = Cases(phase.cases), axes_of(inputs.values)
            for rule in cases.unmet(inputs.admits):
                text = rule.text(axes)
                if "axis_" not in text and streamed.isdisjoint(re.findall(r"\w+", text)):
                    texts[text] = None
        if texts:
            rules = textwrap.shorten("; ".join(texts), 300, placeholder=" ... (report.conditions)")
            warn(
                f"the library serves only sizes with {rules}, and raises InputError for "
                "others. To say that this is meant, give the Dim a min, a max or a factor"
            )


def add_phase(program: Program, count: int) -> Value:
    """Makes the number of the phase the last tensor of the state. The caller adds its output."""
    program.graph.inputs.append(phase := Value((), "int64"))
    program.state.append(np.zeros((), "int64"))
    program.state_names.append(f"{PHASE}{count}")
    return phase


def is_among(phase: Value, numbers: Iterable[int]) -> Value:
    return reduce(or_, (ops.equal(phase, number) for number in numbers))


def _like(value: Value, old: Value, tensor: StateTensor | None = None) -> Value:
    """In the type of the tensor that it is stored in, but for the extents of that which vary."""
    if value.rank != old.rank:
        value = ops.broadcast_to(value, old.shape)
    fixed = tensor.extents if tensor else old.shape
    shape = tuple(n if m is None else m for n, m in zip(value.shape, fixed, strict=True))
    return ops.cast(ops.with_shape(value, shape), old.dtype)


def _bfloat16_places(trace: Trace) -> dict[str, list[int]] | None:
    sides = {"inputs": trace.fakes[: len(trace.input_names)], "outputs": trace.result_fakes}
    places = {
        side: [k for k, x in enumerate(fakes) if getattr(x, "dtype", None) == torch.bfloat16]
        for side, fakes in sides.items()
    }
    inside = (torch.bfloat16 in dtypes_in(x) for x in operations(trace.program.graph_module))
    return places if any(places.values()) or any(inside) else None
