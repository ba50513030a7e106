"""Bare tensor expressions as a model."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from tvm import te, tirx

from roulade_runtime.inputs import as_array
from roulade_runtime.signature import Signature, Tree

from ... import ops
from ...errors import InputError, ModelError
from ...ir import Expr, Graph, Program, Size, Symbol, Value, building, originating
from ...ir import sizes as sz
from ..source import Call, check_names, guess_size
from .parsing import Parser, dtype_of, key_of
from .tensors import Expressions, describe, variables_in


class TeModel:
    """What `from_te` gives."""

    def __init__(self, inputs: Any, outputs: Any) -> None:
        self.is_single = not isinstance(outputs, list | tuple)
        self.inputs, self.outputs = _listed(inputs, "inputs"), _listed(outputs, "outputs")
        for k, x in enumerate(self.inputs):
            is_placeholder = isinstance(x, te.Tensor) and isinstance(x.op, te.PlaceholderOp)
            if not is_placeholder and not isinstance(x, tirx.Var):
                raise ModelError(
                    f"inputs[{k}] must be a te.placeholder or a te.var, got {_show(x)}"
                )
            if key_of(x) in map(key_of, self.inputs[:k]):
                raise ModelError(f"inputs[{k}], {describe(x)}, is listed twice")
        for k, x in enumerate(self.outputs):
            if not isinstance(x, te.Tensor):
                raise ModelError(f"outputs[{k}] must be a TE tensor, got {_show(x)}")
        if not self.outputs:
            raise ModelError("outputs is empty")
        self.expressions = Expressions(self.outputs)
        tensors = [x for x in self.inputs if isinstance(x, te.Tensor)]
        self.extents = variables_in([extent for x in tensors for extent in x.shape])
        given = set(map(key_of, [*self.inputs, *self.extents]))
        self.expressions.check(given, "the outputs read what is not in inputs; add each of these")


def from_te(inputs: Any, outputs: Any) -> TeModel:
    """A model whose arguments are TE placeholders and scalar variables. See docs/te.md."""
    return TeModel(inputs, outputs)


class TeSource:
    missing: str | None = None
    varies = False

    def __init__(self, model: TeModel, example: Call | None, sizes: dict[str, int]) -> None:
        self.model, self.example, self.sizes = model, example, sizes
        self.names = _unique(x.name for x in model.inputs)
        count = len(model.outputs)
        result: Tree = 0 if model.is_single else {"kind": "tuple", "items": list(range(count))}
        self.signature = Signature({n: k for k, n in enumerate(self.names)}, self.names, result)

    def variant(self, call: Call | None) -> Hashable:
        return None

    def convert(self, call: Call | None) -> Program:
        model, graph = self.model, Graph()
        # A size that nothing is computed over, such as a count of nonzeros, may be 0.
        spanned = set(map(key_of, model.expressions.extents()))
        names = _unique(x.name for x in model.extents)
        sizes: dict[Any, Size] = {
            key_of(x): Symbol(name, int(key_of(x) in spanned)).size
            for x, name in zip(model.extents, names, strict=True)
        }
        with building(graph):
            values = {key_of(x): self._input(graph, x, sizes) for x in model.inputs}
            known = sz.symbols(*(extent for x in graph.inputs for extent in x.shape))
            if unknown := sorted(map(str, sz.symbols(*sizes.values()) - known)):
                raise ModelError(f"no input has an extent from which {unknown} alone follow")
            for x, name in zip(model.inputs, self.names, strict=True):
                if key_of(x) in sizes.keys() | spanned:
                    with originating(name):
                        size = ops.data_dim(values[key_of(x)])
                        message = f"{name} differs from the extent that it names"
                        ops.require_equal(sizes.setdefault(key_of(x), size), size, message)
            graph.outputs = model.expressions.emit(values, sizes, named=True)
        examples = self._examples(graph.inputs)
        outputs = _unique(x.name for x in model.outputs)
        typical = self._typical(sorted(known, key=str), examples)
        return Program(graph, self.names, outputs, self.signature, typical, examples=examples)

    def _input(self, graph: Graph, x: Any, sizes: dict[Any, Size]) -> Value:
        """An extent such as `n * m` gets a symbol of its own, and a check."""
        shape = tuple(map(Parser(sizes).size, x.shape)) if isinstance(x, te.Tensor) else ()
        given = tuple(n if _linear(n) else Symbol(str(n), 0).size for n in shape)
        graph.inputs.append(Value(given, dtype_of(x)))
        name = self.names[len(graph.inputs) - 1]
        for own, wanted in zip(given, shape, strict=True):
            ops.require(0, own, f"{describe(x)} has a negative extent")
            ops.require_equal(own, wanted, f"input {name!r} must have the shape {list(shape)}")
        return graph.inputs[-1] if given == shape else ops.view(graph.inputs[-1], shape, _same)

    def _examples(self, inputs: list[Value]) -> dict[Value, np.ndarray]:
        if self.example is None:
            return {}
        given = zip(self.names, inputs, self.signature.bind(*self.example), strict=True)
        return {
            x: as_array(value, {"name": name, "dtype": x.dtype, "shape": x.shape})
            for name, x, value in given
        }

    def _typical(self, symbols: list[Symbol], examples: dict[Value, Any]) -> dict[Symbol, int]:
        check_names("sizes", self.sizes, "sizes", [symbol.name for symbol in symbols])
        found: dict[Symbol, int] = {}
        for name, (x, array) in zip(self.names, examples.items(), strict=False):
            for extent, actual in zip(x.shape, array.shape, strict=False):
                for symbol in sz.symbols(extent):
                    offset = sz.evaluate(extent, {symbol: 0})
                    scale = sz.evaluate(extent, {symbol: 1}) - offset
                    found.setdefault(
                        symbol, max(int(symbol.interval[0]), (actual - offset) // scale)
                    )
            if x.rank != array.ndim or tuple(sz.evaluate(n, found) for n in x.shape) != array.shape:
                got = list(array.shape)
                raise InputError(f"input {name!r} must have the shape {list(x.shape)}, got {got}")
        return {s: self.sizes.get(s.name, found.get(s, guess_size(s.name))) for s in symbols}


def _same(*index: Size) -> tuple[Size, ...]:
    return index


def _linear(extent: Size) -> bool:
    if not isinstance(extent, Expr):
        return True
    step = sz.stride(extent, next(iter(extent.symbols)))
    return len(extent.symbols) == 1 and isinstance(step, int) and step > 0


def _listed(things: Any, what: str) -> list[Any]:
    if isinstance(things, te.Tensor | tirx.Var):
        return [things]
    if not isinstance(things, list | tuple):
        raise ModelError(f"{what} must be a list of TE tensors, got {_show(things)}")
    return list(things)


def _show(thing: Any) -> str:
    is_tensor = isinstance(thing, te.Tensor)
    return f"the computed {describe(thing)}" if is_tensor else f"a {type(thing).__name__}"


def _unique(names: Iterable[str]) -> list[str]:
    """A name that several have gets the place of each."""
    given = [str(name) or "var" for name in names]
    found: list[str] = []
    for place, name in enumerate(given):
        if given.count(name) > 1:
            while (name := f"{name}_{place}") in given or name in found:
                pass
        found.append(name)
    return found
