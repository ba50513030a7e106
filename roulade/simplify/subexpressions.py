"""Computes once what a graph computes twice, and stores equal constants once."""

from collections import ChainMap
from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np
import xxhash

from ..ir import Graph, Value
from ..ops.primitive import identity_of


def eliminate_common_subexpressions(graph: Graph) -> None:
    replaced: dict[Value, Value] = {}
    constants: dict[Hashable, Value] = {}

    def canonical(value: Value) -> Value:
        if value.data is not None and value not in replaced:
            replaced[value] = constants.setdefault(identity_of(value.data), value)
            replaced[value].names |= value.names
            value.recipe = None  # Frees the constants that it was folded from.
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


def share_constants(graphs: Sequence[Graph]) -> None:
    """Equal constants of several graphs become one value, wherever their elements lie."""
    by_content: dict[Hashable, Value] = {}

    @cache
    def canonical(x: Value) -> Value:
        if x.data is None:
            return x
        digest = xxhash.xxh3_128_digest(np.ascontiguousarray(x.data).data)
        return by_content.setdefault((x.type, digest), x)

    for graph in (inner for outer in graphs for inner in outer.with_bodies()):
        graph.outputs = list(map(canonical, graph.outputs))
        for node in graph.nodes:
            node.inputs = list(map(canonical, node.inputs))
