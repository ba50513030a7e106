"""Stores the large weights of products in fewer bits, on request."""

from functools import cache

import numpy as np

from .. import ops
from ..ir import Graph, Node, Value, emit
from ..ir.rewrite import rewrite
from ..ops.contraction import Contract

STORAGES = ("float16", "int8")
LARGE = 1 << 14  # Elements. A smaller weight stays in the nearest cache as it is.


def shrink_weights(graph: Graph, storage: str) -> None:
    @cache
    def shrunk(weight: Value, batch: int) -> tuple[Value, Value | None] | None:
        """The weight, and a scale for each column. None if it has values that would not fit."""
        assert weight.data is not None
        largest = np.abs(weight.data).max(tuple(range(batch, weight.rank - 1)), keepdims=True)
        if not (largest <= np.finfo("float16" if storage == "float16" else "float32").max).all():
            return None
        if storage == "float16":
            return ops.constant(weight.data, "float16"), None
        scale = np.maximum(largest / 127, np.finfo("float32").tiny)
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
