"""Finds what implements a node, and lists all that nothing does."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from onnx import FunctionProto, ModelProto, NodeProto, OperatorSetIdProto, defs

from ...errors import ModelError, UnsupportedError
from ..te.custom import CUSTOM_OPS, CustomOp
from .registry import CONVERTERS, EXPERIMENTAL, Converter

OLDEST = 7
# Operators that have a function body, but one that cannot be compiled.
_NOT_EXPANDED = ("SequenceMap",)

Opsets: TypeAlias = Mapping[str, int]
Schema: TypeAlias = Any  # An OpSchema, whose stubs leave out all about functions.


class Standard(NamedTuple):
    """An operator of the standard. Without a converter, its function body is expanded."""

    schema: Schema | None  # None if ONNX has withdrawn it, or never had it.
    converter: Converter | None

    def takes(self, attribute: str) -> bool:
        is_defined = self.schema is None or attribute in self.schema.attributes
        return is_defined and (self.converter is None or attribute in self.converter.parameters)


def supported_operators() -> list[str]:
    """The operators of the default domain that can be compiled, in the newest opset."""
    names = {schema.name for schema in defs.get_all_schemas() if schema.domain == ""}
    return sorted(name for name in names if _standard(name, defs.onnx_opset_version()))


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> Opsets:
    return {_domain(entry.domain): entry.version for entry in imports}


def describe(node: NodeProto) -> str:
    if node.name:
        return f"node {node.name!r} ({node.op_type})"
    return f"node for {next(filter(None, node.output), '')!r} ({node.op_type})"


class Support:
    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._undefined: dict[str, None] = {}

    def find(
        self, node: NodeProto, opsets: Opsets
    ) -> Standard | FunctionProto | CustomOp | list[str]:
        """What implements the node, or else what about it is not supported."""
        domain, name = _domain(node.domain), node.op_type
        custom_name = f"{domain or 'ai.onnx'}::{name}"
        if custom := CUSTOM_OPS.get(custom_name):
            unknown = [
                attribute.name for attribute in node.attribute if not custom.takes(attribute.name)
            ]
            return [
                f"the attribute {attribute!r} of {custom_name}" for attribute in unknown
            ] or custom
        if function := self.functions.get((domain, name, node.overload)):
            return function
        if "" not in opsets and not domain:
            raise ModelError(f"{describe(node)}: the model does not import the default opset")
        found = None if domain else _standard(name, opsets[""])
        if found is None and custom_name in CONVERTERS:
            found = Standard(None, CONVERTERS[custom_name][0])
        if found is None:
            self._undefined[custom_name] = None
            if domain:
                return [custom_name]
            elsewhere = _standard(name, defs.onnx_opset_version())
            return [f"{name} in opset {opsets['']}" if elsewhere else name]
        unknown = [
            attribute.name for attribute in node.attribute if not found.takes(attribute.name)
        ]
        return [f"the attribute {attribute!r} of {name}" for attribute in unknown] or found

    def check(self) -> None:
        """Refuses the model, unless all that is unsupported lies in branches that may be dead."""
        if any(not in_branch for _, _, in_branch in self._gaps()):
            raise self.refusal()

    def refusal(self) -> UnsupportedError:
        uses = [(what, where) for what, where, _ in self._gaps()]
        return UnsupportedError.listing(uses, self._undefined)

    def _gaps(self) -> Iterator[tuple[str, str, bool]]:
        """What is unsupported, where, and whether that is inside a branch."""
        pending = [(self.model.graph.node, opsets_of(self.model.opset_import), "", False)]
        visited = set()
        while pending:
            nodes, opsets, within, in_branch = pending.pop()
            for node in nodes:
                found = self.find(node, opsets)
                if isinstance(found, list):
                    yield from ((what, describe(node) + within, in_branch) for what in found)
                elif isinstance(found, FunctionProto) and (id(found), in_branch) not in visited:
                    visited.add((id(found), in_branch))
                    own = {**opsets, **opsets_of(found.opset_import)}
                    pending.append((found.node, own, f" in the function {found.name}", in_branch))
                for attribute in node.attribute:
                    if attribute.HasField("g"):
                        inner = f" in {describe(node)}", in_branch or node.op_type == "If"
                        pending.append((attribute.g.node, opsets, *inner))


@cache
def _standard(name: str, opset: int) -> Standard | None:
    if not 1 <= opset <= defs.onnx_opset_version():
        return None
    if not defs.has(name, opset):
        withdrawn = [c for c in CONVERTERS.get(name, []) if c.opsets == EXPERIMENTAL]
        return Standard(None, withdrawn[0]) if withdrawn and opset in EXPERIMENTAL else None
    schema: Schema = defs.get_schema(name, opset)
    if opset < OLDEST and schema.since_version != defs.get_schema(name, OLDEST).since_version:
        return None
    for converter in CONVERTERS.get(name, []):
        if schema.since_version in converter.opsets:
            return Standard(schema, converter)
    has_body = schema.has_function or schema.has_context_dependent_function
    return Standard(schema, None) if has_body and name not in _NOT_EXPANDED else None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
