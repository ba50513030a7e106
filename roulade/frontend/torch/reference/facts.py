"""The weights, settings and code of each submodule, as `Fact`s."""

import sys
from collections.abc import Iterator
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from ...original import Fact
from ..diagnostics.lines import is_users
from ..mutation.heap import Heap
from ..mutation.storages import is_ordinary
from ..nodes import module_path, tensors_of

_BYTECODE = f"code of {sys.implementation.cache_tag}"
_SETTINGS = (bool, int, float, str, type(None))


def modules_of(model: Any) -> dict[str, nn.Module]:
    """By qualified name. A function's go by the names of its variables."""
    if isinstance(model, nn.Module):
        return dict(model.named_modules())
    return Heap({"": model}).modules


def module_facts(path: str, module: nn.Module) -> Iterator[Fact]:
    """Those of the module itself, and not of its children."""
    public = ((name, x) for name, x in vars(module).items() if not name.startswith("_"))
    for name, x in chain(module._parameters.items(), module._buffers.items(), public):
        qualified = f"{path}.{name}" if path else name
        if isinstance(x, Tensor):
            yield from _tensor_facts(qualified, x)
        elif name != "training" and (text := _setting(x)) is not None:
            yield Fact.of(_BYTECODE, qualified, text)
    methods = (x for kind in type(module).__mro__ for x in vars(kind).values())
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    functions = (x.__code__ for x in chain(methods, hooks) if isinstance(x, FunctionType))
    code = (_text(x) for x in functions if is_users(x.co_filename) and x.co_name != "__init__")
    # A layer of PyTorch's is known by its class, and the user's by what it does.
    layer = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch."))
    yield Fact.of(_BYTECODE, path, layer.__name__, *code)


def program_facts(program: ExportedProgram) -> Iterator[tuple[str, Fact]]:
    """In the order of the graph, each with the path of its module."""
    tensors = tensors_of(program)
    targets = {spec.arg.name: str(spec.target) for spec in program.graph_signature.input_specs}
    unread = {name: target for name, target in targets.items() if target in tensors}
    for node in program.graph.nodes:
        for operand in node.all_input_nodes:
            if name := unread.pop(operand.name, None):
                yield from (
                    (name.rpartition(".")[0], x) for x in _tensor_facts(name, tensors[name])
                )
        if node.op == "call_function":
            path, settings = module_path(node), map_arg((node.args, node.kwargs), _anonymous)
            yield path, Fact.of("graph", path, str(node.target), str(settings))


def _anonymous(node: Node) -> None:
    """Nodes are numbered, so one more would rename all that follow."""


def _tensor_facts(name: str, x: Any) -> Iterator[Fact]:
    if is_ordinary(x) and not x.is_meta and not x.is_quantized:
        data = x.detach().resolve_conj().reshape(-1).contiguous().view(torch.uint8)
        yield Fact.of("tensors", name, data.numpy(force=True))


def _setting(x: Any) -> str | None:
    if isinstance(x, FunctionType):
        return _text(x.__code__)
    if type(x) in (tuple, list) and all(isinstance(item, _SETTINGS) for item in x):
        return repr(x)
    if isinstance(x, type(torch.relu)):
        return x.__name__
    return repr(x) if isinstance(x, _SETTINGS) else None


def _text(code: CodeType) -> str:
    constants = (_text(x) if isinstance(x, CodeType) else _setting(x) for x in code.co_consts)
    return repr((code.co_code, code.co_names, *constants))
