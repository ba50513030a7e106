"""An ONNX model as a source of programs: one for all calls if it can be, else one for each kind."""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from ... import ops
from ...errors import InputError, UnsupportedError
from ...ir import Graph, Program, Size, Symbol, Value, building, originating
from ...ir import sizes as sz
from ...runtime.signature import Signature, Tree
from ..source import Call, check_names, guess_size
from . import inputs as declared
from .converters.branches import refuse_if
from .files import check_complete, read_model
from .importer import Scope
from .partial_evaluation import CallNeeded, PartialEvaluator, evaluating
from .support import Support, opsets_of


@dataclass(eq=False)
class Variant:
    """What a program takes for granted about its calls."""

    positional: list[str]
    ranks: dict[str, int | None]  # Of the inputs that are fed. None where the model declares it.
    held: dict[str, np.ndarray] = field(default_factory=dict)  # Inputs that are shapes or axes.
    pinned: dict[str, int] = field(default_factory=dict)
    decisions: dict[Size, int] = field(default_factory=dict)
    program: Program | None = None  # Kept from finding the variant until it is asked for.


class OnnxSource:
    def __init__(
        self,
        model: ModelProto | Path,
        example: Call | None,
        sizes: dict[str, int],
        shapes: Mapping[str, Any] | None,
        constants: Mapping[str, Any] | None,
    ) -> None:
        self._model = read_model(model) if isinstance(model, Path) else model
        check_complete(self._model)
        self._support = Support(self._model)
        self._support.check()
        original = declared.declared_inputs(self._model.graph)
        inputs = declared.reshaped(original, {} if shapes is None else shapes)
        constants = {} if constants is None else constants
        check_names("constants", constants, "inputs", inputs)
        self._constants = {name: inputs[name].array(value) for name, value in constants.items()}
        self._constant_sizes = declared.sizes_in(inputs, self._constants)
        self._inputs = {name: x for name, x in inputs.items() if name not in constants}
        self._example, self._sizes = example, sizes
        self._check_sizes(declared.size_names([*inputs.values(), *original.values()]))
        self._variants: list[Variant] = []
        self._lock = threading.Lock()
        self.missing: str | None = None
        self.varies = True
        try:
            first = self._find(None)
        except CallNeeded as needed:
            self.missing = f"example inputs, or {needed}"
            return
        is_open = any(x.has_default or x.dims is None for x in self._inputs.values())
        self.varies = is_open or bool(first.held or first.pinned or first.decisions)

    def variant(self, call: Call | None) -> Hashable:
        with self._lock:
            return None if call is None and self.missing else self._find(call)

    def convert(self, call: Call | None) -> Program:
        if call is None and self.missing:
            raise InputError(f"compiling the model needs {self.missing}")
        with self._lock:
            variant = self._find(call)
            program, variant.program = variant.program, None
            return program or self._import(variant, self._call_sizes(self._feeds(call)))

    def _check_sizes(self, names: list[str]) -> None:
        for name, value in (self._feeds(None) or {}).items():
            names += map(str, self._inputs[name].dims or ())
            if self._inputs[name].dims is None:
                names += map(str, self._inputs[name].dims_for(len(declared.shape_of(name, value))))
        known = [name for name in dict.fromkeys(names) if not name.isdigit()]
        check_names("sizes", self._sizes, "symbolic sizes", known)

    def _feeds(self, call: Call | None) -> dict[str, Any] | None:
        call = call or self._example
        return None if call is None else declared.feeds_of(self._inputs, call)

    def _call_sizes(self, feeds: Mapping[str, Any] | None) -> dict[str, int]:
        return declared.sizes_in(self._inputs, feeds or {})

    def _find(self, call: Call | None) -> Variant:
        """The first variant that serves a call. Finding out what a new one needs imports it."""
        feeds = self._feeds(call)
        sizes = self._call_sizes(feeds)
        variant = Variant(
            declared.positional_names(self._inputs, call or self._example), self._ranks(feeds)
        )
        for known in self._variants:
            alike = (known.positional, known.ranks) == (variant.positional, variant.ranks)
            if alike and self._serves(known, feeds or {}, sizes):
                return known
        while variant.program is None:
            try:
                variant.program = self._import(variant, sizes)
            except CallNeeded as needed:
                if feeds is None:
                    raise
                variant.held |= {n: self._inputs[n].array(feeds[n]) for n in needed.inputs}
                variant.pinned |= {symbol.name: sizes[symbol.name] for symbol in needed.symbols}
        self._variants.append(variant)
        return variant

    def _ranks(self, feeds: Mapping[str, Any] | None) -> dict[str, int | None]:
        ranks: dict[str, int | None] = {}
        for name, x in self._inputs.items():
            if x.has_default and name not in (feeds or {}):
                continue
            if x.dims is None and feeds is None:
                raise CallNeeded(shapes=[name])
            ranks[name] = len(np.shape((feeds or {})[name])) if x.dims is None else None
        return ranks

    def _serves(self, variant: Variant, feeds: Mapping[str, Any], sizes: dict[str, int]) -> bool:
        def holds(size: Size, value: int) -> bool:
            return sz.evaluate(size, {s: sizes[s.name] for s in sz.symbols(size)}) == value

        return (
            all(np.array_equal(x, self._inputs[n].array(feeds[n])) for n, x in variant.held.items())
            and all(sizes[name] == value for name, value in variant.pinned.items())
            and all(holds(size, value) for size, value in variant.decisions.items())
        )

    def _import(self, variant: Variant, sizes: Mapping[str, int]) -> Program:
        fixed = self._constant_sizes | variant.pinned
        symbols: dict[str, Symbol] = {}

        def extent(dim: int | str) -> Size:
            if isinstance(dim, int) or dim in fixed:
                return dim if isinstance(dim, int) else fixed[dim]
            # A size is at least 1, which lets more be proven, unless the example has it empty.
            return symbols.setdefault(dim, Symbol(dim, min(sizes.get(dim, 1), 1))).size

        values = {}
        for name, rank in variant.ranks.items():
            x = self._inputs[name]
            dims = variant.held[name].shape if name in variant.held else x.dims_for(rank or 0)
            values[name] = Value(tuple(map(extent, dims)), x.dtype)
        graph = Graph(list(values.values()))
        evaluator = PartialEvaluator(
            {value: name for name, value in values.items()},
            {symbol: sizes.get(name) for name, symbol in symbols.items()},
        )
        given = {name: ops.constant(x) for name, x in (self._constants | variant.held).items()}
        with building(graph), evaluating(evaluator):
            for name in variant.held:
                _insist(name, values[name], variant.held[name])
            scope = Scope(self._support, opsets_of(self._model.opset_import))
            results = scope.convert_graph(self._model.graph, values | given)
        names = [entry.name for entry in self._model.graph.output]
        for name, result in zip(names, results, strict=True):
            if not isinstance(result, Value):
                raise UnsupportedError(f"the output {name!r} is not a tensor")
            graph.outputs.append(result)
        variant.decisions = evaluator.decisions
        typical = {
            symbol: int(self._sizes.get(name) or sizes.get(name) or guess_size(name))
            for name, symbol in symbols.items()
        }
        return Program(graph, list(values), names, _signature(variant, len(names)), typical)


def _insist(name: str, x: Value, held: np.ndarray) -> None:
    """An exported library cannot compile again, so it refuses another value."""
    if held.size:
        with originating(f"the input {name!r}"):
            message = f"the input {name!r} must be {held.tolist()}, as it was when compiling"
            refuse_if(ops.max_of(~ops.equal(x, ops.constant(held))), message)


def _signature(variant: Variant, outputs: int) -> Signature:
    result: Tree = 0 if outputs == 1 else {"kind": "tuple", "items": list(range(outputs))}
    return Signature({name: k for k, name in enumerate(variant.ranks)}, variant.positional, result)
