"""A copy of a program, for passes to change while the original stays as it is."""

from dataclasses import replace

from .graph import Graph, Node, Program, Value


def copy_program(program: Program) -> Program:
    """The two share their constants, their symbols and their operators, which never change."""
    copies: dict[Value, Value] = {}

    def define(x: Value, node: Node | None) -> Value:
        copies[x] = replace(x, node=node)
        return copies[x]

    def copy_node(node: Node) -> Node:
        inputs, bodies = [copies.get(x, x) for x in node.inputs], list(map(copy_graph, node.bodies))
        copy = replace(node, inputs=inputs, bodies=bodies)
        copy.outputs = [define(x, copy) for x in node.outputs]
        return copy

    def copy_graph(graph: Graph) -> Graph:
        inputs, nodes = [define(x, None) for x in graph.inputs], list(map(copy_node, graph.nodes))
        return Graph(inputs, nodes, [copies.get(x, x) for x in graph.outputs], list(graph.notes))

    graph = copy_graph(program.graph)
    examples = {copies.get(x, x): data for x, data in program.examples.items()}
    return replace(program, graph=graph, examples=examples)
