"""A PyTorch model, with the options that say how to read it."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from ...errors import InputError, ModelError
from ...ir import Program
from ..source import Call, check_names, with_time
from . import exported
from .diagnostics.scripts import refuse_scripted
from .dimensions import Dimensions, read_dimensions, sizes_of, with_stream
from .exporting.capture import Tracer
from .flow.following import with_fallbacks
from .joining.growing import Growth, for_any_length, grown_axes
from .joining.phases import settle
from .joining.program import Machine
from .joining.regions import Point
from .nesting import Arguments, parameters_of


class TorchSource:
    """A module, a function, an `ExportedProgram`, or the path of a .pt2 file."""

    def __init__(
        self,
        model: Any,
        example: Call | None,
        sizes: dict[str, int],
        dynamic_shapes: Any = None,
        stream: Any = None,
    ) -> None:
        self.model = exported.load(model) if isinstance(model, Path) else model
        self.example, self.sizes, self.dynamic_shapes = example, sizes, dynamic_shapes
        is_exported = isinstance(self.model, ExportedProgram)
        if is_exported and dynamic_shapes is not None:
            raise InputError(
                "an exported program already has its dynamic shapes: "
                "give dynamic_shapes= to torch.export.export"
            )
        self.stream = stream
        if is_exported and not isinstance(stream, str | None):
            raise InputError("for an exported program, stream= is the name of a symbolic size")
        refuse_scripted(self.model)
        if not is_exported:
            if not callable(self.model) or isinstance(self.model, type):
                raise ModelError(
                    "a model must be an nn.Module, a function, an ExportedProgram, an ONNX "
                    f"ModelProto or a path, got a {type(model).__name__}"
                )
            self.model = _uncompiled(model)
            self.parameters = parameters_of(getattr(model, "_orig_mod", model))
        self.nestings: dict[frozenset[str], Arguments] = {}
        self.is_traced = not is_exported
        self.varies = example is None and not is_exported
        self.missing = "example inputs" if self.varies else None
        self._by_arguments = self.varies  # Whether calls of other types are traced again.
        self._example_key: Hashable = None
        self._machines: dict[Hashable, Machine] = {}  # Those with results of several forms.
        self._growths: list[Growth] = []

    def variant(self, call: Call | None) -> Hashable:
        """None for the example's."""
        if call is None or not self.varies:
            return None
        arguments, dimensions = self.read(call)
        key, form = self._classify(arguments, dimensions)
        for growth in self._growths:
            wider = dimensions | growth.dimensions
            if self._classify(arguments, wider)[0] == growth.key and growth.fits(arguments):
                key = growth.variant
                break
        return None if (key, form) == (self._example_key, None) else (key, form)

    def convert(self, call: Call | None) -> Program:
        if isinstance(self.model, ExportedProgram):
            program = exported.adopt(self.model, self.example).program(None, self.sizes)
            return with_time(program, self.stream)
        given = call or self.example
        assert given is not None
        arguments, dimensions = self.read(given)
        key, form = self._classify(arguments, dimensions)
        if machine := self._machines.get(key):
            program = machine.program(form, self.sizes)
        else:
            machine, program = self._traced(arguments, dimensions)
        # An argument that a call leaves with another type is traced again when it comes back.
        if any(
            trace.changes_arguments or not program.written.keys() >= trace.replaced.keys()
            for trace in machine.traces
        ):
            self.varies = self._by_arguments = True
        if call is None:
            key = self._example_key = self._classify(arguments, dimensions)[0]
        if len(machine.forms) > 1:
            self.varies, self._machines[key] = True, machine
        elif grown := grown_axes(machine, program, arguments):
            wider = dimensions | grown
            if general := for_any_length(lambda: self._traced(arguments, wider), grown):
                own, wide = (self._classify(arguments, x)[0] for x in (dimensions, wider))
                program = general
                self._growths.append(Growth(grown, wide, own))
        unnamed = set(arguments.by_place) - set(self.parameters.parameters)
        if unnamed or any(name not in arguments.trees for name in arguments.names):
            self.nestings[frozenset(arguments.names)] = arguments
        return with_time(program, next((d.name for d in dimensions.values() if d.streamed), None))

    def _traced(self, arguments: Arguments, dimensions: Dimensions) -> tuple[Machine, Program]:
        def attempt() -> tuple[Machine, Program]:
            machine = self._trace(arguments, dimensions)
            return machine, machine.program(None, self.sizes)

        may_fix_sizes = any(dim.optional for dim in dimensions.values())
        (machine, program), notes = with_fallbacks(attempt, may_fix_sizes)
        program.graph.notes += notes
        return machine, program

    def _trace(self, arguments: Arguments, dimensions: Dimensions) -> Machine:
        example, general = general_sizes(arguments, dimensions)
        tracer = Tracer(self.model, arguments, dimensions)
        return Machine(settle(tracer, general, example), example)

    def _classify(
        self, arguments: Arguments, dimensions: Dimensions
    ) -> tuple[Hashable, str | None]:
        """What picks the traces for a call, and then the form of its result, if not their first."""
        # An extent that the model may fix has to count.
        free = {key for key, dimension in dimensions.items() if not dimension.optional}
        types = tuple(
            (
                str(x.dtype).removeprefix("torch."),
                *(None if (place, axis) in free else n for axis, n in enumerate(x.shape)),
            )
            for place, x in enumerate(arguments.tensors)
        )
        key = (repr(arguments.trees), types) if self._by_arguments else None
        if (machine := self._machines.get(key)) is None:
            return key, None
        shapes = [x.shape for x in arguments.tensors]
        form = machine.form_at(sizes_of(dimensions, arguments.names, shapes))
        return key, None if form == machine.form else form

    def read(self, call: Call) -> tuple[Arguments, Dimensions]:
        earlier = None if call.args else self.nestings.get(frozenset(call.kwargs))
        if earlier:
            # `run` names inputs by their paths, whose meaning an earlier call has shown.
            call = earlier.rebuild([call.kwargs[name] for name in earlier.names])
        arguments, spec = Arguments(self.parameters, call), self.dynamic_shapes
        if isinstance(spec, ShapesCollection | AdditionalInputs):
            spec = spec.dynamic_shapes(self.model, call.args, dict(call.kwargs))
        dimensions = read_dimensions(spec, arguments, self.parameters)
        if isinstance(self.stream, str):
            names = dict.fromkeys(dim.name for dim in dimensions.values())
            check_names("stream", {self.stream: None}, "dynamic sizes", names)
            streamed = {key: dim for key, dim in dimensions.items() if dim.name == self.stream}
        elif self.stream is not None:
            streamed = read_dimensions(self.stream, arguments, self.parameters, "stream")
        return arguments, dimensions if self.stream is None else with_stream(dimensions, streamed)


def general_sizes(arguments: Arguments, dimensions: Dimensions) -> tuple[Point, Point]:
    """The example's sizes, and the same but none below 2, which tracing would fix."""
    example = sizes_of(dimensions, arguments.names, [x.shape for x in arguments.tensors])
    highs = {dim.name: dim.high for dim in dimensions.values()}
    return example, {name: min(max(n, 2), highs[name] or n + 2) for name, n in example.items()}


def _uncompiled(model: Any) -> Any:
    """What `torch.compile` wrapped, but with the hooks of the wrapper."""
    if not isinstance(model, OptimizedModule):
        return model
    if not model._forward_hooks and not model._forward_pre_hooks:
        return _uncompiled(model._orig_mod)
    wrapper = _Hooked(_uncompiled(model._orig_mod))
    vars(wrapper).update({k: x for k, x in vars(model).items() if k.startswith("_forward_")})
    return wrapper


class _Hooked(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._orig_mod = model

    def __getattr__(self, name: str) -> Any:
        """A hook may read the model's attributes through its wrapper."""
        inner = super().__getattr__("_orig_mod")
        return inner if name == "_orig_mod" else getattr(inner, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)
