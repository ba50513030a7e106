"""Splits a loop at a matmul that no recurrence goes through.

Stacked layers of neurons are often stepped together. If each layer only feeds the next, it can run
all its steps first. The matmul between two layers is then hoisted, and each layer is a scan.
"""

from collections.abc import Sequence

from ..ir import Graph, Loop, Node, Value, building, emit
from ..ir.rewrite import replay, rewrite
from ..ops.contraction import Contract
from ..ops.views import base_of
from ..simplify import remove_dead
from .budget import Budget
from .hoisting import hoist
from .scans import is_candidate


def split_loops(graph: Graph) -> None:
    """It follows `hoist`, and a round takes one layer off each loop."""
    while True:
        before = set(filter(is_candidate, graph.walk()))
        if not any(map(_second_part, before)):
            return
        rewrite(graph, lambda node: _split(node) if node in before else None)  # noqa: B023
        remove_dead(graph)
        hoist(graph)
        remove_dead(graph)


def _second_part(node: Node) -> set[Value]:
    """The values of the body that follow its first matmul, or none if the loop is to stay whole."""
    assert isinstance(node.op, Loop)
    (body,), count = node.bodies, node.op.carried
    recurrent = _following(node, body.inputs[:count])
    matmuls = [
        inner
        for inner in body.nodes
        if isinstance(inner.op, Contract)
        and inner.inputs[0] in recurrent
        and inner.inputs[1].data is not None
    ]
    parts = [_following(node, matmul.outputs) for matmul in matmuls]
    if not parts or any(matmul.inputs[0] in x for matmul, x in zip(matmuls, parts, strict=True)):
        return set()
    late, budget = parts[0], Budget(node, node.op)
    if late.isdisjoint(body.inputs) or late.issuperset(body.inputs[:count]):
        return set()
    return late if all(budget.allows(x, for_state=False) for x in _handed(node, late)) else set()


def _following(node: Node, sources: Sequence[Value]) -> set[Value]:
    """Those values, and all that depend on them, on the same trip or a later one."""
    assert isinstance(node.op, Loop)
    (body,), found, known = node.bodies, set(sources), 0
    while len(found) > known:
        known = len(found)
        for inner in body.nodes:
            if not found.isdisjoint(inner.inputs):
                found.add(inner.output)
        pairs = zip(body.inputs[: node.op.carried], body.outputs, strict=False)
        found.update([x for x, after in pairs if after in found])
    return found


def _handed(node: Node, late: set[Value]) -> list[Value]:
    """What the second part needs of the first one's recurrence."""
    assert isinstance(node.op, Loop)
    (body,) = node.bodies
    early = _following(node, body.inputs[: node.op.carried]) - late
    read = (base_of(x) for inner in body.nodes if inner.output in late for x in inner.inputs)
    return [x for x in dict.fromkeys(read) if x in early]


def _split(node: Node) -> list[Value] | None:
    """Each part starts as a copy of the whole loop. What it does not need is dead code."""
    if not (late := _second_part(node)):
        return None
    (body,), handed, count = node.bodies, _handed(node, late), len(node.outputs)
    first = _copy(node, {}, handed)
    second = _copy(node, dict(zip(handed, first[count:], strict=True)), [])
    return [(second if x in late else first)[k] for k, x in enumerate(body.outputs)]


def _copy(node: Node, given: dict[Value, Value], more_rows: list[Value]) -> list[Value]:
    """The loop again. It scans the tensors that are `given` for values, and has more rows."""
    (old,) = node.bodies
    body = Graph([Value(*x.type) for x in (*old.inputs, *given)])
    values = dict(zip((*old.inputs, *given), body.inputs, strict=True))
    with building(body):
        replay((inner for inner in old.nodes if inner.output not in given), values)
    body.outputs = [values.get(x, x) for x in (*old.outputs, *more_rows)]
    return emit(node.op, [*node.inputs, *given.values()], [body])
