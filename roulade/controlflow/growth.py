"""Lets a carried tensor that each trip appends to grow in place, in linear time."""

from .. import ops
from ..ir import Graph, Loop, Node, Value, emit
from ..ir.control import Append
from ..ir.rewrite import rewrite
from ..ir.sizes import product
from ..ops.concatenation import Concat


def append_in_place(graph: Graph) -> None:
    carried_as: dict[Value, Value] = {}  # From a next value to the value that it replaces.
    for node in graph.walk():
        if isinstance(node.op, Loop) and node.op.varying:
            (body,) = node.bodies
            pairs = zip(body.outputs[: node.op.carried], body.inputs, strict=False)
            carried_as |= {after: x for after, x in pairs if node.op.resizes(x)}

    def rule(node: Node) -> list[Value] | None:
        if not isinstance(node.op, Concat) or carried_as.get(node.output) is not node.inputs[0]:
            return None
        (x, *rest), axis = node.inputs, node.op.axis
        if product(x.shape[:axis]) != 1:
            return None
        return emit(Append(axis), [x, ops.concat(rest, axis)])

    rewrite(graph, rule)
