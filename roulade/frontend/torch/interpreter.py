"""Runs an exported graph on `Value`s, one converter a node."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from ... import ops
from ...errors import ModelError, UnsupportedError, within
from ...ir import Shape, Value, originating
from .dtypes import Complex, name_of
from .nodes import describe, live_nodes, module_path
from .registry import converter_of
from .scalars import Number
from .sparse import dense


def interpret(module: GraphModule, *inputs: Any) -> list[Any]:
    # A body measures numbers for itself: a size that it defines does not exist outside it.
    copies = (replace(x, derive=None) if isinstance(x, Number) else x for x in inputs)
    values = dict(zip(module.graph.find_nodes(op="placeholder"), copies, strict=True))

    def read(argument: Any) -> Any:
        return map_arg(argument, values.__getitem__)

    *nodes, output = live_nodes(module)
    for node in nodes:
        if node.op == "get_attr":
            held = attrgetter(str(node.target))(module)
            is_body = isinstance(held, GraphModule)
            values[node] = partial(interpret, held) if is_body else weight_of(held, node.name)
        elif node.op == "call_function":
            converter = converter_of(node)
            assert converter, "an operator with no converter was not refused"
            with originating(module_path(node) or node.name), within(describe(node)):
                values[node] = _checked(converter(node, read), node.meta.get("val"))
    results = read(output.args[0])
    return list(results) if isinstance(results, list | tuple) else [results]


def weight_of(tensor: torch.Tensor, name: str) -> Value | Complex:
    if tensor.is_complex():
        return Complex(constant_of(tensor.real, name), constant_of(tensor.imag, name))
    return constant_of(tensor, name)


def constant_of(tensor: torch.Tensor, name: str) -> Value:
    """A weight, in the tensor's own memory if that is dense and on the CPU."""
    name_of(tensor.dtype, repr(name))
    if tensor.is_meta:
        raise ModelError(f"{name!r} is on the meta device, and has no values")
    return ops.constant(dense(tensor))


def with_shape(x: Value, shape: Shape) -> Value:
    """`x`, with extents that are known to be equal to its own written another way."""
    for own, other in zip(x.shape, shape, strict=True):
        ops.require_equal(own, other, f"expected the shape {list(shape)}, got {list(x.shape)}")
    return x if x.shape == shape else ops.view(x, shape, lambda *index: index)


def _checked(result: Any, expected: Any) -> Any:
    """Compares a result with what PyTorch says that it is, and takes over what PyTorch proved."""
    if isinstance(result, Number) and isinstance(expected, torch.SymInt):
        result.signed = not statically_known_true(expected >= 0)
    if isinstance(result, Sequence) and isinstance(expected, Sequence):
        return [_checked(*pair) for pair in zip(result, expected, strict=False)]
    if not isinstance(result, Value) or not isinstance(expected, torch.Tensor):
        return result
    pairs = list(zip(result.shape, expected.shape, strict=False))
    if (result.rank, result.dtype) != (expected.ndim, name_of(expected.dtype)) or any(
        isinstance(own, int) and isinstance(other, int) and own != other for own, other in pairs
    ):
        raise UnsupportedError(
            f"PyTorch gives {name_of(expected.dtype)}{list(expected.shape)} for these arguments, "
            f"and Roulade would give {result.type}"
        )
    return with_shape(result, tuple(b if isinstance(b, int) else a for a, b in pairs))
