"""Computes once what a graph computes twice, and stores equal constants once."""

from collections import ChainMap
from collections.abc import Hashable

import numpy as np

from ..ir import Graph, Value

# Constants up to this many bytes are compared by content, and larger ones by where they lie.
_SMALL = 1 << 16


def merge_repeated(graph: Graph) -> None:
    replaced: dict[Value, Value] = {}
    constants: dict[Hashable, Value] = {}

    def canonical(value: Value) -> Value:
        if value.data is not None and value not in replaced:
            replaced[value] = constants.setdefault(_identity(value.data), value)
        return replaced.get(value, value)

    def visit(graph: Graph, seen: ChainMap[Hashable, list[Value]]) -> None:
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            node.inputs = [canonical(value) for value in node.inputs]
            for body in node.bodies:
                visit(body, seen.new_child())
            key = node.op, *node.inputs, *node.bodies
            if key in seen:
                replaced.update(zip(node.outputs, seen[key], strict=True))
            else:
                seen[key] = node.outputs
                graph.nodes.append(node)
        graph.outputs = [canonical(value) for value in graph.outputs]

    visit(graph, ChainMap())


def _identity(data: np.ndarray) -> Hashable:
    content = data.tobytes() if data.nbytes <= _SMALL else (data.ctypes.data, data.strides)
    return data.dtype, data.shape, content
