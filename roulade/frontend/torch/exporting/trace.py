"""One call of a model, exported, and its conversion to the graph."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from roulade_runtime.signature import Signature

from .... import ops
from ....errors import UnsupportedError
from ....ir import Graph, Value, building
from ..dimensions import Dimensions, is_fixed
from ..dtypes import Complex
from ..interpreter import interpret, weight_of
from ..mutation.state import State
from ..mutation.variables import Variable
from ..nodes import WEIGHTS, tensors_of, user_path
from ..scalars import as_tensor
from .decompose import refuse_unsupported
from .guards import Guard, as_python, renamed


def axis_name(place: int, axis: int) -> str:
    return f"axis_{place}_{axis}"


@dataclass(eq=False, repr=False)
class Trace:
    """Its inputs are the arguments' tensors and then the variables. Outputs go by their places."""

    program: ExportedProgram  # Decomposed.
    signature: Signature
    input_names: list[str]  # Of the arguments' tensors.
    variables: list[Variable]
    placeholders: list[str]  # Of the inputs.
    dimensions: Dimensions
    sizes: dict[str, int]  # At which it was traced, by the dimensions' names.
    results: dict[str, int]  # The outputs that the signature nests, by name.
    after: State
    guards: list[Guard] = field(default_factory=list)
    extents: list[list[int | str]] = field(default_factory=list)  # As tracing left the inputs'.
    replaced: dict[int, int] = field(default_factory=dict)  # See `Updates`.
    changes_arguments: bool = False  # So that passing them again needs another program.

    def assume(
        self,
        guards: Sequence[Guard],
        shapes: Sequence[Sequence[Any]],
        names: Mapping[str, str] = {},
    ) -> None:
        """`shapes` are the inputs' before tracing. `names` are other texts for their axes."""
        names = dict(names)
        for place, shape in enumerate(shapes):
            for axis, extent in enumerate(shape):
                if isinstance(extent, torch.SymInt):
                    offset, term = extent.node._expr.as_coeff_Add()
                    scale, root = term.as_coeff_Mul()
                    text = axis_name(place, axis) + f" - {offset}" * (offset != 0)
                    if root.is_Symbol:
                        names.setdefault(str(root), text if scale == 1 else f"({text}) // {scale}")

        def written(extent: Any) -> int | str:
            expr = extent.node.expr if isinstance(extent, torch.SymInt) else extent
            return int(expr) if is_fixed(extent) else renamed(as_python(expr), names)

        self.extents = [[written(extent) for extent in shape] for shape in shapes]
        self.guards = [guard._replace(text=renamed(guard.text, names)) for guard in guards]
        for (place, axis), dim in self.dimensions.items():
            # PyTorch's symbols are positive: it decides `length > 0`, and leaves no guard.
            matters = place < len(self.input_names) or _is_read(self._nodes[place])
            if dim.low == 0 and self.sizes[dim.name] > 1 and matters:
                self.guards.insert(0, Guard(f"{axis_name(place, axis)} >= {dim.extent(1)}"))
            if (extent := self.extents[place][axis]) != axis_name(place, axis):
                self.guards.append(Guard(f"{axis_name(place, axis)} == {extent}"))

    @cached_property
    def _nodes(self) -> list[Node]:
        nodes = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        return [nodes[name] for name in self.placeholders]

    @cached_property
    def fakes(self) -> list[Any]:
        return [node.meta["val"] for node in self._nodes]

    @cached_property
    def result_fakes(self) -> list[Any]:
        """None for a result that is a constant number."""
        outputs = self.program.graph.output_node().args[0]
        return [getattr(outputs[k], "meta", {}).get("val") for k in self.results.values()]

    @cached_property
    def written(self) -> dict[int, int]:
        """From each argument that is written in place to the output that has its new value."""
        arguments = self.placeholders[: len(self.input_names)]
        return {
            arguments.index(str(spec.target)): place
            for place, spec in enumerate(self.program.graph_signature.output_specs)
            if spec.kind is OutputKind.USER_INPUT_MUTATION and spec.target in arguments
        }

    @cached_property
    def form(self) -> str:
        """Equal for traces whose results one library can give."""
        types = [
            (x.dtype, x.ndim) if isinstance(x, torch.Tensor) else "number"
            for x in self.result_fakes
        ]
        return repr((self.signature.result, self.signature.updates or [], types))

    @cached_property
    def caches(self) -> set[str]:
        """The sizes along which a state, or an argument but the first, is concatenated."""
        joined = {
            str(x.meta["val"].shape[node.args[1] if len(node.args) > 1 else 0])
            for node in self.program.graph.find_nodes(
                op="call_function", target=torch.ops.aten.cat.default
            )
            for x in node.all_input_nodes
            if x.meta["val"].ndim == node.meta["val"].ndim
        }
        axes = self.dimensions.items()
        first = {dim.name for (place, _), dim in axes if place == 0}
        return {
            dim.name for (k, axis), dim in axes if str(self.fakes[k].shape[axis]) in joined
        } - first

    def narrowed(self, inputs: Sequence[Value]) -> list[Value]:
        """With the extents that tracing fixed, and the state's as those of arguments they equal."""
        own = {
            axis_name(place, axis): extent
            for place, x in enumerate(inputs[: len(self.input_names)])
            for axis, extent in enumerate(x.shape)
        }
        for place, shape in enumerate(self.extents[: len(self.input_names)]):
            for axis, text in enumerate(shape):
                own.setdefault(str(text), inputs[place].shape[axis])

        def narrow(place: int, x: Value) -> Value:
            is_state = place >= len(self.input_names)
            pairs = zip(self.extents[place], x.shape, strict=True)
            shape = (
                n if isinstance(n, int) else own.get(n, m) if is_state else m for n, m in pairs
            )
            return ops.with_shape(x, tuple(shape))

        return [narrow(place, x) for place, x in enumerate(inputs)]

    def convert(self, inputs: Sequence[Value], wanted: Collection[int] = ()) -> dict[int, Value]:
        """The results, the written arguments and the `wanted` outputs."""
        program, places = self.program, {*self.results.values(), *self.written.values(), *wanted}
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        tensors = tensors_of(program)
        given: dict[str, Any] = dict(zip(self.placeholders, inputs, strict=True))
        paths = defaultdict[Hashable, set[str]](set)
        for path, tensor in tensors.items():
            paths[_place_of(tensor)].add(user_path(path))
        with self._only(places):
            refuse_unsupported(program)
            for spec in program.graph_signature.input_specs:
                name, target = spec.arg.name, str(spec.target)
                if name not in given and spec.kind in WEIGHTS and nodes[name].users:
                    given[name] = weight_of(tensors[target], user_path(target))
                    if isinstance(weight := given[name], Value):  # A tied one has several.
                        weight.names |= paths[_place_of(tensors[target])]
                given.setdefault(name, getattr(spec.arg, "value", None))
            outputs = interpret(program.graph_module, *(given[name] for name in nodes))
        if any(isinstance(outputs[place], Complex) for place in places):
            raise UnsupportedError("a result cannot be complex: return torch.view_as_real of it")
        return {place: as_tensor(outputs[place]) for place in sorted(places)}

    def graph(self, inputs: list[Value], kept: Iterable[object] = ()) -> Graph:
        """A graph of its own, to look at. It also gives those of `kept` that the call computes."""
        computed = (x.output for x in kept if isinstance(x, Variable))
        graph, places = Graph(inputs), [place for place in computed if place is not None]
        with building(graph):
            outputs = self.convert(self.narrowed(inputs), places)
        graph.outputs = [
            outputs[k] for k in (*self.results.values(), *self.written.values(), *places)
        ]
        return graph

    @contextmanager
    def _only(self, places: Collection[int]) -> Iterator[None]:
        """What a model keeps but never reads need not even be supported."""
        output = self.program.graph.output_node()
        (every,) = output.args
        output.args = (tuple(x if k in places else None for k, x in enumerate(every)),)
        try:
            yield
        finally:
            output.args = (every,)


def _is_read(node: Node) -> bool:
    """Whether it is more than passed on."""
    passing = (
        torch.ops.aten.clone.default,
        torch.ops.aten.detach.default,
        torch.ops.aten.alias.default,
    )
    return any(_is_read(x) if x.target in passing else x.op != "output" for x in node.users)


def _place_of(x: Any) -> Hashable:
    """Equal for tensors that are the same elements in memory."""
    is_plain = isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_meta
    return (x.data_ptr(), x.shape, x.stride()) if is_plain else id(x)
