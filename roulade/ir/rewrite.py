"""The one way in which passes change a graph."""

from collections.abc import Callable, Sequence

from .graph import Graph, Node, Value, building, originating

Rule = Callable[[Node], Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule, replaced: dict[Value, Value] | None = None) -> None:
    """Offers each node to `rule`, in order and inner graphs first, and changes `graph` in place.

    A rule may emit nodes. It returns the values that replace the node's results, or None to keep
    the node. A node whose inputs were replaced gets another chance to simplify.
    """
    replaced = {} if replaced is None else replaced
    nodes, graph.nodes = graph.nodes, []
    with building(graph):
        for node in nodes:
            changed = any(value in replaced for value in node.inputs)
            node.inputs = [replaced.get(value, value) for value in node.inputs]
            for body in node.bodies:
                rewrite(body, rule, replaced)
            with originating(node.origin):
                results = node.op.simplify(node) if changed else None
                if results is None:
                    results = rule(node)
            if results is None:
                graph.nodes.append(node)
            else:
                replaced.update(zip(node.outputs, results, strict=True))
    graph.outputs = [replaced.get(value, value) for value in graph.outputs]
