"""Lowers a partitioned program: its arguments, its results, and what outlasts a call.

State, and an argument that the model writes to, change in one of two ways. A tensor that is only
updated is updated where it lies, under the undo log. Any other is computed aside, and takes its
place once nothing can fail any more.
"""

from typing import BinaryIO

from ...ir import Expr, Program, Type, Value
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
    HostProgram,
    Point,
    Region,
    State,
    Statement,
    Swap,
)
from .tied import Schedules, TiedWeights
from .undo import commit_early
from .writer import Destination, Writer


def lower(program: Program, schedules: Schedules, constants: BinaryIO) -> HostProgram:
    """Writes the constants to a file as it goes."""
    return _ProgramLowering(program, Constants(constants)).write(schedules)


class _ProgramLowering:
    def __init__(self, program: Program, constants: Constants) -> None:
        self.program, graph = program, program.graph
        self.inputs, self.state = _split(graph.inputs, len(program.input_names))
        self.results, self.next_state = _split(graph.outputs, len(program.output_names))
        # By the place of the output that replaces each.
        self.lasting = {k: graph.inputs[j] for k, j in program.written.items()}
        self.lasting.update(enumerate(self.state, len(self.results)))
        pairs = [(x, graph.outputs[k]) for k, x in self.lasting.items()]
        self.out = Writer(program, Liveness(graph, pairs), constants)
        self.out.lasting = {x: number for number, x in enumerate(self.lasting.values())}
        self.commit: list[Statement] = []  # What ends a call that has succeeded. It cannot fail.
        self.state_bytes = 0

    def write(self, schedules: Schedules) -> HostProgram:
        out, graph = self.out, self.program.graph
        for symbol in self.program.sizes:
            out.limit(symbol.size, f"the size {symbol}")
        out.addresses.update((x, Address(Argument(k))) for k, x in enumerate(self.inputs))
        state = [self._state(k, x) for k, x in enumerate(self.state)]
        owned = [not symbols(*x.shape) <= out.given for x in self.results]
        destinations = [
            self._replace(self.lasting[k], x) if k in self.lasting else self._result(k, x, owned[k])
            for k, x in enumerate(graph.outputs)
        ]
        GraphLowering(out, TiedWeights(graph, schedules)).graph(graph, destinations)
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
            out.sites,
            list(out.kernels.values()),
            out.buffers.all,
            out.pointers,
            {
                Region.CONSTANTS: out.constants.nbytes,
                Region.ZEROS: out.constants.zero_bytes,
                Region.STATE: self.state_bytes,
            },
        )

    def _state(self, k: int, x: Value) -> State:
        out, data = self.out, self.program.state[k]
        if symbols(*x.shape):
            out.addresses[x] = Address(out.buffers.new(Pool.GROWING))
        else:
            out.addresses[x] = Address(Region.STATE, self.state_bytes)
            self.state_bytes += aligned(data.nbytes)
        first = Address(Region.ZEROS) if is_zero(data) else out.constants.place(x, [data])
        axis, (outermost, *others) = self.program.outermost.get(k, 0), x.shape or (1,)
        shape = (*others[:axis], outermost, *others[axis:]) if x.shape else ()
        return State(Type(shape, x.dtype), axis, out.at(x), first, data.shape)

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


def _split(values: list[Value], count: int) -> tuple[list[Value], list[Value]]:
    return values[:count], values[count:]
