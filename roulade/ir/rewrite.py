"""How passes change a graph, and copy a part of one."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from .graph import Graph, Node, Value, building, emit, originating
from .sizes import Size, Symbol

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


def replay(
    nodes: Iterable[Node], values: dict[Value, Value], sizes: Mapping[Symbol, Size] | None = None
) -> None:
    """Emits nodes without bodies again, with other `sizes`, and adds their results to `values`.

    That maps old values to new ones. An operand that is not in it stays what it is.
    """
    for node in nodes:
        op = node.op.substitute(sizes) if sizes else node.op
        with originating(node.origin):
            results = emit(op, [values.get(x, x) for x in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
