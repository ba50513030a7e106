"""Builds the `Program` of a captured model: its sizes, inputs, weights, state and outputs."""

from collections.abc import Mapping
from typing import Any

from torch.export.graph_signature import InputKind, OutputKind

from ... import ops
from ...errors import InputError, ModelError, UnsupportedError
from ...ir import Expr, Graph, Program, Size, Symbol, Value, building
from ..source import check_names
from .capture import Captured
from .dimensions import limit
from .dtypes import Complex, name_of
from .guards import as_python, require_guard
from .interpreter import constant_of, interpret, weight_of, with_shape
from .nodes import user_path
from .scalars import as_tensor

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def build_program(captured: Captured, typical: Mapping[str, int]) -> Program:
    exported, graph = captured.program, Graph()
    specs = exported.graph_signature
    _refuse_written_inputs(captured)
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    tensors = {**exported.state_dict, **exported.constants}
    written = [str(spec.target) for spec in specs.output_specs if spec.kind in _STATE]
    first = [constant_of(tensors[name], user_path(name)) for name in written]
    state = {name: Value(*value.type) for name, value in zip(written, first, strict=True)}
    with building(graph):
        inputs = _Inputs(captured, [nodes[name].meta["val"] for name in captured.inputs.values()])
        given: dict[str, Any] = dict(zip(captured.inputs.values(), inputs.values, strict=True))
        for spec in specs.input_specs:
            name, target = spec.arg.name, str(spec.target)
            if target in state:
                given[name] = state[target]
            elif spec.kind in _WEIGHTS and nodes[name].users:
                given[name] = weight_of(tensors[target], user_path(target))
            elif name not in given:
                given[name] = getattr(spec.arg, "value", None)
        results = interpret(exported.graph_module, *(given[name] for name in nodes))
        pairs = list(zip(specs.output_specs, results, strict=True))
        returned = [value for spec, value in pairs if spec.kind is OutputKind.USER_OUTPUT]
        after = [value for spec, value in pairs if spec.kind in _STATE]
        if any(isinstance(value, Complex) for value in returned):
            raise UnsupportedError("a result cannot be complex: return torch.view_as_real of it")
        graph.inputs = [*inputs.values, *state.values()]
        graph.outputs = [as_tensor(returned[place]) for place in captured.outputs.values()]
        graph.outputs += map(_next_state, after, state.values())
    return Program(
        graph,
        list(captured.inputs),
        list(captured.outputs),
        captured.signature,
        _typical_sizes(inputs.typical, typical),
        [value.data.copy() for value in first if value.data is not None],
    )


class _Inputs:
    """The inputs, with the user's names for their sizes. Emits the rules that sizes must follow."""

    def __init__(self, captured: Captured, fakes: list[Any]) -> None:
        self.captured = captured
        self.symbols: dict[str, Symbol] = {}
        self.typical: dict[Symbol, int] = {}
        self.known: dict[str, Size] = {}  # By the text for it in a guard.
        traced = {(k, axis): n for k, x in enumerate(fakes) for axis, n in enumerate(x.shape)}
        named = [key for key, dim in captured.dimensions.items() if dim.named]
        extents = {key: self._extent(key, traced[key]) for key in dict.fromkeys([*named, *traced])}
        self.values = [
            Value(tuple(extents[k, axis] for axis in range(x.ndim)), name_of(x.dtype, repr(name)))
            for k, (name, x) in enumerate(zip(captured.inputs, fakes, strict=True))
        ]
        for alias, place in captured.aliases.items():
            for axis, extent in enumerate(self.values[place].shape):
                self.known[f"{alias}.size()[{axis}]"] = extent
        equalities = []
        for key, extent in extents.items():
            if isinstance(extent, Expr):
                self.known[own := f"axis_{key[0]}_{key[1]}"] = extent
                equalities.append(f"{own} == {as_python(traced[key].node.expr)}")
        for guard in [*equalities, *captured.guards]:
            require_guard(guard, self.known)

    def _extent(self, key: tuple[int, int], traced: Any) -> Size:
        dim = self.captured.dimensions.get(key)
        if dim is None or isinstance(traced, int) or traced.node.expr.is_number:
            return self._fixed(key, int(traced))
        offset, term = traced.node.expr.as_coeff_Add()
        scale, root = term.as_coeff_Mul()
        if not dim.named and root.is_Symbol and str(root) in self.known:
            extent = int(scale) * self.known[str(root)] + int(offset)
        else:
            if dim.name not in self.symbols:
                # Bounds that tracing found let slices and tables be simplified.
                high = limit(traced.node.shape_env.bound_sympy(traced.node.expr).upper)
                highs = [n for n in (dim.high, high and dim.solve(high)) if n is not None]
                symbol = self.symbols[dim.name] = Symbol(
                    dim.name, dim.low, min(highs, default=None)
                )
                self.typical[symbol] = dim.solve(self.captured.example_shapes[key[0]][key[1]])
            extent = dim.extent(self.symbols[dim.name].size)
        if root.is_Symbol:
            self.known.setdefault(str(root), (extent - int(offset)) // int(scale))
        return extent

    def _fixed(self, key: tuple[int, int], extent: int) -> int:
        dim = self.captured.dimensions.get(key)
        if dim and not dim.optional:
            raise ModelError(
                f"axis {key[1]} of {list(self.captured.inputs)[key[0]]!r} is the dynamic size "
                f"{dim.name}, but the model fixes it to {extent}, as len(), a Python loop over "
                "the axis or a weight of that size does: use .shape or scan, or leave the axis "
                "out of dynamic_shapes"
            )
        return extent


def _typical_sizes(found: dict[Symbol, int], given: Mapping[str, int]) -> dict[Symbol, int]:
    symbols = {symbol.name: symbol for symbol in found}
    check_names("sizes", given, "symbolic sizes", symbols)
    for name, size in given.items():
        low, high = symbols[name].interval
        if not low <= size <= high:
            raise InputError(f"sizes= gives {name} = {size}, but it must be from {low} to {high}")
    return {symbol: given.get(symbol.name, size) for symbol, size in found.items()}


def _next_state(value: Value, state: Value) -> Value:
    if value.rank != state.rank:
        value = ops.broadcast_to(value, state.shape)
    return ops.cast(with_shape(value, state.shape), state.dtype)


def _refuse_written_inputs(captured: Captured) -> None:
    written = set(captured.program.graph_signature.user_inputs_to_mutate.values())
    if names := [name for name, placeholder in captured.inputs.items() if placeholder in written]:
        raise UnsupportedError(
            f"the model writes to its input {', '.join(map(repr, names))}, and a compiled model "
            "never changes its arguments: clone it first, and return the result or keep it in a "
            "buffer"
        )
