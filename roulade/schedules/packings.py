"""Has the matmuls that read one weight agree on its packing, so that it is stored once.

A language model multiplies each weight by all the rows of a prompt, and then by one row a step.
The kernel with the most rows is bound by its arithmetic, so it chooses the width of the panels,
which is that of its registers' tile. The one with the fewest is bound by memory, so it chooses the
streams. Those knobs are then pinned, and defaults and tuning choose the others for each kernel.
"""

import math
from collections.abc import Iterable

import networkx as nx

from ..codegen import Target
from ..ir import Graph
from ..ops.primitive import FOLD_LIMIT
from ..partition import Kernel, Task
from . import template_for
from .cpu.matmul.dense import Matmul
from .cpu.matmul.integers import Integers


def share_packings(graphs: Iterable[Graph], target: Target) -> None:
    """Changes the tasks of partitioned graphs, before their schedules are chosen."""
    links = nx.Graph()
    for node in (node for graph in graphs for node in graph.walk()):
        if isinstance(node.op, Kernel) and (task := node.op.task).packed is not None:
            weight = node.inputs[task.packed]
            links.add_edge(task, task.key)
            if weight.data is not None and weight.data.nbytes > FOLD_LIMIT:
                links.add_edge(task, weight)
    for linked in nx.connected_components(links):
        tasks = sorted((x for x in linked if isinstance(x, Task)), key=lambda x: x.digest)
        if len({task.key for task in tasks}) > 1:
            _agree(tasks, target)


def _agree(tasks: list[Task], target: Target) -> None:
    def templates() -> list[Matmul]:
        found = (template_for(task, target) for task in tasks)
        plain = (x for x in found if isinstance(x, Matmul) and type(x) in (Matmul, Integers))
        return sorted(plain, key=lambda x: x.task.typical(x.m))

    free, parts = templates(), math.lcm(*(task.parts for task in tasks))
    if len(free) < len(tasks) or all(task.parts != parts for task in tasks):
        return
    if len({x.layout(x.default()) for x in free}) == 1:
        return
    for task in tasks:
        task.split_into(parts)
    for name, chooser in ("vectors", -1), ("integers", 0), ("streams", 0):
        if (value := templates()[chooser].default().get(name)) is not None:
            for task in tasks:
                task.pinned[name] = value
