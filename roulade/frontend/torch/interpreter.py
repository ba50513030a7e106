"""Runs an exported graph on `Value`s, one converter a node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from ... import ops
from ...errors import ModelError, UnsupportedError
from ...ir import Expr, Value, originating
from .dtypes import Complex, name_of
from .flow import markers
from .flow.symbols import is_open
from .nodes import converting, live_nodes, module_path
from .registry import CONVERTERS, converter_of
from .scalars import Number
from .sparse import dense


def interpret(module: GraphModule, *inputs: Any) -> list[Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    scope = _Scope(module, dict(zip(placeholders, map(_copied, inputs), strict=True)))
    *nodes, output = live_nodes(module)
    scope.run(nodes)
    results = scope.read(output.args[0])
    return list(results) if isinstance(results, list | tuple) else [results]


@dataclass
class _Scope:
    """The values of a graph, or of the body of a loop or branch that markers set apart in it."""

    module: GraphModule
    values: dict[Node, Any]
    outer: "_Scope | None" = None

    def read(self, argument: Any) -> Any:
        return map_arg(argument, self._value_of)

    def run(self, nodes: Sequence[Node]) -> None:
        pending = iter(nodes)
        for node in pending:
            if node.target in markers.OPENING:
                self._region(node, pending)
            elif node.op in ("get_attr", "call_function") and not self._is_misplaced(node):
                self._value_of(node)

    def _is_misplaced(self, node: Node) -> bool:
        """Export asserts a symbol's bounds where it arises. A body has checks of its own."""
        return self.outer is not None and node.target is torch.ops.aten._assert_scalar.default

    def _value_of(self, node: Node) -> Any:
        if node not in self.values:
            scope = self.outer
            while scope and node not in scope.values:
                scope = scope.outer
            # PyTorch puts a size or a view where it is first needed, which may be in another body.
            self.values[node] = _copied(scope.values[node]) if scope else self._converted(node)
        return self.values[node]

    def _converted(self, node: Node) -> Any:
        if node.op == "get_attr":
            held = attrgetter(str(node.target))(self.module)
            is_body = isinstance(held, GraphModule)
            return partial(interpret, held) if is_body else weight_of(held, node.name)
        if node.target in markers.OPENING:
            raise UnsupportedError("a value is used outside the loop or branch that made it")
        if _overwrites(node):  # What was there before may be out of reach, in another body.
            return self.read(node.args[1])
        converter = converter_of(node)
        assert converter, "an operator with no converter was not refused"
        with originating(module_path(node) or node.name), converting(node):
            return _checked(converter(node, self.read), node.meta.get("val"))

    def _region(self, start: Node, pending: Iterator[Node]) -> None:
        bodies, end = [], start
        while end.target not in markers.CLOSING:
            nodes = list(_up_to_marker(pending))
            bodies.append(partial(self._body, end, nodes))
            end = nodes[-1]
        with originating(module_path(start) or start.name):
            convert = CONVERTERS[start.target].function
            self.values[end] = convert(*self.read(start.args), bodies=bodies, node=start)

    def _body(self, start: Node, nodes: list[Node], token: Any) -> Any:
        scope = _Scope(self.module, {start: token}, self)
        scope.run(nodes[:-1])
        # PyTorch measures a size once, even one of the inputs' that it first meets in a body.
        for node, size in scope.values.items():
            is_outer = isinstance(size, int | Expr) and not is_open(node.meta.get("val"))
            if node.target is torch.ops.aten.sym_size.int and is_outer:
                self.values.setdefault(node, size)
        return scope.read(nodes[-1].args[1])


def _up_to_marker(nodes: Iterator[Node]) -> Iterator[Node]:
    """The nodes of a body, and the marker that ends it."""
    depth = 0
    for node in nodes:
        yield node
        if not depth and node.target in (*markers.CLOSING, markers.otherwise):
            return
        depth += (node.target in markers.OPENING) - (node.target in markers.CLOSING)
    raise UnsupportedError("a loop or a branch is cut in two by a change of PyTorch's modes")


def _overwrites(node: Node) -> bool:
    is_copy = node.target is torch.ops.aten.copy.default
    return is_copy and getattr(node.args[1], "target", None) in (markers.contents, markers.saved)


def _copied(x: Any) -> Any:
    """A body measures numbers for itself: a size that it defines does not exist outside it."""
    if isinstance(x, Number):
        return replace(x, derive=None)
    return list(map(_copied, x)) if isinstance(x, list) else x


def weight_of(tensor: torch.Tensor, name: str) -> Value | Complex:
    if tensor.is_complex():
        return Complex(constant_of(tensor.real, name), constant_of(tensor.imag, name))
    return constant_of(tensor, name)


def constant_of(tensor: torch.Tensor, name: str) -> Value:
    """A weight, in the tensor's own memory if that is dense and on the CPU."""
    name_of(tensor.dtype, repr(name))
    if tensor.is_meta:
        raise ModelError(f"{name!r} is on the meta device, and has no values")
    return ops.constant(dense(tensor), names=[name])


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
    return ops.with_shape(result, tuple(b if isinstance(b, int) else a for a, b in pairs))
