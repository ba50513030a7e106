"""Computes only the row that is read of a matmul, as of a language model's `logits[:, -1]`."""

from collections import Counter

from .. import ops
from ..ir import Graph, Node, Size, Value, emit, originating
from ..ir.indexing import is_axis, with_axis
from ..ir.rewrite import rewrite
from ..ir.sizes import symbols
from ..ops.contraction import Contract
from ..ops.elementwise import Pointwise
from ..ops.views import View

_LONGEST_EPILOGUE = 8


def narrow_matmuls(graph: Graph) -> None:
    graphs = graph.with_bodies()
    readers = Counter(x for node in graph.walk() for x in set(node.inputs))
    readers.update(x for inner in graphs for x in inner.outputs)
    # A view in a loop's body reads another row at each trip.
    homes = {node: inner for inner in graphs for node in inner.nodes}

    def row_of(x: Value, axis: int, at: Size, home: Graph, depth: int = 0) -> Value | None:
        """One row of `x`, if that is a matmul or its epilogue, and nothing else reads it."""
        if x.node is None or readers[x] != 1 or homes.get(x.node) is not home:
            return None
        node, op = x.node, x.node.op
        if isinstance(op, Contract) and op.batch <= axis < x.rank - 1:
            operands = [_row(node.inputs[0], axis, at), node.inputs[1]]
        elif isinstance(op, Pointwise) and depth < _LONGEST_EPILOGUE:
            full = (y for y in node.inputs if y.shape == x.shape)
            rows = {y: row_of(y, axis, at, home, depth + 1) for y in full}
            if all(row is None for row in rows.values()):
                return None
            operands = [
                _row(ops.broadcast_to(y, x.shape), axis, at)
                if (row := rows.get(y)) is None
                else row
                for y in node.inputs
            ]
        else:
            return None
        with originating(node.origin):
            return emit(op, operands)[0]

    def rule(node: Node) -> list[Value] | None:
        if not isinstance(view := node.op, View):
            return None
        (x,) = node.inputs
        for axis, at in enumerate(view.source):
            is_one_row = x.shape[axis] != 1 and not any(map(is_axis, symbols(at)))
            if is_one_row and (row := row_of(x, axis, at, homes[node])) is not None:
                return emit(View(view.shape, with_axis(view.source, axis, 0)), [row])
        return None

    rewrite(graph, rule)


def _row(x: Value, axis: int, at: Size) -> Value:
    return ops.view(x, with_axis(x.shape, axis, 1), lambda *index: with_axis(index, axis, at))
