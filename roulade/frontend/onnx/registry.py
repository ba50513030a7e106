"""The converters, and how a node's inputs and attributes become a converter's arguments.

A converter's signature is its operator's schema. Inputs are positional, and attributes go by name,
so an attribute that a later opset turned into an input needs no second converter. An input is a
`Value` unless its annotation below says otherwise. A parameter `outputs` gets the names of the
node's outputs, of which those that are not wanted are empty.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, TypeVar, get_args, get_origin

from ...errors import ModelError, UnsupportedError, within
from ...ir import Size, Value
from .partial_evaluation import array_of, integers_of, shape_of
from .sequences import AnySequence, Flag, Item

# The newest opset that the converters were written against.
NEWEST = 29
# The opsets that had experimental operators, whose schemas ONNX has since withdrawn.
EXPERIMENTAL = range(0, 10)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def tensor(item: Item) -> Value:
    if isinstance(item, Flag):
        raise UnsupportedError("a bool whose rank depends on a branch can only be a condition")
    if not isinstance(item, Value):
        raise ModelError(f"expected a tensor, got {'nothing' if item is None else 'a sequence'}")
    return item


def condition(item: Item) -> Value:
    return item.scalar if isinstance(item, Flag) else tensor(item)


def sequence(item: Item) -> AnySequence:
    if item is None or isinstance(item, Value | Flag):
        raise ModelError(f"expected a sequence, got {item}")
    return item


def _only(elements: Sequence[Any]) -> Any:
    if len(elements) != 1:
        raise ModelError(f"expected one number, got {len(elements)}")
    return elements[0]


# These may be symbolic, and are measured if they depend on data.
Sizes = Annotated[list[Size], lambda x: shape_of(tensor(x))]
SignedSizes = Annotated[list[Size], lambda x: shape_of(tensor(x), signed=True)]
Count = Annotated[Size, lambda x: _only(shape_of(tensor(x)))]
# These must be known while compiling.
Ints = Annotated[list[int], lambda x: integers_of(tensor(x))]
Int = Annotated[int, lambda x: _only(integers_of(tensor(x)))]
Floats = Annotated[list[float], lambda x: array_of(tensor(x)).ravel().tolist()]
Float = Annotated[float, lambda x: _only(array_of(tensor(x)).ravel().tolist())]
# These need not be tensors.
Tensors = Annotated[AnySequence, sequence]
Condition = Annotated[Value, condition]
Anything = Annotated[Item, lambda x: x]


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    opsets: range

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function, eval_str=True).parameters

    def __call__(
        self, inputs: Sequence[Item], attributes: dict[str, Any], outputs: list[str]
    ) -> Any:
        arguments: list[Any] = []
        rest = list(inputs)
        for name, parameter in self.parameters.items():
            read = partial(_read, parameter)
            if parameter.kind is parameter.VAR_POSITIONAL:
                arguments, rest = arguments + list(map(read, rest)), []
            elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                given = rest.pop(0) if rest else None
                arguments.append(attributes.pop(name) if name in attributes else read(given))
        if any(item is not None for item in rest):
            raise UnsupportedError(f"only its first {len(arguments)} inputs are supported")
        if "outputs" in self.parameters:
            attributes["outputs"] = outputs
        return self.function(*arguments, **attributes)


CONVERTERS: dict[str, list[Converter]] = {}


def converts(operator: str, since: int = 1, before: int = NEWEST + 1) -> Callable[[F], F]:
    """Registers a converter for the versions of an operator from `since` up to `before`.

    One that the standard lacks is named `domain::operator`, and has one version.
    """

    def register(function: F) -> F:
        CONVERTERS.setdefault(operator, []).append(Converter(function, range(since, before)))
        return function

    return register


def one_of(attribute: str, value: str, /, **meanings: T) -> T:
    """What the value of an attribute means. Any other value is refused."""
    if value not in meanings:
        raise UnsupportedError(f"{attribute}={value!r} is not supported, only {list(meanings)}")
    return meanings[value]


def _read(parameter: inspect.Parameter, item: Item) -> Any:
    if item is None and parameter.default is not parameter.empty:
        return parameter.default
    choices = parameter.annotation, *get_args(parameter.annotation)
    readers = [get_args(choice)[1] for choice in choices if get_origin(choice) is Annotated]
    with within(f"its input {parameter.name!r}"):
        return (readers[0] if readers else tensor)(item)
