"""Finds the unsupported nodes of a graph, by importing each kind of node alone."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import RouladeError
from ..frontend import open_model
from ..frontend.source import Call
from ..ops.generator import refusing_draws
from .cutting import calls_in, extract, operands_of
from .propagation import FakeTensorPropagation, tensors_in

RANDOM = "its random numbers must follow torch.manual_seed"


def unsupported_nodes(propagation: FakeTensorPropagation) -> dict[Node, str]:
    def kind(x: Node) -> Any:
        return x.target if x.op == "get_attr" else repr(propagation.env[x])  # With shape and dtype.

    found, verdicts = {}, dict[tuple[Any, str], str | None]()
    for node in calls_in(propagation.module):
        key = node.target, str(map_arg((node.args, node.kwargs), kind))
        if key not in verdicts:
            verdicts[key] = _refusal(node, propagation)
        if reason := verdicts[key]:
            found[node] = reason
    return found


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")


def _refusal(node: Node, propagation: FakeTensorPropagation) -> str | None:
    operands = [propagation.env[x] for x in operands_of([node])]
    sizes = tree_leaves(tree_map_only(Tensor, lambda x: list(x.shape), operands))
    if any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in sizes):
        return None  # It depends on data, which takes the nodes before it.
    module = extract(propagation.module, [node], [node])

    def alone(*tensors: Tensor) -> list[Tensor]:
        copies = [x.clone() for x in tensors]
        given = iter(copies)
        results = module.forward(*tree_map_only(Tensor, lambda _: next(given), operands))
        return tensors_in(results) + copies

    examples = tuple(torch.empty(x.shape, dtype=x.dtype) for x in tensors_in(operands))
    try:
        with refusing_draws(RANDOM):
            open_model(alone, Call(examples, {}), {}).convert(None)
    except RouladeError as error:
        if operators := getattr(error, "operators", None):
            return f"{name_of(node)}, as there is no support for {', '.join(operators)}"
        return f"{name_of(node)}: {' '.join(str(error).split())}"
    return None
