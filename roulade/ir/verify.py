"""The invariants that hold between passes. A failure here is a bug in Roulade, not in the model."""

from .control import If, Loop
from .graph import Graph, Node, Type, Value


def verify(graph: Graph, visible: set[Value] | None = None) -> None:
    visible = set() if visible is None else visible
    visible.update(graph.inputs)

    def check_defined(values: list[Value], reader: object) -> None:
        for value in values:
            assert value.data is not None or value in visible, f"{reader} reads an undefined value"

    for node in graph.nodes:
        check_defined(node.inputs, node.op)
        for body in node.bodies:
            verify(body, visible)
        assert node.op.infer(node) == _types(node.outputs), f"{node.op} has stale types"
        assert visible.isdisjoint(node.outputs), f"{node.op} defines a value again"
        if isinstance(node.op, Loop):
            _verify_loop(node, node.op)
        if isinstance(node.op, If):
            yes, no = ([x.dtype for x in body.outputs] for body in node.bodies)
            assert yes == no, "branches differ in type"
        visible.update(node.outputs)
    check_defined(graph.outputs, "a graph's output")
    visible.difference_update(graph.inputs, *(node.outputs for node in graph.nodes))


def _verify_loop(node: Node, loop: Loop) -> None:
    (body,) = node.bodies
    rows = [Type(x.shape[1:], x.dtype) for x in node.inputs[loop.carried :]]
    assert _types(body.inputs[loop.carried :]) == rows, "a loop's scan inputs do not fit its body"
    for x, *others in zip(body.inputs[: loop.carried], node.inputs, body.outputs, strict=False):
        for other in others:
            pairs = zip(x.shape, other.shape, strict=True)
            same = all(own == given or own in loop.varying for own, given in pairs)
            assert same and x.dtype == other.dtype, "a carried value changes type"


def _types(values: list[Value]) -> list[Type]:
    return [value.type for value in values]
