"""Stores a table once if it is also a matmul's weight, as a language model's embedding often is.

The matmul keeps the layout that its schedule has chosen, since it reads all of the weight. The
lookup reads a few rows, and finds them in the packed weight through a view.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...codegen import Target
from ...ir import Graph, Node, Size, Value
from ...ir.indexing import any_index
from ...ops.lookups import Gather
from ...ops.primitive import FOLD_LIMIT, identity_of
from ...ops.views import View
from ...partition import Kernel, Task
from ...schedules import Knobs, Template, template_for, within_team

Schedules = Mapping[Task, tuple[Template, Knobs]]


class KernelInput(NamedTuple):
    """A value that a kernel reads: as it is, or as a matmul's `schedule` packs it."""

    value: Value
    schedule: tuple[Template, Knobs] | None = None


class TiedWeights:
    def __init__(self, graph: Graph, schedules: Schedules) -> None:
        self.schedules = dict(schedules)
        self._team: Target | None = None
        self._weights: dict[Value, tuple[Template, Knobs]] = {}
        for node in graph.walk():
            if isinstance(node.op, Kernel) and node.op.task.packed is not None:
                x, (template, knobs) = node.inputs[node.op.task.packed], schedules[node.op.task]
                if _is_large_matrix(x) and template.packed_position(knobs, 0, 0) is not None:
                    self._weights[x] = template, knobs
        self._transposes: dict[Value, Value | None] = {}

    def call(self, node: Node, task: Task) -> tuple[Template, Knobs, list[KernelInput]]:
        """What a call site runs, and on what."""
        template, knobs = schedule = self._schedule(task)
        task = template.task
        operands = [
            KernelInput(x, schedule if k == task.packed else None)
            for k, x in enumerate(node.inputs)
        ]
        for k, table in enumerate(node.inputs):
            if _is_looked_up(task, k) and (weight := self._transpose_of(table)) is not None:
                operands[k] = KernelInput(weight, self._weights[weight])
                task = _reading_packed(task, k, *self._weights[weight])
                template = template_for(task, template.target)
                knobs = knobs if template.valid(knobs) else template.default()
        return template, knobs, operands

    @contextmanager
    def for_team(self, team: Target) -> Iterator[None]:
        """Within this, kernels run in a strand."""
        self._team = team
        yield
        self._team = None

    def derive(self, block: Task, whole: Task) -> None:
        """A block of a kernel takes what it can of the whole one's schedule."""
        self.schedules[block] = self.schedules[whole]

    def _schedule(self, task: Task) -> tuple[Template, Knobs]:
        if self._team is None:
            return self.schedules[task]
        return within_team(task, *self.schedules[task], self._team)

    def _transpose_of(self, table: Value) -> Value | None:
        if table not in self._transposes:
            weights = self._weights if _is_large_matrix(table) else ()
            self._transposes[table] = next((x for x in weights if _transposes(table, x)), None)
        return self._transposes[table]


def _is_large_matrix(x: Value) -> bool:
    return x.data is not None and x.rank == 2 and x.data.nbytes > FOLD_LIMIT


def _transposes(x: Value, y: Value) -> bool:
    """Bit for bit. An exporter may have written a tied weight out twice."""
    assert x.data is not None and y.data is not None
    if x.dtype != y.dtype or x.shape != y.shape[::-1]:
        return False
    a, b = (data.view(f"uint{8 * data.itemsize}") for data in (x.data, y.data.T))
    return identity_of(a) == identity_of(b) or (
        np.array_equal(a[-1], b[-1]) and np.array_equal(a, b)
    )


def _is_looked_up(task: Task, k: int) -> bool:
    """Whether a kernel only picks rows from an input."""
    x = task.graph.inputs[k]
    readers = [node for node in task.graph.nodes if x in node.reads()]
    return all(node.op == Gather(0) and node.inputs[1] is not x for node in readers)


def _reading_packed(task: Task, k: int, matmul: Template, knobs: Knobs) -> Task:
    """The task with a packed weight for input `k`, whose columns are that input's rows."""

    def position(row: Size, column: Size) -> Size:
        found = matmul.packed_position(knobs, column, row)
        assert found is not None
        return found

    table = task.graph.inputs[k]
    packed = Value((position(*(n - 1 for n in table.shape)) + 1,), table.dtype)
    view = Node(View(table.shape, (position(*any_index(table.shape)),)), [packed], outputs=[table])
    graph = Graph([packed if x is table else x for x in task.graph.inputs])
    copies: dict[Value, Value] = {}
    for node in view, *task.graph.nodes:
        graph.nodes.append(copy := replace(node, inputs=[copies.get(x, x) for x in node.inputs]))
        copy.outputs = [Value(*node.output.type, copy)]
        copies[node.output] = copy.output
    graph.outputs = [copies[x] for x in task.graph.outputs]
    return replace(task, graph=graph)
