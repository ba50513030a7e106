"""Removes the nodes that nothing needs, and such operands and results of loops and branches."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from ..ir import Graph, If, Loop, Node, Symbol, Value
from ..ir.control import has_effect, size_symbols
from ..ir.sizes import symbols


def remove_dead(graph: Graph, live: set[Value | Symbol] | None = None) -> None:
    live = set() if live is None else live
    live.update(graph.outputs, *(symbols(*value.shape) for value in graph.outputs))
    kept = []
    for node in reversed(graph.nodes):
        if live.isdisjoint([*node.outputs, *node.op.defines()]) and not has_effect(node):
            continue
        if isinstance(node.op, Loop):
            _trim_loop(node, node.op, live)
        elif isinstance(node.op, If):
            _trim_branches(node, node.op, live)
        live.update(node.inputs, size_symbols(node))
        kept.append(node)
    graph.nodes = kept[::-1]


def _trim_branches(node: Node, op: If, live: set[Value | Symbol]) -> None:
    extents = {n for x in node.outputs if x in live for n in x.shape}
    extents |= {n for n in op.varying if not live.isdisjoint(symbols(n))}
    joins = tuple(join for join in op.joins if join.after in extents)
    node.op = If(joins, tuple(n for n in op.varying if n in extents))
    live.update(symbols(*node.op.sizes()))
    _trim_results(node, [value in live for value in node.outputs], live)


def _trim_loop(node: Node, loop: Loop, live: set[Value | Symbol]) -> None:
    (body,) = node.bodies
    carried = _needed_carried(node, loop, live)
    used = [k in carried if k < loop.carried else x in live for k, x in enumerate(node.outputs)]
    _trim_results(node, used, live)
    used = [k in carried if k < loop.carried else x in live for k, x in enumerate(body.inputs)]
    node.inputs, body.inputs = list(compress(node.inputs, used)), list(compress(body.inputs, used))
    node.op = replace(
        loop,
        carried=len(carried),
        ran=None if live.isdisjoint(symbols(loop.ran or 0)) else loop.ran,
        varying=tuple(n for n in loop.varying if any(n in x.shape for x in body.inputs)),
        index=loop.index if loop.index in live else None,
    )


def _needed_carried(node: Node, loop: Loop, live: set[Value | Symbol]) -> set[int]:
    """The places of the carried values that a result, a check or the condition comes from."""
    (body,) = node.bodies
    sources: dict[Value | Symbol, Sequence[Value | Symbol]] = {}
    results = zip(body.outputs, node.outputs, strict=True)
    pending: list[Value | Symbol] = [x for x, result in results if result in live]
    for inner in body.nodes:
        needs: list[Value | Symbol] = [*inner.reads(), *size_symbols(inner)]
        sources |= dict.fromkeys([*inner.outputs, *inner.op.defines()], needs)
        pending += needs if has_effect(inner) else []
    for x, after, result in zip(
        body.inputs[: loop.carried], body.outputs, node.outputs, strict=False
    ):
        own = symbols(*(n for n in x.shape if n in loop.varying))
        sources[x] = [after]
        sources.update(dict.fromkeys(own, (x,)))
        pending += [x] * (result in live or not live.isdisjoint(own))
    pending += body.inputs[: loop.conditional]
    needed = set[Value | Symbol]()
    while pending:
        if (item := pending.pop()) not in needed:
            needed.add(item)
            pending += sources.get(item, ())
            pending += symbols(*item.shape) if isinstance(item, Value) else ()
    return {k for k, x in enumerate(body.inputs[: loop.carried]) if x in needed}


def _trim_results(node: Node, used: list[bool], live: set[Value | Symbol]) -> None:
    node.outputs = list(compress(node.outputs, used))
    for body in node.bodies:
        body.outputs = list(compress(body.outputs, used))
        remove_dead(body, live)
