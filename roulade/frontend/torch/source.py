"""A PyTorch model, with the options that say how to read it."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from ...errors import InputError, ModelError
from ...ir import Program
from ..source import Call
from . import exported
from .capture import capture
from .dimensions import Dimensions, read_dimensions
from .nesting import Arguments, parameters_of
from .program import build_program
from .scripts import refuse_scripted


class TorchSource:
    """A module, a function, an `ExportedProgram`, or the path of a .pt2 file."""

    def __init__(
        self, model: Any, example: Call | None, sizes: dict[str, int], dynamic_shapes: Any = None
    ) -> None:
        self.model = exported.load(model) if isinstance(model, Path) else model
        self.example, self.sizes, self.dynamic_shapes = example, sizes, dynamic_shapes
        is_exported = isinstance(self.model, ExportedProgram)
        if is_exported and dynamic_shapes is not None:
            raise InputError(
                "an exported program already has its dynamic shapes: "
                "give dynamic_shapes= to torch.export.export"
            )
        refuse_scripted(self.model)
        if not is_exported:
            if not callable(self.model) or isinstance(self.model, type):
                raise ModelError(
                    "a model must be an nn.Module, a function, an ExportedProgram, an ONNX "
                    f"ModelProto or a path, got a {type(model).__name__}"
                )
            self.model = getattr(self.model, "_orig_mod", self.model)  # Under torch.compile.
            self.parameters = parameters_of(self.model)
        self.nestings: dict[frozenset[str], Arguments] = {}
        self.varies = example is None and not is_exported
        self.missing = "example inputs" if self.varies else None

    def variant(self, call: Call | None) -> Hashable:
        if call is None or not self.varies:
            return None
        arguments, dimensions = self._read(call)
        # An extent that the model may fix has to count.
        free = {key for key, dimension in dimensions.items() if not dimension.optional}
        types = tuple(
            (
                str(x.dtype).removeprefix("torch."),
                *(None if (place, axis) in free else n for axis, n in enumerate(x.shape)),
            )
            for place, x in enumerate(arguments.tensors)
        )
        return repr(arguments.trees), types

    def convert(self, call: Call | None) -> Program:
        if isinstance(self.model, ExportedProgram):
            return build_program(exported.adopt(self.model, self.example), self.sizes)
        call = self.example or call
        assert call is not None
        arguments, dimensions = self._read(call)
        program = build_program(capture(self.model, arguments, dimensions), self.sizes)
        unnamed = set(arguments.by_place) - set(self.parameters.parameters)
        if unnamed or any(name not in arguments.trees for name in arguments.names):
            self.nestings[frozenset(arguments.names)] = arguments
        return program

    def _read(self, call: Call) -> tuple[Arguments, Dimensions]:
        earlier = None if call.args else self.nestings.get(frozenset(call.kwargs))
        if earlier:
            # `run` names inputs by their paths, whose meaning an earlier call has shown.
            call = earlier.rebuild([call.kwargs[name] for name in earlier.names])
        arguments, spec = Arguments(self.parameters, call), self.dynamic_shapes
        if isinstance(spec, ShapesCollection | AdditionalInputs):
            spec = spec.dynamic_shapes(self.model, call.args, dict(call.kwargs))
        return arguments, read_dimensions(spec, arguments, self.parameters)
