"""Compares the work of two imports of a model that assume different things about its sizes."""

from ..ir import Graph, Loop, Node, Require
from ..ir import sizes as sz
from ..ir.control import is_fence
from ..ops.flow import depends_on_data
from ..ops.primitive import Primitive
from ..ops.views import View


def outline_of(graph: Graph, is_body: bool = False) -> list[object]:
    """What makes one import slower than another: its operators, and which extents are numbers."""
    live, outline = set(graph.outputs), list[object]()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Require) and not (is_body or depends_on_data(node.op.guard)):
            continue  # It is checked before any kernel runs, and so comes between none.
        if is_fence(node) or not live.isdisjoint(node.outputs):
            live.update(node.reads())
            if not isinstance(node.op, View):
                extents = (n for x in node.inputs + node.outputs for n in x.shape)
                fixed = [n if isinstance(n, int) else None for n in extents]
                bodies = [outline_of(body, True) for body in node.bodies]
                outline.append((node.op.name, fixed, bodies, _holds_work_back(node)))
    return outline


def _holds_work_back(node: Node) -> bool:
    """What can fail does not move out of a loop that may never run."""
    if not isinstance(node.op, Loop) or sz.at_most(1, node.op.trips or 0):
        return False
    return not all(
        isinstance(n.op, Primitive) and not n.op.may_fail(n) for n in node.bodies[0].nodes
    )
