"""Turns a partitioned program into C statements, nested in loops and branches.

Both executors run these steps. All their variables are in the frame `f`: see c/frame.h.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np

from ..ir import Graph, If, Loop, Measure, Node, Program, Require, Size, Symbol, Value
from ..ir.sizes import evaluate, fold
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
        self._trip = "0"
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
        self.steps += (self._copy(self._at(x), new, x) for x, new in zip(state, after, strict=True))

    def _graph(self, graph: Graph, destinations: Sequence[str | None]) -> None:
        """Leaves each output at its destination. One that has none keeps its slot."""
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
            if (
                destination
                and root is not None
                and root not in self._address
                and root.count == x.count
            ):
                self._address[root] = destination
            elif destination:
                copies.append((destination, x))
        held: dict[Value, int] = {}
        for node in graph.nodes:
            self._node(node, held, [x in last_read for x in node.outputs])
            for x in node.reads() + node.outputs:
                if x in roots and last_read.get(roots[x], node) is node and roots[x] in held:
                    self.slots.release(held.pop(roots[x]))
        self.steps += (self._copy(destination, self._at(x), x) for destination, x in copies)
        if None not in destinations or self._trip != "0":
            for slot in held.values():
                self.slots.release(slot)

    def _node(self, node: Node, held: dict[Value, int], used: list[bool]) -> None:
        op = node.op
        if isinstance(op, Alias):
            offset = self.size(op.offset * np.dtype(node.output.dtype).itemsize)
            self._address[node.output] = f"({self._at(node.inputs[0])} + {offset})"
            return
        growing = node.outputs[op.carried :] if isinstance(op, Loop) and op.conditional else []
        for x in node.outputs:
            if x not in self._address:
                held[x], self._address[x] = self._allocate(0 if x in growing else x.nbytes)
        if isinstance(op, Kernel):
            self._call(node, op)
        elif isinstance(op, Loop):
            self._loop(node, op, [held[x] for x in growing], used)
        elif isinstance(op, If):
            results = [self._at(x) for x in node.outputs]
            yes, no = (self._nested(body, results) for body in node.bodies)
            self.steps.append(Branch(f"*{self._at(node.inputs[0])}", yes, no))
        elif isinstance(op, Measure):
            size, scalar = self.size(op.size), self._at(node.inputs[0])
            self.steps.append(
                f"{size} = *(int64_t *){scalar}; REQUIRE({self._site(node)}, {size});"
            )
        else:
            assert isinstance(op, Require)
            self.steps.append(f"REQUIRE({self._site(node)}, {self.size(op.slack)});")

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
        self.steps.append(f"CALL({site}, {kernel_name(op.task)}({arguments}));{check}")

    def _loop(self, node: Node, loop: Loop, growing: list[int], used: list[bool]) -> None:
        (body,), carried = node.bodies, loop.carried
        trip, self.loops = f"f->trip[{self.loops}]", self.loops + 1
        tests = [] if loop.trips is None else [f"{trip} < {self.size(loop.trips)}"]
        t = f"({self.size((loop.trips or 0) - 1)} - {trip})" if loop.reverse else trip

        def row(whole: Value, part: Value) -> str:
            return f"({self._at(whole)} + {t} * {self.size(part.nbytes)})"

        for whole, part in zip(node.inputs[carried:], body.inputs[carried:], strict=True):
            self._address[part] = row(whole, part)
        rows = body.outputs[carried:]
        stacked = [
            row(whole, part) for whole, part in zip(node.outputs[carried:], rows, strict=True)
        ]
        head = [
            f"GROW({slot}, ({trip} + 1) * {self.size(part.nbytes)});"
            for slot, part in zip(growing, rows, strict=False)
        ]
        # A carried value is a pointer: to its first value, to the row that was just stacked, or
        # to one of two buffers, which take turns.
        tail, buffers, destinations = [f"{trip}++;"], [], list[str | None]()
        for first, x, after in zip(node.inputs[:carried], body.inputs, body.outputs, strict=False):
            now = self._address[x] = self._pointer()
            self.steps.append(f"{now} = {self._at(first)};")
            if after is x or after is first:
                destinations.append(None)
            elif after in rows and not loop.conditional:
                destinations.append(None)
                tail.insert(0, f"{now} = {stacked[rows.index(after)]};")
            else:
                (i, a), (j, b) = self._allocate(x.nbytes), self._allocate(x.nbytes)
                buffers += [i, j]
                destinations.append(self._pointer())
                head.append(f"{destinations[-1]} = {now} == {a} ? {b} : {a};")
                tail.insert(0, f"{now} = {destinations[-1]};")
        if loop.conditional:
            tests.append(f"*{self._at(body.inputs[0])}")

        outer, self._trip = self._trip, trip
        steps = self._nested(body, [*destinations, *stacked])
        self._trip = outer
        self.steps += [f"{trip} = 0;", Repeat(" && ".join(tests), [*head, *steps, *tail])]
        if loop.ran is not None:
            self.steps.append(f"{self.size(loop.ran)} = {trip};")
        for result, x, needed in zip(node.outputs[:carried], body.inputs, used, strict=False):
            if needed:
                self.steps.append(self._copy(self._at(result), self._at(x), x))
        for slot in buffers:
            self.slots.release(slot)

    def _nested(self, body: Graph, destinations: Sequence[str | None]) -> list[Step]:
        outer, self.steps = self.steps, []
        self._graph(body, destinations)
        inner, self.steps = self.steps, outer
        return inner

    def _allocate(self, nbytes: Size) -> tuple[int, str]:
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
        return f"memcpy({destination}, {source}, {self.size(like.nbytes)});"
