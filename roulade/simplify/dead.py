"""Removes nodes, stacks, slices and branch results that nothing needs."""

from dataclasses import replace
from itertools import compress

from ..ir import Graph, If, Loop, Node, Symbol, Value
from ..ir.control import size_symbols
from ..ir.sizes import symbols


def remove_dead(graph: Graph, live: set[Value | Symbol] | None = None) -> None:
    live = set() if live is None else live
    live.update(graph.outputs, *(symbols(*value.shape) for value in graph.outputs))
    kept = []
    for node in reversed(graph.nodes):
        if live.isdisjoint([*node.outputs, *node.op.defines()]) and not _has_effect(node):
            continue
        if isinstance(node.op, Loop):
            _trim_loop(node, node.op, live)
        elif isinstance(node.op, If):
            _trim_results(node, [value in live for value in node.outputs], live)
        live.update(node.inputs, size_symbols(node))
        kept.append(node)
    graph.nodes = kept[::-1]


def _has_effect(node: Node) -> bool:
    return any(inner.op.has_effect for inner in Graph(nodes=[node]).walk())


def _trim_loop(node: Node, loop: Loop, live: set[Value | Symbol]) -> None:
    if live.isdisjoint(symbols(loop.ran or 0)):
        node.op = replace(loop, ran=None)
    _trim_results(node, [k < loop.carried or x in live for k, x in enumerate(node.outputs)], live)
    (body,) = node.bodies
    used = [k < loop.carried or x in live for k, x in enumerate(body.inputs)]
    node.inputs, body.inputs = list(compress(node.inputs, used)), list(compress(body.inputs, used))


def _trim_results(node: Node, used: list[bool], live: set[Value | Symbol]) -> None:
    node.outputs = list(compress(node.outputs, used))
    for body in node.bodies:
        body.outputs = list(compress(body.outputs, used))
        remove_dead(body, live)
