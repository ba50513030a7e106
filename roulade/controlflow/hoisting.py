"""Moves out of a loop all that does not depend on what it carries.

What is the same on every trip is computed once. What depends only on the slices is computed for
all trips at once, and then sliced: a cell's product with its input becomes one large product.
"""

from .. import ops
from ..ir import Graph, Loop, Node, Value
from ..ir.control import is_fence, loop_parts, size_symbols
from ..ir.graph import append, originating
from ..ir.rewrite import rewrite
from ..ir.sizes import at_most
from ..ops.elementwise import Pointwise
from ..ops.primitive import Kind, Primitive


def hoist(graph: Graph) -> None:
    rewrite(graph, _hoist_from)


def _hoist_from(node: Node) -> list[Value] | None:
    loop = node.op
    if not isinstance(loop, Loop):
        return None
    (body,) = node.bodies
    carried, slices = loop_parts(node)
    unchanged = zip(carried, body.outputs, node.inputs, strict=False)
    rewrite(
        body,
        lambda _: None,
        {x: first for x, after, first in unchanged if x is after and x.type == first.type},
    )

    surely_runs = not loop.conditional and at_most(1, loop.trips or 0)
    inside = {*carried, *loop.defines(), loop.index}  # What only the body can compute.
    stacks = dict(zip(slices, node.inputs[loop.carried :], strict=True))
    nodes, body.nodes = body.nodes, []
    fenced = False
    for inner in nodes:
        reads = inner.reads()
        movable = (
            not fenced
            and inside.isdisjoint([*reads, *size_symbols(inner)])
            and (surely_runs or _harmless(inner))
        )
        if movable and not any(x in stacks for x in reads):
            append(inner)
            continue
        stack = _for_all_trips(inner, stacks) if movable else None
        if stack is None:
            inside.update(inner.outputs)
            body.nodes.append(inner)
            fenced = fenced or is_fence(inner)
            continue
        stacks[inner.output] = stack
        if isinstance(inner.op, Primitive) and inner.op.kind is Kind.FREE:
            body.nodes.append(inner)  # A view of a slice costs less than a slice of a view.
        else:
            inner.output.node = None
            body.inputs.append(inner.output)
            node.inputs.append(stack)
    append(node)
    rows = zip(body.outputs[loop.carried :], node.outputs[loop.carried :], strict=True)
    whole = [stacks[row] if row in stacks and stacks[row].type == x.type else x for row, x in rows]
    return node.outputs[: loop.carried] + whole


def _harmless(node: Node) -> bool:
    """Whether running the node when the loop would not have can change nothing."""
    return isinstance(node.op, Primitive) and not node.op.may_fail(node)


def _for_all_trips(node: Node, stacks: dict[Value, Value]) -> Value | None:
    if not isinstance(node.op, Primitive):
        return None
    # A slice broadcast against something large would take that much memory for every trip.
    if isinstance(node.op, Pointwise) and not any(
        x in stacks and x.shape == node.output.shape for x in node.inputs
    ):
        return None
    with originating(node.origin):
        return node.op.lift(
            [stacks[x] if x in stacks else ops.unsqueeze(x, 0) for x in node.inputs]
        )
