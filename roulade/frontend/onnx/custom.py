"""Applies a custom operator to a node, and compares its results with those that are declared."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import NodeProto, ValueInfoProto

from ...errors import UnsupportedError
from ...ir import Size, Value
from ...ir.sizes import symbols
from ..te.custom import CustomOp, check_result
from .registry import Item, tensor
from .tensors import CODES


def convert(
    op: CustomOp,
    node: NodeProto,
    inputs: Sequence[Item],
    attributes: Mapping[str, Any],
    declared: Mapping[str, ValueInfoProto],
) -> list[Item]:
    if any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute):
        raise UnsupportedError("a custom operator cannot have a graph as an attribute")
    operands = [None if item is None else tensor(item) for item in inputs]
    results = op.convert(operands, attributes)
    extents = (extent for x in operands if isinstance(x, Value) for extent in x.shape)
    named: dict[str, Size] = {symbol.name: symbol.size for symbol in symbols(*extents)}
    for place, (name, x) in enumerate(zip(node.output, results, strict=False)):
        if name in declared:
            said = declared[name].type.tensor_type
            dtype = next((dtype for dtype, code in CODES.items() if code == said.elem_type), None)
            shape = [
                n.dim_value if n.dim_value > 0 else named.get(n.dim_param) for n in said.shape.dim
            ]
            check_result(place, x, dtype, shape if said.HasField("shape") else None)
    return list(results)
