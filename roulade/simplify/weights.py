"""Stores the large weights of matmuls in fewer bits, on request."""

from functools import cache

import numpy as np

from .. import ops
from ..ir import Graph, Node, Value, emit
from ..ir.rewrite import rewrite
from ..ops.contraction import Contract

STORAGES = ("float16", "int8")
LARGE = 1 << 14  # Elements. A smaller weight stays in the nearest cache as it is.
_EVIDENCE = 4  # Fewer elements than this may all be tiny by chance, in weights of an ordinary size.


def shrink_weights(graph: Graph, storage: str) -> None:
    @cache
    def shrunk(weight: Value, batch: int) -> tuple[Value, Value | None] | None:
        """The weight, and a scale for each column. None if it has values that would not fit."""
        assert weight.data is not None
        sizes, depth = np.abs(weight.data), tuple(range(batch, weight.rank - 1))
        largest = sizes.max(depth, keepdims=True)
        if not (largest <= np.finfo("float16" if storage == "float16" else "float32").max).all():
            return None
        if storage == "float16":
            # Below the least normal number, float16 has ever fewer digits.
            lost = _underflows(sizes, np.finfo("float16").smallest_normal, depth)
            return None if lost else (ops.constant(weight.data, "float16"), None)
        scale = np.maximum(largest / 127, np.finfo("float32").tiny)
        if _underflows(sizes, scale / 2, depth):
            return None
        return ops.constant(np.rint(weight.data / scale), "int8"), ops.constant(scale)

    def rule(node: Node) -> list[Value] | None:
        if not isinstance(node.op, Contract) or node.output.dtype != "float32":
            return None
        (x, weight), batch = node.inputs, node.op.batch
        if weight.data is None or weight.data.size < LARGE or not (stored := shrunk(weight, batch)):
            return None
        (y,), scale = emit(node.op, [x, stored[0]]), stored[1]
        shape = (*y.shape[:batch], *(1,) * (y.rank - batch - 1), y.shape[-1])
        return [y if scale is None else y * ops.reshape(scale, shape)]

    rewrite(graph, rule)


def _underflows(sizes: np.ndarray, least: np.ndarray | np.floating, depth: tuple[int, ...]) -> bool:
    """Whether a column, a row or the whole lies below `least`, though it is not all zeros.

    A tiny element among larger ones adds less error than their rounding does. But a tiny column is
    a whole output, and a tiny row may be meant for an input that is as much larger.
    """
    kept, given = sizes >= least, sizes > 0
    lost = (~kept.any(axes) & (given.sum(axes) >= _EVIDENCE) for axes in (depth, -1, None))
    return any(map(np.any, lost))
