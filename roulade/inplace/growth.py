"""Lets a carried value or a state tensor that is appended to grow in amortised constant time.

The axis that grows moves to the front in memory, so a `[B, H, T, D]` cache lies as `[T, B, H, D]`.
New rows then go at the end of its buffer, and whatever reads it does so through a view.
"""

from collections.abc import Sequence

import networkx as nx

from .. import ops
from ..ir import Graph, If, Loop, Node, Program, Value, building, emit
from ..ir.control import Append
from ..ir.rewrite import rewrite
from ..ir.sizes import symbols
from ..ops.concatenation import Concat


def agree_on_growth(programs: Sequence[Program]) -> None:
    """A state tensor lies in one way for all methods, though only some of them append to it."""
    axes: dict[str, int] = {}
    for program in programs:
        state = program.state_names, program.state_inputs, program.state_outputs
        for name, x, after in zip(*state, strict=True):
            if symbols(*x.shape) and (found := _growing(x, after)):
                axes.setdefault(name, found[x])
    for program in programs:
        program.outermost = {k: axes[n] for k, n in enumerate(program.state_names) if n in axes}


def find_appends(program: Program) -> None:
    graph, results = program.graph, len(program.output_names)
    axes, bodies = dict[Value, int](), [graph]
    for k, (x, after) in enumerate(zip(program.state_inputs, program.state_outputs, strict=True)):
        if symbols(*x.shape) and (found := _growing(x, after, program.outermost.get(k))):
            axes |= found
            program.outermost[k] = found[x]
    for node in graph.walk():
        if isinstance(loop := node.op, Loop) and loop.varying:
            bodies.append(body := node.bodies[0])
            carried = zip(body.inputs[: loop.carried], body.outputs, node.outputs, strict=False)
            for x, after, last in carried:
                if loop.resizes(x) and (found := _growing(x, after)):
                    axes |= found | {last: found[x]}
    if not axes:
        return
    for body in bodies:
        _move_inputs(body, axes)
    rewrite(graph, lambda node: _move_results(node, axes))
    _move_outputs(graph, {results + k: axis for k, axis in program.outermost.items()})


def _growing(x: Value, after: Value, agreed: int | None = None) -> dict[Value, int]:
    """If appends along one axis lead from a tensor to its next value: all on the way, with it."""
    flow, pending = nx.DiGraph(), [after]
    while pending:
        y = pending.pop()
        sources = [] if y is x else _sources(y)
        pending += (source for source in sources if source not in flow)
        flow.add_edges_from((source, y) for source in sources)
    way = {x, *nx.descendants(flow, x)} if x in flow else set()
    for y in list(way - {x}):
        if y.node and isinstance(y.op, Loop):  # Its carried value moves with it.
            (body,), k = y.node.bodies, y.node.outputs.index(y)
            way |= _growing(body.inputs[k], body.outputs[k]).keys()
    along = {y.op.axis for y in way if isinstance(y.op, Concat)}
    if agreed is not None:
        return dict.fromkeys([x, *way] if along <= {agreed} else [x], agreed)
    return dict.fromkeys(way, along.pop()) if len(along) == 1 else {}


def _sources(x: Value) -> list[Value]:
    """The values that `x` may be, with or without something appended."""
    if (node := x.node) is None:
        return []
    k = node.outputs.index(x)
    if isinstance(node.op, If):
        return [body.outputs[k] for body in node.bodies]
    if isinstance(node.op, Loop) and k < node.op.carried and node.op.resizes(x):
        (body,) = node.bodies
        return [node.inputs[k]] if _growing(body.inputs[k], body.outputs[k]) else []
    return node.inputs[:1] if isinstance(node.op, Concat) else []


def _move_inputs(graph: Graph, axes: dict[Value, int]) -> None:
    nodes, graph.nodes, replaced = graph.nodes, [], {}
    with building(graph):
        for k, x in enumerate(graph.inputs):
            if axis := axes.get(x):
                shape = (x.shape[axis], *x.shape[:axis], *x.shape[axis + 1 :])
                graph.inputs[k] = Value(shape, x.dtype)
                replaced[x] = ops.move_axis(graph.inputs[k], 0, axis)
    graph.nodes += nodes
    rewrite(graph, lambda _: None, replaced)


def _move_outputs(graph: Graph, axes: dict[int, int]) -> None:
    with building(graph):
        graph.outputs = _moved(graph.outputs, axes)


def _move_results(node: Node, axes: dict[Value, int]) -> list[Value] | None:
    moving = {k: axes[x] for k, x in enumerate(node.outputs) if x in axes}
    if not moving:
        return None
    if isinstance(node.op, Concat):
        first, *rest = (ops.move_axis(x, node.op.axis, 0) for x in node.inputs)
        results = emit(Append(), [first, ops.concat(rest, 0)])
    else:
        for body in node.bodies:
            _move_outputs(body, moving)
        inputs = _moved(node.inputs, moving) if isinstance(node.op, Loop) else node.inputs
        results = emit(node.op, inputs, node.bodies)
    return [ops.move_axis(x, 0, moving[k]) if k in moving else x for k, x in enumerate(results)]


def _moved(values: list[Value], axes: dict[int, int]) -> list[Value]:
    return [ops.move_axis(x, axes[k], 0) if k in axes else x for k, x in enumerate(values)]
