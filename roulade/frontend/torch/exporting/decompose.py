"""Rewrites an exported program until every operator in it has a converter, or says why not."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.fx import Node

from ....errors import UnsupportedError, some
from ..custom import definition_of
from ..diagnostics.lines import users_line
from ..dtypes import is_supported
from ..nodes import describe, operations, place_of, writes
from ..registry import CONVERTERS, arguments_of, converter_of, dtypes_in, operator_name
from ..substitutes.attention import ATTENTION
from ..substitutes.recurrent_layers import DECOMPOSITIONS
from .autocast import refuse_autocast
from .folding import fold, foldable
from .tracing import tracing

# PyTorch has rules for these too, but its default table leaves them out.
_BEYOND_CORE = ("dist", "ldexp", "narrow_copy", "_weight_norm_interface")
_DROPOUTS = torch.ops.aten.dropout.default, torch.ops.aten.native_dropout.default


def decompose(program: ExportedProgram, in_eval: bool = False) -> ExportedProgram:
    """Tracing again also turns writes into new values. It is slow, so it is done only if needed.

    A model that is known to be `in_eval` mode means its dropout, as Tacotron's decoder does.
    """
    nodes = list(operations(program.graph_module))
    _refuse_training([node for node in nodes if not (in_eval and node.target in _DROPOUTS)])
    refuse_autocast(program.graph_module)
    if any(converter_of(node) is None for node in nodes) or foldable(program, _is_refused):
        first_write = next(filter(None, map(users_line, filter(writes, nodes))), None)
        with tracing("decompose the model's operators", first_write):
            program = program.run_decompositions(_table())
        fold(program, foldable(program, _is_refused))
    return program


def refuse_unsupported(program: ExportedProgram) -> None:
    nodes = list(operations(program.graph_module))
    if uses := list(_unsupported(nodes)):
        raise UnsupportedError.listing(uses, _undefined(nodes))


def _table() -> dict[Any, Callable[..., Any]]:
    beyond_core = [getattr(torch.ops.aten, name) for name in _BEYOND_CORE]
    table: dict[Any, Any] = dict(get_decompositions(beyond_core))
    table |= torch.export.default_decompositions().materialize()
    kept = {op for op in table if op in CONVERTERS or definition_of(op)}
    kept.discard(torch.ops.aten.item.default)  # Its own shape rule fails at a symbolic offset.
    return {op: rule for op, rule in table.items() if op not in kept} | DECOMPOSITIONS


def _refuse_training(nodes: list[Node]) -> None:
    found = [describe(node) for node in nodes if _is_training(node)]
    if found:
        raise UnsupportedError(
            f"the model is in training mode, which changes the result of {some(found)}. "
            "Roulade compiles for inference: call model.eval() first"
        )


def _is_training(node: Node) -> bool:
    """Whether the node drops elements at random, or updates running statistics."""
    if not isinstance(node.target, torch._ops.OpOverload) or not _is_pytorchs(node.target):
        return False
    given = arguments_of(node)
    if not any(given.get(name) for name in ("train", "training", "use_input_stats")):
        return bool(given.get("dropout_p"))
    if "norm" in str(node.target):
        return given.get("running_mean") is not None
    return bool(given.get("p", given.get("dropout", 1))) and given.get("num_layers") != 1


def _is_pytorchs(op: Any) -> bool:
    return op.namespace == "aten" or op is ATTENTION


def _undefined(nodes: list[Node]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node.target, torch._ops.OpOverload) and converter_of(node) is None:
            yield node.target.name()


def _is_refused(node: Node) -> bool:
    return any(_unsupported([node]))


def _unsupported(nodes: list[Node]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        name, converter = operator_name(node.target), converter_of(node)
        if converter is None:
            yield name + " on complex numbers" * (node.target in CONVERTERS), place_of(node)
        elif refused := converter.refused(node):
            yield f"{name} with the argument {', '.join(refused)}", place_of(node)
        elif dtype := next((x for x in dtypes_in(node) if not is_supported(x)), None):
            yield f"{name} on {dtype}", place_of(node)
