"""Finds the operators whose types `torch.autocast` changes.

Export records the region but not the casts, which PyTorch makes deep inside its operators.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ....errors import UnsupportedError, some
from ..nodes import describe, live_nodes
from ..registry import arguments_of, operator_name

# These cast the operands of their matmuls, and may still give the type that they were given.
_RECURRENT = ("roulade.recurrent", "aten.lstm", "aten.gru", "aten.rnn_")


def refuse_autocast(module: GraphModule) -> None:
    around = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    if found := [describe(node) for node in _changed(module, {"cpu": around})]:
        raise UnsupportedError(
            f"torch.autocast changes the type of {some(found)}\n"
            "Run these without autocast, or cast the tensors and weights yourself. For smaller "
            "weights, compile with weights='float16'."
        )


def _changed(module: GraphModule, casts: dict[str, torch.dtype | None]) -> Iterator[Node]:
    """`casts` has the type that autocast chooses on each kind of device, or None if it is off."""
    for node in live_nodes(module):
        inside = casts
        if node.target is torch.ops.higher_order.wrap_with_autocast:
            settings: Any = node.args
            device, dtype, enabled = settings[:3]
            chosen = dtype or torch.get_autocast_dtype(device)
            inside = casts | {device: chosen if enabled else None}
        for operand in node.all_input_nodes:
            body = operand.op == "get_attr" and attrgetter(str(operand.target))(module)
            if isinstance(body, GraphModule):
                yield from _changed(body, inside)
        if isinstance(node.target, torch._ops.OpOverload) and _is_cast(node, casts):
            yield node


def _is_cast(node: Node, casts: dict[str, torch.dtype | None]) -> bool:
    operands = _floats([x.meta.get("val") for x in node.all_input_nodes])
    chosen = casts.get(operands[0].device.type) if operands else None
    if chosen is None or arguments_of(node).get("dtype"):
        return False
    before, after = ({x.dtype for x in xs} for xs in (operands, _floats(node.meta.get("val"))))
    if operator_name(node.target).startswith(_RECURRENT):
        return bool(before - {chosen, torch.float64})
    name = node.target.name()  # type: ignore[union-attr]
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCPU")
    return bool(after) and (after != before if has_rule else not after <= before)


def _floats(nest: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor) and x.is_floating_point()]
