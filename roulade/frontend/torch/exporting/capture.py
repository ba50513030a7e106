"""Exports one call of a module or a function, from any state and at any sizes."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.export.graph_signature import OutputKind
from torch.utils._python_dispatch import _disable_current_modes

from roulade_runtime.signature import Signature

from ....errors import UnsupportedError, some, warn
from ..dimensions import Dimension, Dimensions
from ..dtypes import torch_dtype
from ..flow.following import follow
from ..mutation.arguments import Updates
from ..mutation.heap import Heap
from ..mutation.holders import Cell, Name
from ..mutation.plain import made_plain
from ..mutation.state import State
from ..mutation.storages import is_ordinary, is_real, storage_of
from ..mutation.variables import Variable, group, number_variable
from ..mutation.writes import Writes
from ..nesting import Arguments, Leaves
from ..nodes import ROOT
from ..substitutes.functions import Substitutes
from ..substitutes.quantized_layers import quantized_layers
from ..substitutes.recurrent_layers import whole_layers
from .aliasing import ambiguous_views, depends_on_strides
from .decompose import decompose
from .guards import Decisions
from .seeding import noting_seeds, refuse_seeded
from .trace import Trace
from .tracing import tracing


class Tracer:
    """The user's model is touched only during an export, and put back after each."""

    def __init__(
        self,
        model: Callable[..., Any],
        arguments: Arguments,
        dimensions: Dimensions,
        roots: dict[str, Any] | None = None,
        beside: "Tracer | None" = None,
    ) -> None:
        """Tracers of one model's methods have the same `roots`, and are `beside` the first."""
        self.model, self.arguments, self.dimensions = model, arguments, dimensions
        if roots is None:
            roots = {"self": model.__self__} if inspect.ismethod(model) else {}
            roots |= {"" if isinstance(model, nn.Module) else "model": model}
            roots |= {k: x for k, x in arguments.classes.items() if not isinstance(x, type)}
        self.roots = roots
        self._original: Heap
        self._first: Heap
        if beside is not None:
            self._original, self._first = beside._original, beside._first
            return
        with tracing("read the model"):
            self._original = Heap(self.roots)
            try:
                self._original.restore(
                    made_plain(self._original) | self._original.spare_iterators()
                )
                self._first = Heap(self.roots)
            finally:
                self._original.restore()

    def first_state(self, sizes: dict[str, int]) -> State:
        tensors = {path: x for path, x in self._first.traced.items() if isinstance(x, Tensor)}
        return State(self._first, tensors, sizes=sizes)

    def dimensions_of(self, state: State) -> Dimensions:
        """The arguments', and those of the variables after them."""
        return self.dimensions | {
            (place, axis): Dimension(variable.name_of(axis), 0, named=False, optional=True)
            for place, variable in enumerate(state.variables, len(self.arguments.tensors))
            for axis in sorted(variable.varying)
        }

    def trace(
        self, state: State, sizes: Mapping[str, int] | None = None, values: Mapping[str, Any] = {}
    ) -> Trace:
        """Without `sizes`, at those that led to `state`. `values` are put in it first, by path."""
        while True:
            own = {v.name_of(k): max(v.shape[k], 2) for v in state.variables for k in v.varying}
            call = _Call(self, state, own | state.sizes | dict(sizes or {}), values)
            with tracing("trace the model"):
                try:
                    self._first.restore()
                    program = call.export(self._first)
                except _Promoted:
                    continue
                finally:
                    self._original.restore()
            return call.finish(program)


class _Promoted(BaseException):
    """A constant has turned out to be a variable. No handler of the model's may catch this."""


@dataclass(eq=False)
class _Call:
    """Export restores a module's attributes, but does not look inside this."""

    tracer: Tracer
    state: State
    sizes: dict[str, int]
    values: Mapping[str, Any]
    decisions: Decisions = field(default_factory=Decisions)
    results: Leaves = field(default_factory=Leaves)

    def export(self, first: Heap) -> Any:
        self.first, self.dimensions = first, self.tracer.dimensions_of(self.state)
        self.sizes = {dim.name: self.sizes[dim.name] for dim in self.dimensions.values()}
        root = self.tracer.roots.get("")
        held = root if isinstance(root, nn.Module) else _held(self.tracer.model, first)
        self.flat = _Flat(self, held)
        self.weights = self.flat.weights()
        arguments = self.tracer.arguments
        pairs = zip(arguments.names, arguments.tensors, strict=True)
        types = [(list(x.shape), torch_dtype(x.dtype, repr(name))) for name, x in pairs]
        types += [(list(v.shape), v.dtype) for v in self.state.variables]
        # With named Dims, export refuses any rule about sizes that it cannot prove. With these it
        # records the rule. It would take a size of 0 or 1 for any other, so that is fixed.
        hints: list[dict[int, Any]] = [{} for _ in types]
        for (place, axis), dim in self.dimensions.items():
            types[place][0][axis] = dim.extent(self.sizes[dim.name])
            if self.sizes[dim.name] > 1:
                high = None if dim.high is None else dim.extent(dim.high)
                hints[place][axis] = Dim.AUTO(min=max(dim.extent(max(dim.low, 1)), 0), max=high)
        examples = tuple(torch.empty(shape, dtype=dtype) for shape, dtype in types)
        spec = (tuple(hints),) if any(hints) else None
        with whole_layers(), quantized_layers(), Substitutes(), noting_seeds() as self.seeds:
            return torch.export.export(self.flat, examples, dynamic_shapes=spec, strict=False)

    def run(self, *inputs: Tensor) -> tuple[Any, ...]:
        """Gives the results, and then the variables that the call leaves."""
        state, count = self.state, len(self.tracer.arguments.tensors)
        self.shapes = [tuple(x.shape) for x in inputs]
        lifted = dict(zip(self.weights, self.flat.weights(), strict=True))
        self.installed: dict[int, tuple[Variable, Tensor]] = {}  # By storage.
        held = {path: lifted.get(x, x) for path, x in state.constants.items()}
        for variable, placeholder in zip(state.variables, inputs[count:], strict=True):
            whole, members = variable.install(placeholder)
            held |= members
            if whole is not None:
                self.installed[storage_of(whole)] = variable, whole
        stale = {storage_of(v.data) for v in state.variables if v.data is not None}
        stale -= {storage_of(x) for x in state.constants.values() if is_ordinary(x)}
        self.writes = Writes(lifted, inputs[:count], stale, state.heap.arrays)
        state.heap.restore(held | state.heap.spare_iterators() | dict(self.values))
        try:
            self._call_model(inputs[:count], lifted)
            heap = Heap(self.tracer.roots)
        except Exception:
            self._promote({})  # Writes that were ignored may have led it astray.
            raise
        finally:  # Export looks for its fakes where it put them.
            self.first.restore({p: lifted[x] for p, x in self.first.traced.items() if x in lifted})
        real = {id(fake): x for x, fake in lifted.items()}
        after = {path: real.get(id(x), x) for path, x in heap.traced.items()}
        self._promote(after)
        self._refuse_lost_writes()
        self.after = self._state_after(heap, after)
        return (*self.results.tensors, *(variable.whole for variable in self.after.variables))

    def _call_model(self, inputs: Sequence[Tensor], lifted: Mapping[Tensor, Tensor]) -> None:
        arguments, results = self.tracer.arguments, self.results
        call = arguments.rebuild(inputs)
        self.updates = Updates(arguments.signature(0, {}), call)
        with self.decisions.recording(), self.writes.watching():
            result = follow(self.tracer.model, call, lifted)
        changes = self.updates.any() or any(storage_of(x) in self.writes.fakes for x in inputs)
        results.classes = dict(arguments.classes)
        results.known = self.updates.references() if changes else {}
        self.signature: Signature = arguments.signature(results.describe_result(result), {})
        self.signature.updates = self.updates.describe(results) if changes else None
        self.signature.classes = results.classes

    def _promote(self, after: Mapping[str, Any]) -> None:
        with _disable_current_modes():
            if self.state.promote(self.writes.real, after):
                raise _Promoted

    def _refuse_lost_writes(self) -> None:
        for path in filter(None, map(self.writes.array_of, self.writes.real.values())):
            raise UnsupportedError(f"the model keeps state in the array {path!r}: make it a tensor")
        if lost := [*self.writes.real.values(), *self.writes.missed]:
            raise UnsupportedError(
                f"the model keeps state in a tensor of {list(lost[0].shape)} that no attribute, "
                "container or variable of its code holds, as with a cached function or a bound "
                "method: keep the tensor in an attribute"
            )
        written = (self.installed[key][0] for key in self.writes.fakes if key in self.installed)
        if paths := [repr(variable.path) for variable in written if variable.entangled]:
            raise UnsupportedError(
                f"the model writes in place to {some(paths)}, which shares memory with another "
                "tensor that lasts between calls: clone it where it is stored"
            )

    def _state_after(self, heap: Heap, after: Mapping[str, Any]) -> State:
        constants, variables = dict[str, Tensor](), list[Variable]()
        by_storage = defaultdict[int, dict[str, Tensor]](dict)
        for path, x in after.items():
            if not isinstance(x, Tensor):
                variables.append(number_variable(path, x))
            elif is_real(x) or not is_ordinary(x) or self.state.constants.get(path) is x:
                constants[path] = x
            elif heap.can_replace(path):
                by_storage[storage_of(x)][path] = x
        for storage, tensors in by_storage.items():
            old, whole = self.installed.get(storage, (None, None))
            for new in group(tensors, [] if whole is None else [whole]):
                new.entangled |= storage in self.writes.owners or bool(old and old.entangled)
                if whole is not None and storage not in self.writes.fakes:
                    new.origin = old if _is_same_view(new.whole, whole) else None
                variables.append(new)
        state = replace(self.state, heap=heap, constants=constants, variables=variables)
        state.sizes = {dim.name: self.sizes[dim.name] for dim in self.tracer.dimensions.values()}
        state.let_grow(state.growing)
        return state

    def finish(self, program: Any) -> Trace:
        arguments, count = self.tracer.arguments, len(self.results.tensors)
        names = list(map(str, program.graph_signature.user_inputs))
        graph, first = program.graph, names[: len(arguments.names)]
        self.signature.contiguous = self.writes.sees_strides or depends_on_strides(graph, first)
        in_eval = {module.training for module in self.first.modules.values()} == {False}
        with_layout, lowered = bool(ambiguous_views(graph)), decompose(program, in_eval)
        if self.seeds:
            refuse_seeded(lowered.graph_module)
        specs = lowered.graph_signature.output_specs
        places = [k for k, spec in enumerate(specs) if spec.kind is OutputKind.USER_OUTPUT]
        for variable, place in zip(self.after.variables, places[count:], strict=True):
            variable.output, variable.whole = place, None
        trace = Trace(
            lowered,
            self.signature,
            arguments.names,
            list(self.state.variables),
            list(map(str, lowered.graph_signature.user_inputs)),
            self.dimensions,
            self.sizes,
            dict(zip(self.results.names, places, strict=False)),
            self.after,
            replaced=self.updates.replaced,
            changes_arguments=self.updates.changes_form,
        )
        trace.assume(self.decisions.guards(lowered, with_layout), self.shapes)
        if counters := list(map(repr, self.updates.counters)):
            warn(
                f"the model changes the Python number {some(counters)} in its arguments, and is "
                "compiled again for each value: keep it in a tensor"
            )
        return trace


class _Flat(nn.Module):
    """The model, as a function from tensors to tensors."""

    def __init__(self, call: _Call, held: nn.Module) -> None:
        super().__init__()
        self.call = call
        self.add_module(ROOT, held)

    def weights(self) -> list[Tensor]:
        named = *self.named_parameters(remove_duplicate=False), *self.named_buffers("", True, False)
        return [x for _, x in named]

    def forward(self, *inputs: Tensor) -> tuple[Any, ...]:
        return self.call.run(*inputs)


def _held(model: Any, heap: Heap) -> nn.Module:
    """The modules that export is to name nodes by: those that a function's variables hold.

    Export puts fakes in them, and another in a container may be serving some other thread.
    """
    if isinstance(model, nn.Module):
        return model
    held, inner = nn.ModuleDict(), set[nn.Module]()
    for path, module in heap.modules.items():
        is_variable = isinstance(heap.parents.get(path), Cell | Name | None)
        if module not in inner and (is_variable or path.startswith("model.")):
            name = re.sub(r"\W", "_", path.removeprefix("model."))
            held[f"{name}_{len(held)}" if hasattr(held, name) else name] = module
            inner.update(module.modules())
    return held


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return len({str((x.dtype, x.shape, x.stride(), x.storage_offset())) for x in (a, b)}) == 1
