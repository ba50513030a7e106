"""Questions about the nodes of an exported graph: which matter, and where they come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from ...errors import UnsupportedError, within
from .diagnostics.lines import users_line
from .flow.markers import KEPT
from .registry import operator_name

aten = torch.ops.aten

# The attribute under which `capture` holds the user's module.
ROOT = "roulade_model"
_ADVICE = "\nWrite this step another way, or define its operator with roulade.custom_op."
WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
ASSERTIONS = (
    aten._assert_scalar.default,
    aten._assert_async.default,
    aten._assert_async.msg,
    aten.sym_constrain_range.default,
)


def tensors_of(program: ExportedProgram) -> dict[str, Any]:
    """Its weights, by the targets of their placeholders."""
    return {**program.state_dict, **program.constants}


def live_nodes(module: GraphModule) -> list[Node]:
    """The nodes that the results, the writes and the assertions need, in order."""
    nodes = list(module.graph.nodes)
    live = _ancestors([x for x in nodes if x.op == "output" or writes(x) or x.target in KEPT])
    # Export also asserts the bounds of sizes that depend on data, even in tensors never read.
    assertions = [node for node in nodes if node.target in ASSERTIONS and not _is_layout(node)]
    live |= _ancestors([node for node in assertions if _measured_by(node) <= live])
    return [node for node in nodes if node in live]


def operations(module: GraphModule) -> Iterator[Node]:
    """The live calls of operators, those inside loops and branches included."""
    for node in live_nodes(module):
        if node.op == "call_function":
            yield node
        elif node.op == "get_attr":
            held = attrgetter(str(node.target))(module)
            if isinstance(held, GraphModule):
                yield from operations(held)


def module_path(node: Node) -> str:
    """The innermost of the user's modules that ran the node, or "" for the model itself."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return user_path(stack[-1][0]) if stack and stack[-1][0].isprintable() else ""


def user_path(path: str) -> str:
    return path.removeprefix(ROOT).removeprefix(".")


def place_of(node: Node) -> str:
    path, line = module_path(node), users_line(node)
    return f"node {node.name!r}" + (f" in {path}" if path else "") + (f" [{line}]" if line else "")


def describe(node: Node) -> str:
    return f"{operator_name(node.target)} at {place_of(node)}"


@contextmanager
def converting(node: Node) -> Iterator[None]:
    """Says of an error in this context which node it comes from, and what to do."""
    try:
        with within(describe(node)):
            yield
    except UnsupportedError as error:
        if not str(error).endswith(_ADVICE):  # A node in a body has said so.
            error.args = (f"{error}{_ADVICE}",)
        raise


def writes(node: Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name().startswith("wrap_with")  # Its body may write to its operands.
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _ancestors(nodes: list[Node]) -> set[Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found


def _is_layout(node: Node) -> bool:
    """Whether a scalar is made from where a tensor lies, as a slice at a place from data does."""
    scalars = (x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), torch.Tensor))
    is_place = node.target in (aten.sym_storage_offset.default, aten.sym_stride.int)
    return is_place or any(map(_is_layout, scalars))


def _measured_by(node: Node) -> set[Node]:
    """The computed tensors whose sizes a scalar is made from."""
    if node.target is aten.sym_size.int:
        return {source for source in node.all_input_nodes if source.op != "placeholder"}
    scalars = (x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), torch.Tensor))
    return set().union(*map(_measured_by, scalars))
