"""How a node's arguments reach a custom operator, and whether its results are PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...errors import ModelError, UnsupportedError
from ...ir import Expr, Size, Value
from ...ir import sizes as sz
from ..te.custom import CUSTOM_OPS, CustomOp, check_result
from .dtypes import name_of
from .scalars import Number, Truth, as_size


def definition_of(target: Any) -> CustomOp | None:
    """An overload may have a definition of its own, as "mylib::smooth.wide"."""
    if not CUSTOM_OPS or not isinstance(target, torch._ops.OpOverload):
        return None
    return CUSTOM_OPS.get(target.name()) or CUSTOM_OPS.get(target._schema.name)


def refused(op: CustomOp, schema: list[Any], given: dict[str, Any]) -> list[str]:
    """The arguments that the operator writes to, and those that its definition would ignore."""
    return [
        argument.name + " (written to)" * argument.is_write
        for argument in schema
        if argument.is_write
        or not (
            _is_operand(argument)
            or op.takes(argument.name)
            or (argument.has_default_value() and given[argument.name] == argument.default_value)
        )
    ]


def convert(
    op: CustomOp, node: Node, schema: list[Any], given: dict[str, Any], read: Callable[[Any], Any]
) -> Any:
    operands = [read(given[argument.name]) for argument in schema if _is_operand(argument)]
    attributes = {
        argument.name: _attribute(argument, read(given[argument.name]))
        for argument in schema
        if not _is_operand(argument) and op.takes(argument.name)
    }
    results, expected = op.convert(operands, attributes), node.meta["val"]
    wanted = tree_leaves(expected)
    if len(results) != len(wanted):
        raise ModelError(f"its definition gives {len(results)} results, not {len(wanted)}")
    extents: dict[Size, torch.SymInt] = {}
    for source in node.all_input_nodes:
        if isinstance(x := read(source), Value):
            extents.update(zip(x.shape, getattr(source.meta["val"], "shape", ()), strict=False))
    for place, (x, fake) in enumerate(zip(results, wanted, strict=True)):
        if not isinstance(fake, torch.Tensor):
            raise UnsupportedError(f"its result {place} is not a tensor")
        shape = [_extent(n, extents) for n in fake.shape]
        check_result(place, x, name_of(fake.dtype), shape)
        _check_at_example(place, x, fake, extents)
    return results if isinstance(expected, list | tuple) else results[0]


def _is_operand(argument: Any) -> bool:
    return "Tensor" in str(argument.type)


def _attribute(argument: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [_attribute(argument, x) for x in value]
    if isinstance(value, Number | Truth):
        if "int" not in str(argument.type):
            raise UnsupportedError(f"its attribute {argument.name!r} must be known while compiling")
        return as_size(value)
    return name_of(value) if isinstance(value, torch.dtype) else value


def _extent(extent: Any, known: dict[Size, Any]) -> Size | None:
    """PyTorch's extent in our terms, if it is a number or an operand has it."""
    if isinstance(extent, int):
        return extent
    return next((own for own, other in known.items() if str(other) == str(extent)), None)


def _check_at_example(place: int, x: Value, fake: torch.Tensor, known: dict[Size, Any]) -> None:
    """Other symbolic extents are compared by their values for the example inputs."""

    def hint(extent: Any) -> int | None:
        return extent if isinstance(extent, int) else extent.node.hint

    values = {
        symbol: value
        for own, other in known.items()
        if isinstance(own, Expr)
        for symbol in own.symbols
        if own == symbol.size and (value := hint(other)) is not None
    }
    shape = tuple(sz.substitute(extent, values) for extent in x.shape)
    pairs = zip(shape, fake.shape, strict=True)
    wanted = [hint(other) if isinstance(own, int) else None for own, other in pairs]
    check_result(place, Value(shape, x.dtype), x.dtype, wanted)
