"""Where time lies in the result of a primitive that works on each frame by itself."""

from collections.abc import Sequence

from ..ir import Node
from ..ops.concatenation import Concat
from ..ops.contraction import Contract
from ..ops.elementwise import Pointwise
from ..ops.lookups import Gather, Scatter
from ..ops.ordering import ArgSort
from ..ops.reductions import Reduce
from ..ops.views import Copy
from .roles import refuse

_WHOLE_FUTURE = "over all of time, so its result needs the whole future"


def result_axis(node: Node, axes: Sequence[int | None]) -> int:
    """`axes` has the time axis of each operand that is a stream."""
    found = {axis for axis in axes if axis is not None}
    match node.op, *axes:
        case Reduce(function, depth), int(axis) if axis >= node.output.rank - depth:
            refuse(node, f"takes a {function} {_WHOLE_FUTURE}")
        case Contract(batch), _, _:
            left, right = axes
            columns = node.inputs[1].rank - 1
            if right == columns:
                return node.output.rank - 1
            if right is not None and right >= batch:
                refuse(node, f"takes a weighted sum {_WHOLE_FUTURE}")
            found = {left} if left is not None else found
        case ArgSort(), 1:
            refuse(node, f"sorts {_WHOLE_FUTURE}")
        case Gather(along), table, _ if table == along:
            refuse(node, "picks frames by indices that do not move evenly with time")
        case Scatter(), table, rows, updates if 0 in (table, rows, updates):
            refuse(node, "writes frames at indices that do not move evenly with time")
    known = Pointwise | Copy | Concat | Reduce | Contract | ArgSort | Gather | Scatter
    if not isinstance(node.op, known) or len(found) != 1:
        refuse(node, f"uses {node.op.name} on a stream, and that has no streaming form")
    return found.pop()
