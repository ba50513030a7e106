"""`state=`: an output that feeds an input at the next call, and stays in the library.

An axis of such an input is fixed, or has the name of an axis that calls give, as a batch does, or
is its own. The state starts as zeros, and empty along an axis of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from roulade_runtime.signature import Tree

from ... import ops
from ...errors import InputError, within
from ...ir import Expr, Graph, Program, Require, Shape, Size, Symbol, Value, building
from ...ir import sizes as sz
from ..source import check_names
from .inputs import Input


class Bound(NamedTuple):
    """A tensor of the state, as another engine needs to know it. It is stored as JSON."""

    output: str | None  # None if another method writes it.
    # Its first extents: a number, or an input's name and axis. None if the model does not read it.
    shape: list[Any] | None


class Binding:
    """`own` must all be in the model. Of `shared`, it may have the input, the output or neither."""

    def __init__(
        self, inputs: Mapping[str, Input], outputs: Sequence[str], own: Any, shared: Any
    ) -> None:
        own, shared = ({} if pairs is None else _checked(pairs) for pairs in (own, shared))
        check_names("state", own, "inputs", inputs)
        check_names("state", dict.fromkeys(own.values()), "outputs", outputs)
        pairs = {**shared, **own}
        self.inputs = {name: x for name, x in inputs.items() if name in pairs}
        self.outputs = {name: output for name, output in pairs.items() if output in outputs}
        self._fed = [x for name, x in inputs.items() if name not in pairs]
        for name in (name for name, x in self.inputs.items() if x.dims is None):
            raise InputError(f"the state {name!r} has no declared shape: give it one with shapes=")

    @property
    def is_open(self) -> bool:
        """Whether the state has an axis of its own."""
        given = self._given([x.name for x in self._fed])
        return any(axis.name not in given for x in self.inputs.values() for axis in x.axes(0))

    def values(self, fed: Mapping[str, Value], fixed: Mapping[str, int]) -> dict[str, Value]:
        """`fed` are the other inputs, and `fixed` the sizes that constants have settled."""
        sizes: dict[int | str, Size] = {
            dim: fed[name].shape[axis] for dim, (name, axis) in self._given(fed).items()
        }

        def extent(dim: int | str) -> Size:
            if isinstance(dim, int):
                return dim
            return fixed[dim] if dim in fixed else sizes.setdefault(dim, Symbol(dim, 0).size)

        shapes = {name: tuple(map(extent, x.dims or ())) for name, x in self.inputs.items()}
        return {name: Value(shape, self.inputs[name].dtype) for name, shape in shapes.items()}

    def bind(self, program: Program, values: Mapping[str, Value]) -> None:
        """Makes state of the `values`, which the graph reads, and of the outputs that feed them."""
        graph = program.graph
        results = dict(zip(program.output_names, graph.outputs, strict=True))
        leaving = {self.outputs[name] for name in values if name in self.outputs}
        _keep_outputs(program, [name for name in results if name not in leaving])
        extents: dict[Size, Size] = {symbol.size: symbol.size for symbol in program.sizes}
        with building(graph):
            for name, x in values.items():
                after = results[self.outputs[name]] if name in self.outputs else x
                _add_state(program, name, x, _fitted(name, x, after, extents))

    def learn(self, program: Program) -> bool:
        """Names each axis that operators need to equal a given one. Gives whether there was any."""
        graph = program.graph
        fed = dict(zip(program.input_names, graph.inputs, strict=False))
        given = {fed[name].shape[axis]: dim for dim, (name, axis) in self._given(fed).items()}
        own = sz.symbols(*(n for x in program.state_inputs for n in x.shape)) - program.sizes.keys()
        guards = {node.op.guard for node in graph.walk() if isinstance(node.op, Require)}
        equations = [guard for guard in guards if -guard in guards]
        renamed: dict[int | str, int | str] = {}
        for symbol in sorted(own, key=str):
            for other in sorted((symbol.size - guard for guard in equations), key=str):
                if other in given or isinstance(other, int):
                    renamed.setdefault(
                        symbol.name, other if isinstance(other, int) else given[other]
                    )
        for name, x in self.inputs.items():
            self.inputs[name] = replace(x, dims=tuple(renamed.get(d, d) for d in x.dims or ()))
        return bool(renamed)

    def check_start(self, program: Program) -> None:
        """An axis of the state's own starts empty, which the model must allow, and then fill."""
        guards = [node.op.guard for node in program.graph.nodes if isinstance(node.op, Require)]
        state = zip(program.state_names, program.state_inputs, program.state_outputs, strict=True)
        for name, x, after in state if self.outputs else ():
            for extent, following in zip(x.shape, after.shape, strict=True):
                for symbol in sz.symbols(extent) - program.sizes.keys() if x is not after else ():
                    empty = {symbol: 0}
                    is_refused = any(sz.at_most(sz.substitute(g, empty), -1) for g in guards)
                    if is_refused or sz.substitute(following, empty) == 0:
                        raise InputError(
                            f"the state {name!r} cannot start empty, and nothing gives its size "
                            f"{symbol.name!r}: with shapes=, give it a number, or the name of "
                            "another input's axis"
                        )

    def bound(self, fixed: Mapping[str, int]) -> dict[str, Bound]:
        given = self._given([x.name for x in self._fed if not x.has_default])

        def first(dim: int | str) -> Any:
            return dim if isinstance(dim, int) else fixed.get(dim, given.get(dim, 0))

        shapes = {name: list(map(first, x.dims or ())) for name, x in self.inputs.items()}
        names = {**self.inputs, **self.outputs}
        return {name: Bound(self.outputs.get(name), shapes.get(name)) for name in names}

    def _given(self, fed: Iterable[str]) -> dict[str, tuple[str, int]]:
        """The first axis of each name, among the inputs that calls give."""
        axes = [axis for x in self._fed if x.name in fed for axis in x.axes(0)]
        return {axis.name: (axis.input, axis.number) for axis in reversed(axes)}


def share_state(programs: Sequence[Program], pairs: Any) -> None:
    """Has a method write the state that only others read, as an encoder does for a decoder."""
    readers = {
        name: x
        for program in programs
        for name, x in zip(program.state_names, program.state_inputs, strict=True)
    }
    check_names("state", _checked(pairs), "ONNX inputs", readers)
    written = set[str]()
    for program in programs:
        graph = program.graph
        own = zip(program.state_names, program.state_inputs, program.state_outputs, strict=True)
        written |= {name for name, x, after in own if after is not x}
        results = dict(zip(program.output_names, graph.outputs, strict=False))
        new = {name: y for name, y in pairs.items() if y in results}
        _keep_outputs(program, [name for name in results if name not in new.values()])
        with building(graph):
            for name, output in new.items():
                shape = (
                    n if isinstance(n, int) else Symbol(f"{name}_dim{axis}", 0).size
                    for axis, n in enumerate(readers[name].shape)
                )
                x = Value(tuple(shape), readers[name].dtype)
                _add_state(program, name, x, _fitted(name, x, results[output], {}))
        written |= new.keys()
    if lacking := [output for name, output in pairs.items() if name not in written]:
        raise InputError(f"state= names the outputs {lacking}, which no method has")


def first_values(
    state: Mapping[str, Bound], inputs: Mapping[str, Input], feeds: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    return {
        name: np.zeros(
            [n if isinstance(n, int) else feeds[n[0]].shape[n[1]] for n in shape],
            inputs[name].dtype,
        )
        for name, (_, shape) in state.items()
        if shape is not None
    }


def _checked(pairs: Any) -> Mapping[str, str]:
    if not isinstance(pairs, Mapping) or not all(
        isinstance(name, str) for pair in pairs.items() for name in pair
    ):
        raise InputError(f"state= must be a dict from inputs' names to outputs', got {pairs!r}")
    for name in (name for name in pairs if name.startswith(("#", "<random>"))):
        raise InputError(f"the state cannot be named {name!r}: rename that input")
    return pairs


def _fitted(name: str, x: Value, after: Value, extents: dict[Size, Size]) -> Value:
    """In the type of `x`. Axes of one name stay equal: `extents` has what each comes to."""
    wrong = f"the state {name!r} is {x.type}, but the output that feeds it is {after.type}"
    pairs = list(zip(x.shape, after.shape, strict=False))
    shape: Shape = tuple(extents.setdefault(n, m) if isinstance(n, Expr) else n for n, m in pairs)
    clashes = (isinstance(n - m, int) and n != m for n, m in zip(shape, after.shape, strict=False))
    if (x.dtype, x.rank) != (after.dtype, after.rank) or any(clashes):
        raise InputError(wrong)
    with within("state="):
        return ops.with_shape(after, shape, wrong)


def _add_state(program: Program, name: str, x: Value, after: Value) -> None:
    program.graph.inputs.append(x)
    program.graph.outputs.append(after)
    program.state.append(np.zeros([n if isinstance(n, int) else 0 for n in x.shape], x.dtype))
    program.state_names.append(name)


def _keep_outputs(program: Program, names: list[str]) -> None:
    graph: Graph = program.graph
    if names != program.output_names:
        results = dict(zip(program.output_names, graph.outputs, strict=False))
        graph.outputs[: len(program.output_names)] = [results[name] for name in names]
        program.output_names, program.signature.result = names, result_of(len(names))


def result_of(outputs: int) -> Tree:
    return 0 if outputs == 1 else {"kind": "tuple", "items": list(range(outputs))}
