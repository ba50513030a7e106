"""Lowers a partitioned program: its arguments, its results, and what outlasts a call.

State, and an argument that the model writes to, change in one of two ways. A tensor that is only
updated is updated where it lies, under the undo log. Any other is computed aside, and takes its
place once nothing can fail any more.
"""

from collections.abc import Mapping

import numpy as np

from ...errors import UnsupportedError
from ...ir import Expr, Graph, Node, Program, Type, Value
from ...ir.sizes import symbols
from .allocation import Constants, Pool, aligned, is_zero
from .graphs import GraphLowering
from .liveness import Liveness
from .loops import extents_of
from .statements import (
    Address,
    Argument,
    Assign,
    Buffer,
    Copy,
    HostLibrary,
    HostProgram,
    Point,
    Region,
    State,
    Statement,
    Swap,
)
from .tied import Schedules, TiedWeights
from .undo import commit_early
from .writer import Destination, Shared, Writer


def lower(
    programs: Mapping[str, Program], schedules: Schedules, constants: Constants, sites: list[Node]
) -> HostLibrary:
    """It adds to `constants` and `sites`, which levels share. Methods share state by its names."""
    constants.begin()
    shared = Shared(constants, sites=sites)
    state, methods = _StateLayout(shared), {}
    nodes = [node for program in programs.values() for node in program.graph.nodes]
    weights = TiedWeights(Graph(nodes=nodes), schedules)
    for name, program in programs.items():
        methods[name] = _ProgramLowering(program, shared).write(state, weights)
        shared.buffers.retire()
    region_bytes = {
        Region.CONSTANTS: shared.constants.nbytes,
        Region.ZEROS: shared.constants.zero_bytes,
        Region.STATE: state.nbytes,
    }
    kernels, buffers = list(shared.kernels.values()), shared.buffers.all
    return HostLibrary(methods, state.all, kernels, buffers, region_bytes, constants.repacking)


class _StateLayout:
    def __init__(self, shared: Shared) -> None:
        self.shared, self.all, self.nbytes = shared, list[State](), 0
        self._places: dict[str, int] = {}

    def place(self, name: str, x: Value, outermost: int, data: np.ndarray) -> int:
        """`x` has its axes in the order of `data`."""
        shape = tuple(n if isinstance(n, int) else None for n in x.shape)
        if name in self._places:
            known = self.all[self._places[name]]
            if (known.dtype, known.shape, known.outermost) != (x.dtype, shape, outermost):
                raise UnsupportedError(
                    f"the state {name!r} is {known.dtype}{list(known.shape)} in one method, and "
                    f"{x.dtype}{list(shape)} in another, or grows along another axis"
                )
            return self._places[name]
        if None in shape:
            address = Address(self.shared.buffers.new(Pool.GROWING))
        else:
            address = Address(Region.STATE, self.nbytes)
            self.nbytes += aligned(data.nbytes)
        first = Address(Region.ZEROS) if is_zero(data) else self.shared.constants.write([data])
        self.all.append(State(name, x.dtype, shape, outermost, address, first, data.shape))
        return self._places.setdefault(name, len(self.all) - 1)


class _ProgramLowering:
    def __init__(self, program: Program, shared: Shared) -> None:
        self.program, graph = program, program.graph
        self.inputs = graph.inputs[: len(program.input_names)]
        self.results = graph.outputs[: len(program.output_names)]
        self.state, self.next_state = program.state_inputs, program.state_outputs
        # By the place of the output that replaces each.
        self.lasting = {k: graph.inputs[j] for k, j in program.written.items()}
        self.lasting.update(enumerate(self.state, len(self.results)))
        pairs = [(x, graph.outputs[k]) for k, x in self.lasting.items()]
        self.out = Writer(program, Liveness(graph, pairs), shared)
        self.out.lasting = {x: number for number, x in enumerate(self.lasting.values())}
        self.commit: list[Statement] = []  # What ends a call that has succeeded. It cannot fail.

    def write(self, layout: _StateLayout, weights: TiedWeights) -> HostProgram:
        out, graph = self.out, self.program.graph
        first_site, first_buffer = len(out.sites), len(out.buffers.all)
        for symbol in self.program.sizes:
            out.limit(symbol.size, f"the size {symbol}")
        out.addresses.update((x, Address(Argument(k))) for k, x in enumerate(self.inputs))
        state = dict(self._state(layout, k, x) for k, x in enumerate(self.state))
        owned = [not symbols(*x.shape) <= out.given for x in self.results]
        destinations = [
            self._replace(self.lasting[k], x) if k in self.lasting else self._result(k, x, owned[k])
            for k, x in enumerate(graph.outputs)
        ]
        GraphLowering(out, weights).graph(graph, destinations)
        results = [
            self._keep_extents(x) if own else x.type
            for x, own in zip(self.results, owned, strict=True)
        ]
        varying = tuple(
            dict.fromkeys(n for x in self.state for n in x.shape if isinstance(n, Expr))
        )
        self.commit.append(Assign(varying, extents_of(varying, self.state, self.next_state)))
        body = commit_early(out.statements) if self.lasting else out.statements
        return HostProgram(
            list(self.program.sizes),
            [x.type for x in self.inputs],
            results,
            owned,
            state,
            list(out.plan),
            body + self.commit,
            range(first_site, len(out.sites)),
            range(first_buffer, len(out.buffers.all)),
            out.pointers,
        )

    def _state(self, layout: _StateLayout, k: int, x: Value) -> tuple[int, Value]:
        program = self.program
        axis, (outermost, *others) = program.outermost.get(k, 0), x.shape or (1,)
        dense = Value((*others[:axis], outermost, *others[axis:]) if x.shape else (), x.dtype)
        name = program.state_names[k] if program.state_names else f"state_{k}"
        place = layout.place(name, dense, axis, program.state[k])
        self.out.addresses[x] = layout.all[place].address
        return place, dense

    def _replace(self, x: Value, after: Value) -> Destination:
        out = self.out
        if out.liveness.leads(x, after):
            return None
        if symbols(*x.shape) <= out.given:
            aside = Address(out.allocate(x.nbytes))
            self.commit.append(Copy(out.at(x), aside, x.nbytes))
            return aside
        self.commit.append(Swap(out.buffer_of(x), spare := out.buffers.new(Pool.GROWING)))
        return spare

    def _result(self, k: int, x: Value, owned: bool) -> Address | Buffer:
        argument = Argument(len(self.inputs) + k)
        if not owned:
            self.out.limit(x.nbytes, f"the bytes of the result {self.program.output_names[k]!r}")
            return Address(argument)
        self.commit.append(Point(argument, Address(buffer := self.out.buffers.new(Pool.GROWING))))
        return buffer

    def _keep_extents(self, x: Value) -> Type:
        """The caller asks for them after the call, when those of the state have moved on."""
        kept = {n: self.out.variable() for n in x.shape if isinstance(n, Expr)}
        self.commit.insert(0, Assign(tuple(kept.values()), tuple(kept)))
        return Type(tuple(kept[n] if isinstance(n, Expr) else n for n in x.shape), x.dtype)
