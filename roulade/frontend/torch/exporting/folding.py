"""Has PyTorch compute what depends only on weights, where the graph's own folding cannot."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ....errors import ModelError
from ..nodes import WEIGHTS, describe, live_nodes, tensors_of, writes
from ..registry import is_random

# These become loops or sorts, which have no NumPy form.
_NEVER_FOLDED = (
    *("aten::linalg_", "aten::_linalg_", "aten::cholesky", "aten::triangular_solve", "aten::cum"),
    *("aten::logcumsumexp", "aten::sort", "aten::topk", "aten::lgamma"),
)


def foldable(program: ExportedProgram, is_refused: Callable[[Node], bool]) -> list[Node]:
    """The calls on weights alone that would be refused, or run at every call."""

    def is_worth(node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in found
        name = node.target.name()  # type: ignore[union-attr]
        return is_refused(node) or (name.startswith(_NEVER_FOLDED) and "norm" not in name)

    found: dict[Node, None] = {}
    for node in _on_weights(program):
        if node.op == "call_function" and is_worth(node):
            found[node] = None
    return list(found)


def fold(program: ExportedProgram, nodes: list[Node]) -> None:
    """Puts their values in the place of these nodes, in a program that no user holds."""
    module, graph = program.graph_module, program.graph
    order = list(_on_weights(program))
    values = _evaluate(program, order, nodes)
    for node in nodes:
        if isinstance(values[node], torch.Tensor):
            setattr(module, name := f"folded_{node.name}", values[node])
            with graph.inserting_before(node):
                held = graph.create_node("get_attr", name)
            held.meta = dict(node.meta)
            node.replace_all_uses_with(held)
    for node in reversed(order):
        if node.op == "call_function" and not node.users and node in values:
            graph.erase_node(node)


def _on_weights(program: ExportedProgram) -> dict[Node, None]:
    """In order. A weight that the program writes to is state, and does not count."""
    signature = program.graph_signature
    written = {spec.target for spec in signature.output_specs}
    specs = (x for x in signature.input_specs if x.kind in WEIGHTS and x.target not in written)
    weights = {spec.arg.name for spec in specs}
    found: dict[Node, None] = {}
    for node in live_nodes(program.graph_module):
        if node.op == "placeholder":
            is_fixed = node.name in weights and not node.meta["val"].is_meta
        else:
            is_fixed = _is_pure(node) and all(x in found for x in node.all_input_nodes)
        if is_fixed:
            found[node] = None
    return found


def _is_pure(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem
    is_unset = "empty" in node.target.name() or node.meta.get("val") is None
    is_pytorchs = node.target.namespace in ("aten", "prims")
    return is_pytorchs and not (is_unset or writes(node) or is_random(node))


def _evaluate(program: ExportedProgram, order: list[Node], wanted: list[Node]) -> dict[Node, Any]:
    """A call that is repeated, as a parametrization's is at each step, is made once."""
    needed = set(wanted)
    for node in reversed(order):
        needed.update(node.all_input_nodes if node in needed else ())
    tensors = tensors_of(program)
    targets = {spec.arg.name: str(spec.target) for spec in program.graph_signature.input_specs}
    values: dict[Node, Any] = {}
    calls: dict[Hashable, Any] = {}
    with _disable_current_modes(), torch.no_grad():
        for node in filter(needed.__contains__, order):
            if node.op == "placeholder":
                values[node] = tensors[targets[node.name]]
                continue
            arguments = node.args, node.kwargs
            key = node.target, repr(map_arg(arguments, lambda x: ("node", id(values[x]))))
            if key not in calls:
                args, kwargs = map_arg(arguments, values.__getitem__)
                try:
                    calls[key] = node.target(*args, **kwargs)  # type: ignore[operator]
                except RuntimeError as error:
                    raise ModelError(f"{describe(node)} fails on its weights: {error}") from error
            values[node] = calls[key]
    return values
