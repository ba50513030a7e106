"""Turns a partitioned program into C statements, nested in loops and branches.

Both executors run these steps. All their variables are in the frame `f`: see c/frame.h.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count
from typing import NamedTuple, TypeAlias

import numpy as np

from ..ir import DataDim, Graph, If, Loop, Node, Program, Require, Size, Symbol, Value
from ..ir.control import Append
from ..ir.ranges import bounds
from ..ir.sizes import at_most, evaluate, fold, maximum, symbols
from ..partition import Alias, Kernel, Task
from ..partition.lowering import GUESSED_FROM_DATA
from ..schedules import Knobs, Template
from .memory import Constants, Slots


class Repeat(NamedTuple):
    condition: str
    body: list["Step"]


class Branch(NamedTuple):
    condition: str
    yes: list["Step"]
    no: list["Step"]


Step: TypeAlias = str | Repeat | Branch
# An address to write to; a slot, which must grow to fit; or None, to leave a value where it is.
Destination: TypeAlias = str | int | None


class _Turn(NamedTuple):
    """What a loop's carried values need."""

    head: list[Step]  # Before each trip.
    tail: list[Step]  # After it.
    slots: list[int]


_C: dict[str, Callable[[str, str], str]] = {
    "+": "({} + {})".format,
    "*": "({} * {})".format,
    "//": "quotient({}, {})".format,
    "%": "modulo({}, {})".format,
    "min": "least({}, {})".format,
    "max": "most({}, {})".format,
}


def kernel_name(task: Task) -> str:
    return f"kernel_{task.key}"


def _is_late(x: Value) -> bool:
    """Whether the memory of a node's result is settled only while the node runs."""
    assert x.op
    return isinstance(x.op, Append) or not symbols(*x.shape).isdisjoint(x.op.defines())


class Steps:
    """On the graph executor the slots are planned before a call; on the VM they grow as it runs."""

    def __init__(
        self,
        program: Program,
        schedules: dict[Task, tuple[Template, Knobs]],
        constants: Constants,
        planned: bool,
    ) -> None:
        self.schedules, self.constants, self.planned = schedules, constants, planned
        typical = defaultdict(lambda: GUESSED_FROM_DATA, program.sizes)
        self.slots = Slots(lambda size: evaluate(size, typical))
        self.sizes = defaultdict[Symbol, int](count().__next__)  # Places in `f->size`.
        self.sites: list[Node] = []  # What can fail or be timed, by the number that it reports.
        self.loops = self.pointers = 0
        self.resets: list[str] = []
        self.steps: list[Step] = []
        self._address: dict[Value, str] = {}
        self._resized: dict[Value, int] = {}  # The slots of carried values whose shapes vary.
        self._trip = "0"
        self._indices: list[Symbol | None] = []  # Of the loops around.
        self._program(program)

    def size(self, size: Size) -> str:
        return fold(
            size, lambda x: f"{x}LL" if isinstance(x, int) else f"f->size[{self.sizes[x]}]", _C
        )

    def _program(self, program: Program) -> None:
        graph, inputs, outputs = program.graph, len(program.input_names), len(program.output_names)
        for symbol in program.sizes:
            self.size(symbol.size)
        self._address.update((x, f"f->tensor[{k}]") for k, x in enumerate(graph.inputs[:inputs]))
        state, self.state_bytes = graph.inputs[inputs:], 0
        for x, first in zip(state, program.state, strict=True):
            self._address[x] = f"(f->state + {self.state_bytes})"
            self.resets.append(
                self._copy(self._address[x], self._at(Value(*x.type, data=first)), x)
            )
            self.state_bytes += -(-first.nbytes // 64) * 64
        results = [f"f->tensor[{inputs + k}]" for k in range(outputs)]
        # The state changes last, so that a call that fails leaves it as it was.
        after = [self._allocate(x.nbytes)[1] for x in state]
        self._graph(graph, [*(results if self.planned else [None] * outputs), *after])
        if not self.planned:
            for result, x in zip(results, graph.outputs, strict=False):
                if state:  # The result may be the state as it was.
                    kept = self._allocate(x.nbytes)[1]
                    self.steps.append(self._copy(kept, self._at(x), x))
                self.steps.append(f"{result} = {kept if state else self._at(x)};")
        self.steps += ["SETTLE;"] if state else []
        self.steps += (self._copy(self._at(x), new, x) for x, new in zip(state, after, strict=True))

    def _graph(self, graph: Graph, destinations: Sequence[Destination]) -> None:
        """Leaves each output at its destination."""
        roots: dict[Value, Value] = {}  # For each value defined here, the one whose memory it has.
        last_read: dict[Value, Node | None] = {}
        for node in graph.nodes:
            last_read.update((roots[x], node) for x in node.reads() if x in roots)
            if not isinstance(node.op, Alias):
                roots.update((x, x) for x in node.outputs)
            elif node.inputs[0] in roots:
                roots[node.output] = roots[node.inputs[0]]
        copies = []
        for x, destination in zip(graph.outputs, destinations, strict=True):
            root = roots.get(x)
            if root is not None:
                last_read[root] = None
            unplaced = root is not None and root not in self._address and root.count == x.count
            if isinstance(destination, str) and unplaced and not _is_late(roots[x]):
                self._address[roots[x]] = destination
            elif destination is not None:
                copies.append((destination, x))
        held: dict[Value, int] = {}
        for node in graph.nodes:
            self._node(node, held, [x in last_read for x in node.outputs])
            for x in node.reads() + node.outputs:
                if x in roots and last_read.get(roots[x], node) is node and roots[x] in held:
                    self.slots.release(held.pop(roots[x]))
        for destination, x in copies:
            self._deliver(destination, x)
        if None not in destinations or self._trip != "0":
            for slot in held.values():
                self.slots.release(slot)

    def _node(self, node: Node, held: dict[Value, int], used: list[bool]) -> None:
        op = node.op
        if isinstance(op, Alias):
            offset = self.size(op.offset * np.dtype(node.output.dtype).itemsize)
            self._address[node.output] = f"({self._at(node.inputs[0])} + {offset})"
            return
        if isinstance(op, Append):
            x, extra = node.inputs
            self._address[node.output] = self._at(x)
            self.steps.append(f"GROW({self._resized[x]}, {self.size(node.output.nbytes)});")
            self._deliver(f"{self._at(x)} + {self.size(x.nbytes)}", extra)
            return
        for x in node.outputs:
            if x not in self._address:
                held[x], self._address[x] = self._allocate(0 if _is_late(x) else x.nbytes)
        if isinstance(op, Kernel):
            self._call(node, op)
        elif isinstance(op, Loop):
            self._loop(node, op, held, used)
        elif isinstance(op, If):
            results = [self._at(x) for x in node.outputs]
            yes, no = (self._nested(body, results) for body in node.bodies)
            self.steps.append(Branch(f"READ(char, {self._at(node.inputs[0])})", yes, no))
        elif isinstance(op, DataDim):
            size, scalar = self.size(op.size), self._at(node.inputs[0])
            self.steps.append(
                f"{size} = READ(int64_t, {scalar}); SETTLE; REQUIRE({self._site(node)}, {size});"
            )
        else:
            assert isinstance(op, Require)
            self.steps.append(f"REQUIRE({self._site(node)}, {self.size(op.guard)});")

    def _call(self, node: Node, op: Kernel) -> None:
        template, knobs = self.schedules[op.task]
        tensors = [
            self._constant((x, template.layout(knobs)), template.pack(knobs, x.data))
            if k == op.task.packed and x.data is not None
            else self._at(x)
            for k, x in enumerate(node.inputs + node.outputs)
        ]
        arguments = ", ".join([*tensors, *map(self.size, op.arguments), self._trip])
        site = self._site(node)
        check = f" CHECK({site});" if op.task.fallible else ""
        count = sum(x.count for x in node.outputs)
        guard = "" if at_most(1, count) else f"if ({self.size(count)} > 0) "
        self.steps.append(f"{guard}CALL({site}, {kernel_name(op.task)}({arguments}));{check}")

    def _loop(self, node: Node, loop: Loop, slots: dict[Value, int], used: list[bool]) -> None:
        (body,), carried = node.bodies, loop.carried
        trip, self.loops = f"f->trip[{self.loops}]", self.loops + 1
        tests = [] if loop.trips is None else [f"{trip} < {self.size(loop.trips)}"]
        t = f"({self.size((loop.trips or 0) - 1)} - {trip})" if loop.reverse else trip

        def row(whole: Value, part: Value) -> str:
            return f"({self._at(whole)} + {t} * {self.size(part.nbytes)})"

        for whole, part in zip(node.inputs[carried:], body.inputs[carried:], strict=True):
            self._address[part] = row(whole, part)
        stacks = list(zip(node.outputs[carried:], body.outputs[carried:], strict=True))
        turn = _Turn([f"{self.size(loop.index.size)} = {t};"] if loop.index else [], [], [])
        if loop.conditional:
            turn.head.extend(
                f"GROW({slots[x]}, ({trip} + 1) * {self.size(part.nbytes)});" for x, part in stacks
            )
        # A growing stack may move, so nothing may point into it from one trip to the next.
        rows = {} if loop.conditional else {part: row(whole, part) for whole, part in stacks}
        values = list(zip(node.inputs[:carried], body.inputs, body.outputs, strict=False))
        destinations = [
            self._carry_resized(*value, turn)
            if loop.resizes(value[1])
            else self._carry(*value, rows, turn)
            for value in values
        ]
        if loop.conditional:
            tests.append(f"READ(char, {self._at(body.inputs[0])})")

        outer, self._trip = self._trip, trip
        self._indices.append(loop.index)
        steps = self._nested(body, [*destinations, *(row(*stack) for stack in stacks)])
        self._indices.pop()
        self._trip = outer
        tail = [*turn.tail, *self._resize(loop, body.inputs, body.outputs), f"{trip}++;"]
        self.steps += self._resize(loop, body.inputs, node.inputs)
        self.steps += [f"{trip} = 0;", Repeat(" && ".join(tests), [*turn.head, *steps, *tail])]
        if loop.ran is not None:
            self.steps.append(f"{self.size(loop.ran)} = {trip};")
        for result, x in compress(zip(node.outputs[:carried], body.inputs, strict=False), used):
            self._deliver(slots[result] if loop.resizes(x) else self._at(result), x)
        for slot in turn.slots:
            self.slots.release(slot)

    def _carry(
        self, first: Value, x: Value, after: Value, rows: dict[Value, str], turn: _Turn
    ) -> Destination:
        """`x` points to its first value, to the row just stacked, or to two buffers in turn."""
        now = self._address[x] = self._pointer()
        self.steps.append(f"{now} = {self._at(first)};")
        if after in rows:
            turn.tail.append(f"{now} = {rows[after]};")
        if after in rows or after is x or after is first:
            return None
        (i, a), (j, b), following = (
            self._allocate(x.nbytes),
            self._allocate(x.nbytes),
            self._pointer(),
        )
        turn.slots.extend((i, j))
        turn.head.append(f"{following} = {now} == {a} ? {b} : {a};")
        turn.tail.append(f"{now} = {following};")
        return following

    def _carry_resized(self, first: Value, x: Value, after: Value, turn: _Turn) -> Destination:
        """`x` has a slot, which is appended to, or else changes places with another."""
        self._resized[x], self._address[x] = self._allocate(0)
        turn.slots.append(self._resized[x])
        self._deliver(self._resized[x], first)
        if after.node and isinstance(after.op, Append) and after.node.inputs[0] is x:
            return None
        turn.slots.append(self._allocate(0)[0])
        turn.tail.append(f"swap(f, {self._resized[x]}, {turn.slots[-1]});")
        return turn.slots[-1]

    def _resize(self, loop: Loop, carried: list[Value], values: list[Value]) -> list[Step]:
        """Gives the varying extents of `carried` those of `values`, all at once."""
        pairs = zip(carried[: loop.carried], values, strict=False)
        extents = {n: m for x, y in pairs for n, m in zip(x.shape, y.shape, strict=True)}
        new = ", ".join(self.size(extents[n]) for n in loop.varying)
        sets = "".join(f"{self.size(n)} = n[{k}]; " for k, n in enumerate(loop.varying))
        return [f"{{ int64_t n[] = {{{new}}}; {sets}}}"] if loop.varying else []

    def _deliver(self, destination: str | int, x: Value) -> None:
        if isinstance(destination, int):
            self.steps.append(f"GROW({destination}, {self.size(x.nbytes)});")
            destination = f"f->slot[{destination}].data"
        self.steps.append(self._copy(destination, self._at(x), x))

    def _nested(self, body: Graph, destinations: Sequence[Destination]) -> list[Step]:
        outer, self.steps = self.steps, []
        self._graph(body, destinations)
        inner, self.steps = self.steps, outer
        return inner

    def _allocate(self, nbytes: Size) -> tuple[int, str]:
        for index in reversed(self._indices) if self.planned else ():
            nbytes = maximum(bounds(nbytes, index)[1], 0) if index and index.high else nbytes
        slot = self.slots.take(nbytes)
        if not self.planned:
            self.steps.append(f"GROW({slot}, {self.size(nbytes)});")
        return slot, f"f->slot[{slot}].data"

    def _pointer(self) -> str:
        self.pointers += 1
        return f"f->pointer[{self.pointers - 1}]"

    def _site(self, node: Node) -> int:
        self.sites.append(node)
        return len(self.sites) - 1

    def _at(self, x: Value) -> str:
        return self._address[x] if x.data is None else self._constant(x, [x.data])

    def _constant(self, key: object, pieces: Iterable[np.ndarray]) -> str:
        return f"(constants + {self.constants.place(key, pieces)}LL)"

    def _copy(self, destination: str, source: str, like: Value) -> str:
        return f"COPY({destination}, {source}, {self.size(like.nbytes)});"
