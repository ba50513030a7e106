"""An ONNX model as a source of programs: one for all calls if it can be, else one for each kind."""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from roulade_runtime.signature import Signature

from ... import ops
from ...errors import InputError, UnsupportedError
from ...ir import Graph, Program, Size, Symbol, Value, building, originating
from ...ir import sizes as sz
from ..source import Call, check_names, guess_size, with_time
from . import inputs as declared
from .assumptions import Assumptions, Attempt, loosest
from .converters.branches import refuse_if
from .files import check_complete, read_model
from .importer import Scope
from .inputs import Axis
from .partial_evaluation import CallNeeded, PartialEvaluator, evaluating
from .registry import Item
from .rules import state_rules
from .state import Binding, Bound, result_of
from .support import Support, opsets_of


@dataclass(eq=False)
class Variant:
    """What a program takes for granted about its calls."""

    positional: list[str]
    ranks: dict[str, int | None]  # Of the inputs that are fed. None where the model declares it.
    held: dict[str, np.ndarray] = field(default_factory=dict)  # Inputs that are shapes or axes.
    pinned: dict[Axis, int] = field(default_factory=dict)
    decisions: dict[Size, int] = field(default_factory=dict)
    assumed: Assumptions = field(default_factory=lambda: Assumptions.none(()))
    needed: Assumptions = field(default_factory=lambda: Assumptions.none(()))  # By the operators.
    follows: dict[Symbol, Symbol] = field(default_factory=dict)  # See `Program`.
    program: Program | None = None  # Kept from finding the variant until it is asked for.

    @property
    def is_narrow(self) -> bool:
        """Whether it leaves calls with these inputs to other variants."""
        return bool(self.held or self.pinned or self.decisions) or self.assumed != self.needed

    def takes(self, extents: Mapping[Axis, int]) -> bool:
        """A call that no program could serve counts too: the library says what is wrong with it."""
        if any(extents[axis] != extent for axis, extent in self.pinned.items()):
            return False
        if not self.assumed.admits(extents) and self.needed.admits(extents):
            return False
        values = {symbol: extents[axis] for axis, symbol in self.assumed.symbols.items()}
        return all(sz.evaluate(size, values) == value for size, value in self.decisions.items())


class OnnxSource:
    def __init__(
        self,
        model: ModelProto | Path,
        example: Call | None,
        sizes: dict[str, int],
        shapes: Mapping[str, Any] | None,
        constants: Mapping[str, Any] | None,
        stream: str | None = None,
        state: Mapping[str, str] | None = None,
        shared: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(stream, str | None):
            raise InputError(f"for an ONNX model, stream= is a dimension's name, got {stream!r}")
        self._stream = stream
        self.model = read_model(model) if isinstance(model, Path) else model
        check_complete(self.model)
        self._support = Support(self.model)
        self._support.check()
        original = declared.declared_inputs(self.model.graph)
        inputs = declared.reshaped(original, {} if shapes is None else shapes)
        constants = {} if constants is None else constants
        check_names("constants", constants, "inputs", inputs)
        self._constants = {name: inputs[name].array(value) for name, value in constants.items()}
        extents = declared.extents_in(inputs, self._constants)
        self._constant_sizes = {axis.name: n for axis, n in reversed(extents.items())}
        inputs = {name: x for name, x in inputs.items() if name not in constants}
        self._state = Binding(inputs, [x.name for x in self.model.graph.output], state, shared)
        self._inputs = {name: x for name, x in inputs.items() if name not in self._state.inputs}
        self._example, self._sizes = example, sizes
        self._check_sizes([n for x in (inputs, original) for n in declared.size_names(x.values())])
        self._variants: list[Variant] = []
        self._weights: dict[str, Item] = {}  # The initializers, which all imports share.
        self._latest: tuple[object, Variant | None] = None, None  # By a call's shapes.
        self._lock = threading.Lock()
        self.missing: str | None = None
        self.varies = True
        try:
            first = self._find(None)
        except CallNeeded as needed:
            self.missing = f"example inputs, or {needed}"
            return
        is_open = any(x.has_default or x.dims is None for x in self._inputs.values())
        self.varies = is_open or first.is_narrow

    @property
    def state(self) -> dict[str, Bound]:
        return self._state.bound(self._constant_sizes)

    def variant(self, call: Call | None) -> Hashable:
        shapes, (latest, known) = call and _shapes_of(call), self._latest
        if shapes and shapes == latest:
            return known  # A stream's calls are short, and all alike.
        with self._lock:
            variant = None if call is None and self.missing else self._find(call)
        if variant and not variant.held:
            self._latest = shapes, variant
        return variant

    def convert(self, call: Call | None) -> Program:
        if call is None and self.missing:
            raise InputError(f"compiling the model needs {self.missing}")
        with self._lock:
            variant = self._find(call)
            program, variant.program = variant.program, None
            if program is None:
                extents = declared.extents_in(self._inputs, self._feeds(call) or {})
                program = self._import(variant, extents, variant.assumed).program
            self._weights.clear()
            return with_time(replace(program, follows=variant.follows), self._stream)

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

    def _find(self, call: Call | None) -> Variant:
        """The first variant that serves a call. Finding out what a new one needs imports it."""
        feeds = self._feeds(call)
        extents = declared.extents_in(self._inputs, feeds or {})
        variant = Variant(
            declared.positional_names(self._inputs, call or self._example), self._ranks(feeds)
        )
        for known in self._variants:
            alike = (known.positional, known.ranks) == (variant.positional, variant.ranks)
            if alike and (feeds is None or self._serves(known, feeds, extents)):
                return known
        while variant.program is None:
            try:
                self._assume(variant, extents)
            except CallNeeded as needed:
                if feeds is None:
                    raise
                variant.held |= {n: self._inputs[n].array(feeds[n]) for n in needed.inputs}
                symbols = variant.assumed.symbols.items()
                variant.pinned |= {
                    axis: extents[axis] for axis, s in symbols if s in needed.symbols
                }
        self._variants.append(variant)
        return variant

    def _assume(self, variant: Variant, extents: Mapping[Axis, int]) -> None:
        """Gives a variant its program, and what that assumes of the symbolic axes."""
        ranks = {
            name: rank or 0 for name, rank in variant.ranks.items() if name not in variant.held
        }
        axes = (axis for name, rank in ranks.items() for axis in self._inputs[name].axes(rank))
        free = [a for a in axes if a not in variant.pinned and a.name not in self._constant_sizes]
        strict = Assumptions.strictest(free, extents)
        while self._state.is_open and self._state.learn(
            self._import(variant, extents, strict).program
        ):
            pass
        if self._stream is None:
            attempt, tied, variant.needed = loosest(partial(self._import, variant, extents), strict)
        else:  # A stream has one length, and the offline model sees it whole.
            attempt, tied, variant.needed = self._import(variant, extents, strict), strict, strict
        _check_call(attempt.assumed, extents)
        self._state.check_start(attempt.program)
        variant.assumed, variant.decisions = attempt.assumed, attempt.decisions
        symbols = attempt.assumed.symbols
        pairs = ((symbols[axis], symbols[leader]) for axis, leader in tied.leaders.items())
        variant.follows = {symbol: first for symbol, first in pairs if symbol != first}
        variant.program = attempt.program
        if extents and not variant.takes(extents):
            empty = next(a for a in free if a in attempt.assumed.filled and not extents[a])
            raise InputError(
                f"the size {empty.name!r} is 0 in the input {empty.input!r}, "
                "which an operator does not allow"
            )

    def _ranks(self, feeds: Mapping[str, Any] | None) -> dict[str, int | None]:
        ranks: dict[str, int | None] = {}
        for name, x in self._inputs.items():
            if x.has_default and name not in (feeds or {}):
                continue
            if x.dims is None and feeds is None:
                raise CallNeeded(shapes=[name])
            ranks[name] = len(np.shape((feeds or {})[name])) if x.dims is None else None
        return ranks

    def _serves(self, variant: Variant, feeds: Mapping[str, Any], extents: dict[Axis, int]) -> bool:
        held = variant.held.items()
        same = all(np.array_equal(x, self._inputs[name].array(feeds[name])) for name, x in held)
        return same and variant.takes(extents)

    def _import(
        self, variant: Variant, extents: Mapping[Axis, int], assumed: Assumptions
    ) -> Attempt:
        variant.assumed = assumed  # A `CallNeeded` speaks of its symbols.
        values = {name: self._input(variant, name) for name in variant.ranks}
        graph = Graph(list(values.values()))
        axes = {assumed.symbols[leader]: leader for leader in assumed.leaders.values()}
        evaluator = PartialEvaluator(
            {value: name for name, value in values.items()},
            {symbol: extents.get(axis) for symbol, axis in axes.items()},
        )
        given = {name: ops.constant(x) for name, x in (self._constants | variant.held).items()}
        state = self._state.values(values, self._constant_sizes)
        given |= state
        with building(graph), evaluating(evaluator):
            for name in variant.held:
                _insist(name, values[name], variant.held[name])
            scope = Scope(self._support, opsets_of(self.model.opset_import))
            results = scope.convert_graph(self.model.graph, self._weights | values | given)
        stored = (x.name for x in self.model.graph.initializer if x.name not in values | state)
        self._weights = {name: scope.values[name] for name in stored}
        names = [entry.name for entry in self.model.graph.output]
        for name, result in zip(names, results, strict=True):
            if not isinstance(result, Value):
                raise UnsupportedError(f"the output {name!r} is not a tensor")
            graph.outputs.append(result)
        state_rules(graph)
        typical = {
            symbol: self._sizes.get(symbol.name)
            or self._sizes.get(axis.name)
            or extents.get(axis)
            or guess_size(axis.name)
            for symbol, axis in axes.items()
        }
        program = Program(graph, list(values), names, _signature(variant, len(names)), typical)
        self._state.bind(program, state)
        return Attempt(assumed, program, evaluator.decisions)

    def _input(self, variant: Variant, name: str) -> Value:
        def extent(number: int, dim: int | str) -> Size:
            if isinstance(dim, int):
                return dim
            axis = Axis(name, number, dim)
            fixed = variant.pinned.get(axis, self._constant_sizes.get(dim))
            return variant.assumed.symbols[axis].size if fixed is None else fixed

        x = self._inputs[name]
        held = variant.held.get(name)
        dims = x.dims_for(variant.ranks[name] or 0) if held is None else held.shape
        return Value(tuple(extent(*dim) for dim in enumerate(dims)), x.dtype)


def _check_call(assumed: Assumptions, extents: Mapping[Axis, int]) -> None:
    """Nothing is assumed against the call at hand, unless the operators need it."""
    for axis, leader in assumed.leaders.items():
        if extents.get(axis) != extents.get(leader):
            raise InputError(
                f"the size {axis.name!r} is {extents[axis]} in the input {axis.input!r}, but "
                f"{extents[leader]} in {leader.input!r}, and an operator needs them equal"
            )


def _shapes_of(call: Call) -> list[object] | None:
    shapes = [getattr(x, "shape", None) for x in (*call.args, *call.kwargs.values())]
    return None if None in shapes else [*call.kwargs, *shapes]


def _insist(name: str, x: Value, held: np.ndarray) -> None:
    """An exported library cannot compile again, so it refuses another value."""
    if held.size:
        with originating(f"the input {name!r}"):
            message = f"the input {name!r} must be {held.tolist()}, as it was when compiling"
            refuse_if(ops.max_of(~ops.equal(x, ops.constant(held))), message)


def _signature(variant: Variant, outputs: int) -> Signature:
    places: dict[str, Any] = {name: k for k, name in enumerate(variant.ranks)}
    return Signature(places, variant.positional, result_of(outputs))
