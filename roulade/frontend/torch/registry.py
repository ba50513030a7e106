"""The table of converters, and how a node's arguments reach one.

A converter's parameters are the operator's schema: positional ones by place, the others by name.
An argument that it has no parameter for is refused, unless it has its default value. Tensors arrive
as `Value`s, and integers as sizes. Two keywords are special: `dtype` is the dtype of the node's
first result, which covers the schema's own `dtype`, and `node` is the node itself.
"""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from . import custom
from .dtypes import Complex, name_of
from .scalars import Number, Truth, as_size

F = TypeVar("F", bound=Callable[..., Any])

# Arguments that change where a result is kept, or its gradient, but none of its elements.
_IRRELEVANT = {
    *("layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "implicit"),
    *("cudnn_enable", "cudnn_enabled", "sparse_grad", "scale_grad_by_freq", "sparse"),
}


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    places: int  # How many positional arguments it takes.
    keywords: frozenset[str]
    takes_numbers: bool

    def refused(self, node: Node) -> list[str]:
        """The names of the node's arguments that this converter would ignore."""
        if not isinstance(node.target, torch._ops.OpOverload):
            return []
        given = arguments_of(node)
        taken = self._taken(node)
        return [
            argument.name
            for argument in self._relevant(node)
            if argument.name not in taken and given[argument.name] != argument.default_value
        ]

    def __call__(self, node: Node, read: Callable[[Any], Any]) -> Any:
        """`read` gives the converted form of an argument."""
        keywords: dict[str, Any] = {"node": node} if "node" in self.keywords else {}
        if not isinstance(node.target, torch._ops.OpOverload):
            return self.function(*read(node.args), **read(node.kwargs), **keywords)
        if "dtype" in self.keywords:
            result = node.meta["val"]
            first = result[0] if isinstance(result, list | tuple) else result
            keywords["dtype"] = name_of(first.dtype.to_real())
        given, positional = arguments_of(node), []
        for name, argument in self._taken(node).items():
            value = read(given[name])
            if "int" in str(argument.type) and not self.takes_numbers:
                value = [_sized(x) for x in value] if isinstance(value, list) else _sized(value)
            if argument.kwarg_only:
                keywords[name] = value
            else:
                positional.append(value)
        return self.function(*positional, **keywords)

    def _relevant(self, node: Node) -> list[Any]:
        covered = _IRRELEVANT | (self.keywords & {"dtype"})
        return [argument for argument in _schema(node) if argument.name not in covered]

    def _taken(self, node: Node) -> dict[str, Any]:
        return {
            argument.name: argument
            for place, argument in enumerate(self._relevant(node))
            if (argument.name in self.keywords if argument.kwarg_only else place < self.places)
        }


class ByParts(Converter):
    """Applies a converter to the real part of its first operand, and to the imaginary part."""

    def __call__(self, node: Node, read: Callable[[Any], Any]) -> Any:
        def part(name: str) -> Any:
            def read_part(argument: Any) -> Any:
                return getattr(x, name) if isinstance(x := read(argument), Complex) else x

            return Converter.__call__(self, node, read_part)

        real, imag = part("real"), part("imag")
        return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


class Defined(Converter):
    """For an operator that the user has defined. Its function is the `CustomOp`."""

    function: Any

    def refused(self, node: Node) -> list[str]:
        return custom.refused(self.function, _schema(node), arguments_of(node))

    def __call__(self, node: Node, read: Callable[[Any], Any]) -> Any:
        with self.function.blamed():
            return custom.convert(self.function, node, _schema(node), arguments_of(node), read)


CONVERTERS: dict[Any, Converter] = {}
_ON_COMPLEX: dict[Any, Converter] = {}


def converter_of(node: Node) -> Converter | None:
    is_complex = node.target is not operator.getitem and any(x.is_complex for x in dtypes_in(node))
    if not is_complex and (op := custom.definition_of(node.target)):
        return Defined(op, 0, frozenset(), False)
    table = _ON_COMPLEX if is_complex else CONVERTERS
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return table.get(node.target) or table.get(is_operator and node.target.name())  # type: ignore[union-attr]


def dtypes_in(node: Node) -> list[torch.dtype]:
    """Those of the node's results and operands."""
    values = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return [x.dtype for x in values if isinstance(x, torch.Tensor)]


def converts(
    *targets: Any, takes_numbers: bool = False, on_complex: bool = False
) -> Callable[[F], F]:
    """Registers a converter. A string names an ATen operator, as "relu" or "add.Tensor".

    One that another library registers when it is imported goes by its full name, with "::".
    With `takes_numbers`, an integer that depends on data arrives as a `Number`, not yet measured.
    With `on_complex`, the converter is for the nodes that take or give complex numbers.
    """
    table = _ON_COMPLEX if on_complex else CONVERTERS

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        converter = Converter(function, len(parameters) - len(keywords), keywords, takes_numbers)
        for target in targets:
            if isinstance(target, str) and "::" not in target:
                name, _, overload = target.partition(".")
                target = getattr(getattr(torch.ops.aten, name), overload or "default")
            assert target not in table, f"{target} has two converters"
            table[target] = converter
        return function

    return register


def converts_by_parts(*functions: Callable[..., Any]) -> None:
    """Lets registered converters that only move or add up elements serve complex tensors too."""
    for target, converter in CONVERTERS.items():
        if converter.function in functions:
            _ON_COMPLEX[target] = ByParts(**vars(converter))


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument in the schema of the node's operator, by name."""
    given = {argument.name: argument.default_value for argument in _schema(node)}
    return given | dict(zip(given, node.args, strict=False)) | dict(node.kwargs)


def is_random(node: Node) -> bool:
    """Attention, recurrent layers and dropout have the tag even when they drop nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments_of(node)
    return all(given.get(name, True) for name in ("train", "training", "dropout_p", "dropout"))


def operator_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removesuffix(".default")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(getattr(target, "__name__", target))


def supported_operators() -> list[str]:
    """The operators that have a converter. Many others decompose into these."""
    targets = (x for x in CONVERTERS | _ON_COMPLEX if isinstance(x, torch._ops.OperatorBase))
    return sorted(name for name in map(operator_name, targets) if not name.startswith("roulade."))


def _schema(node: Node) -> list[Any]:
    assert isinstance(node.target, torch._ops.OpOverload)
    return list(node.target._schema.arguments)


def _sized(value: Any) -> Any:
    return as_size(value) if isinstance(value, Number | Truth) else value
