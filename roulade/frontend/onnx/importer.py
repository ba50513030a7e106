"""Walks a graph's nodes in order, and converts each or expands the function that defines it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    TypeProto,
    ValueInfoProto,
    helper,
)

from ... import ops
from ...errors import ModelError, UnsupportedError, within
from ...ir import Value, originating
from ..te.custom import CustomOp
from . import custom, partial_evaluation
from .registry import Item, condition
from .sequences import Flag, flag_of
from .support import Opsets, Schema, Standard, Support, describe, opsets_of
from .tensors import CODES, array_of, nibbles_of

# The most loops, branches and functions that may lie inside one another.
NESTING_LIMIT = 30

# What converters raise when a node's operands break a rule of ONNX that they do not check.
_SYMPTOMS = (ArithmeticError, LookupError, TypeError, ValueError)
_LOGIC = ("Identity", "Cast", "Not", "And", "Or", "Xor")  # What a `Flag` may pass through.


class MalformedError(ModelError):
    """A model is invalid whatever the shapes of its inputs."""


@dataclass(frozen=True)
class Body:
    """A graph that is an attribute, with the names that it can see. Calling it converts it."""

    graph: GraphProto
    outer: Scope

    def __call__(self, *inputs: Item) -> list[Item]:
        names = [entry.name for entry in self.graph.input]
        if len(inputs) != len(names):
            raise MalformedError(f"its body takes {len(names)} inputs, but gets {len(inputs)}")
        scope = self.outer.nested(values=self.outer.values.new_child())
        with partial_evaluation.in_body():
            return scope.convert_graph(self.graph, dict(zip(names, inputs, strict=True)))


@dataclass(frozen=True)
class Scope:
    support: Support
    opsets: Opsets
    values: ChainMap[str, Item] = field(default_factory=ChainMap)
    # Those of the call to the function that this lies in, each with the scope where it is written.
    attributes: Mapping[str, tuple[AttributeProto, Scope]] = field(default_factory=dict)
    declared: Mapping[str, ValueInfoProto] = field(default_factory=dict)  # Types, by name.
    callers: tuple[FunctionProto, ...] = ()
    depth: int = 0
    is_standard: bool = False  # Whether the nodes are ONNX's own, whose names tell a user nothing.

    def nested(self, **changes: Any) -> Scope:
        if self.depth >= NESTING_LIMIT:
            raise UnsupportedError(
                f"loops, branches and functions nest more than {NESTING_LIMIT} deep"
            )
        return replace(self, depth=self.depth + 1, **changes)

    def convert_graph(self, graph: GraphProto, inputs: Mapping[str, Item]) -> list[Item]:
        outputs = [entry.name for entry in graph.output]
        stored: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in graph.initializer]
        stored += [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]
        for name, tensor in stored:
            if name not in inputs:
                with _blaming(f"the initializer {name!r}"):
                    data = nibbles_of(tensor)
                    if data is None or not _is_only_dequantized(name, graph):
                        data = array_of(tensor)
                    self.values[name] = ops.constant(data, names=[name])
        self.values.update(inputs)
        declared = {entry.name: entry for entry in (*graph.value_info, *graph.output)}
        return replace(self, declared=declared)._convert_nodes(graph.node, outputs)

    def _convert_nodes(self, nodes: Iterable[NodeProto], outputs: Iterable[str]) -> list[Item]:
        for node in nodes:
            found = self.support.find(node, self.opsets)
            if isinstance(found, list) and not self.is_standard:
                raise self.support.refusal()
            if isinstance(found, list):
                raise UnsupportedError(f"its definition uses {found[0]}, which is not supported")
            label = describe(node)
            with nullcontext() if self.is_standard else _blaming(label):
                self._convert_node(node, found)
        return [self._lookup(name) for name in outputs]

    def _convert_node(self, node: NodeProto, found: Standard | FunctionProto | CustomOp) -> None:
        inputs = [self._lookup(name) if name else None for name in node.input]
        attributes = self._attributes_of(node)
        if isinstance(found, FunctionProto):
            results = self._expand(found, inputs, attributes, self.is_standard)
        elif isinstance(found, CustomOp):
            decoded = {name: _decode(*attribute) for name, attribute in attributes.items()}
            with found.blamed():
                results = custom.convert(found, node, inputs, decoded, self.declared)
        elif node.op_type in _LOGIC and any(isinstance(item, Flag) for item in inputs):
            (x,) = self._apply(found, node, list(map(condition, inputs)), attributes)
            results = [flag_of(x)]
        else:
            results = self._apply(found, node, inputs, attributes)
        if any(node.output[len(results) :]):
            raise MalformedError(f"it names {len(node.output)} outputs, but has {len(results)}")
        for name, item in zip(node.output, results, strict=False):
            if name in self.values.maps[0]:
                raise MalformedError(f"{name!r} is defined twice")
            if name and isinstance(item, Value):
                if node.op_type == "Constant":
                    item.names = frozenset([name])
                item = partial_evaluation.current().arithmetic.folded(item, inputs)
            if name:
                self.values[name] = item

    def _apply(
        self,
        operator: Standard,
        node: NodeProto,
        inputs: list[Item],
        attributes: dict[str, tuple[AttributeProto, Scope]],
    ) -> list[Item]:
        schema, converter = operator
        if schema:
            _check(schema, inputs, {name: proto for name, (proto, _) in attributes.items()})
        if converter:
            decoded = {name: _decode(*attribute) for name, attribute in attributes.items()}
            result = converter(inputs, decoded, list(node.output))
            return list(result) if isinstance(result, tuple) else [result]
        assert schema
        for name, attribute in schema.attributes.items():
            if attribute.default_value.name:
                attributes.setdefault(name, (attribute.default_value, self))
        call = helper.make_node(node.op_type, node.input, node.output)
        for name, (proto, _) in attributes.items():
            call.attribute.append(proto)
            call.attribute[-1].name = name
        body = _definition(schema, self.opsets[""], call, inputs)
        outputs = zip(body.output, node.output, strict=False)
        wanted = [name if given else "" for name, given in outputs]
        return self._expand(body, inputs, attributes, True, wanted)

    def _expand(
        self,
        function: FunctionProto,
        inputs: Sequence[Item],
        attributes: Mapping[str, tuple[AttributeProto, Scope]],
        is_standard: bool,
        outputs: Sequence[str] | None = None,
    ) -> list[Item]:
        if any(function is caller for caller in self.callers):
            raise MalformedError(f"the function {function.name} calls itself")
        if len(inputs) > len(function.input):
            raise MalformedError(f"it takes {len(function.input)} inputs, but gets {len(inputs)}")
        values = dict(zip_longest(function.input, inputs)) | {"": None}
        defaults = {proto.name: (proto, self) for proto in function.attribute_proto}
        scope = self.nested(
            opsets={**self.opsets, **opsets_of(function.opset_import)},
            values=ChainMap({}, values),
            attributes=defaults | dict(attributes),
            declared={entry.name: entry for entry in function.value_info},
            callers=(*self.callers, function),
            is_standard=is_standard,
        )
        return scope._convert_nodes(function.node, function.output if outputs is None else outputs)

    def _lookup(self, name: str) -> Item:
        if name not in self.values:
            raise MalformedError(f"{name!r} is read before any node or input defines it")
        return self.values[name]

    def _attributes_of(self, node: NodeProto) -> dict[str, tuple[AttributeProto, Scope]]:
        found = {
            proto.name: self.attributes.get(proto.ref_attr_name)
            if proto.ref_attr_name
            else (proto, self)
            for proto in node.attribute
        }
        return {name: attribute for name, attribute in found.items() if attribute}


def _is_only_dequantized(name: str, graph: GraphProto) -> bool:
    """Then a tensor's type does not matter, only its numbers."""
    readers = (node for node in graph.node if name in node.input)
    bodies = (x.g for node in graph.node for x in node.attribute if x.HasField("g"))
    return (
        all(entry.name != name for entry in graph.output)
        and all(node.op_type in ("DequantizeLinear", "GatherBlockQuantized") for node in readers)
        and all(_is_only_dequantized(name, body) for body in bodies)
    )


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    """Says that the nodes emitted and the errors raised within this context come from `label`."""
    try:
        with originating(label), within(label):
            yield
    except _SYMPTOMS as error:
        raise ModelError(f"{label}: its inputs and attributes do not fit ({error})") from error


def _check(
    schema: Schema, inputs: Sequence[Item], attributes: Mapping[str, AttributeProto]
) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        names = [entry.name for entry in schema.inputs]
        raise MalformedError(f"it takes the inputs {names}, but gets {len(inputs)}")
    for name, expected in schema.attributes.items():
        if name not in attributes and expected.required:
            raise MalformedError(f"the attribute {name!r} is missing")
        if name in attributes and attributes[name].type != int(expected.type):
            raise MalformedError(f"the attribute {name!r} must be of type {expected.type.name}")


def _decode(proto: AttributeProto, scope: Scope) -> Any:
    value = helper.get_attribute_value(proto)
    match proto.type:
        case AttributeProto.GRAPH:
            return Body(value, scope)
        case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
            return array_of(value)
        case AttributeProto.STRING:
            return value.decode()
        case AttributeProto.STRINGS:
            return [text.decode() for text in value]
    return value


def _definition(
    schema: Schema, opset: int, call: NodeProto, inputs: Sequence[Item]
) -> FunctionProto:
    """The standard's body for an operator, which may depend on the call and its inputs' types."""
    dependent = schema.context_dependent_function_opset_versions
    versions = dependent or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if dependent:
        types = [_type_of(item).SerializeToString() for item in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    else:
        data = schema.get_function_with_opset_version(version)
    if not data:
        raise ModelError("ONNX does not define it for these inputs and attributes")
    return FunctionProto.FromString(data)


def _type_of(item: Item) -> TypeProto:
    if not isinstance(item, Value):
        return TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in item.shape]
    return helper.make_tensor_type_proto(CODES[item.dtype], shape)
