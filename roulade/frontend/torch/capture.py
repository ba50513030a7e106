"""Exports a module or a function, for example arguments."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from ...errors import InputError
from ...runtime.signature import Signature, Tree
from . import packing
from .decompose import decompose
from .dimensions import Dimensions
from .dtypes import name_of
from .guards import Decisions, guards_of
from .nesting import Arguments, Leaves
from .nodes import ROOT
from .recurrent_layers import whole_layers
from .tracing import tracing


@dataclass
class Captured:
    """A program whose operators all have converters, and how it is called."""

    program: ExportedProgram
    signature: Signature
    inputs: dict[str, str]  # From each input's name to its placeholder, in the signature's order.
    outputs: dict[str, int]  # From each output's name to its place among the program's.
    dimensions: Dimensions
    example_shapes: Sequence[Sequence[int]]
    guards: list[str]  # What tracing assumed about sizes, in Python.
    aliases: dict[str, int] = field(default_factory=dict)  # What guards call the inputs.


def capture(model: Callable[..., Any], arguments: Arguments, dimensions: Dimensions) -> Captured:
    flat = _Flat(model, arguments)
    examples = _examples(arguments, dimensions)
    # With named Dims, export refuses any rule about sizes that it cannot prove. With these it
    # records the rule, and the library checks it at each call.
    hints: list[dict[int, Any]] = [{} for _ in examples]
    for (place, axis), dim in dimensions.items():
        high = None if dim.high is None else dim.extent(dim.high)
        hints[place][axis] = Dim.AUTO(min=max(dim.extent(dim.low), 0), max=high)
    decisions = Decisions()
    with tracing("trace the model"), whole_layers(), decisions.recording(), _Substitutes():
        spec = (tuple(hints),) if dimensions else None
        program = torch.export.export(flat, examples, dynamic_shapes=spec, strict=False)
    program = decompose(program)
    placeholders = map(str, program.graph_signature.user_inputs)
    return Captured(
        program,
        arguments.signature(flat.record.tree, flat.record.results.classes),
        dict(zip(arguments.names, placeholders, strict=True)),
        {name: place for place, name in enumerate(flat.record.results.names)},
        dimensions,
        [x.shape for x in arguments.tensors],
        guards_of(program, decisions),
    )


class _Record:
    """Export restores a module's attributes, but does not look inside this."""

    results: Leaves
    tree: Tree


class _Flat(nn.Module):
    """The model, as a function from tensors to tensors."""

    def __init__(self, model: Callable[..., Any], arguments: Arguments) -> None:
        super().__init__()
        self.call, self.arguments, self.record = partial(model), arguments, _Record()
        held = model if isinstance(model, nn.Module) else nn.ModuleDict(_modules_used(model))
        self.add_module(ROOT, held)

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        args, kwargs = self.arguments.rebuild(tensors)
        self.record.results = Leaves()
        self.record.tree = self.record.results.describe_result(self.call(*args, **kwargs))
        return tuple(self.record.results.tensors)


def _modules_used(function: Any) -> dict[str, nn.Module]:
    """The modules that a function refers to. Export can follow writes only to buffers it knows."""
    found: dict[str, Any] = {}
    pending, seen = [function], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        named: dict[Any, Any] = {}
        if isinstance(item, partial):
            named = {"func": item.func, **dict(enumerate(item.args)), **item.keywords}
        elif inspect.ismethod(item):
            named = {"self": item.__self__}
        elif inspect.isfunction(item):
            variables = inspect.getclosurevars(item)
            modules = {k: v for k, v in variables.globals.items() if isinstance(v, nn.Module)}
            named = modules | dict(variables.nonlocals)
        elif callable(item):
            named = getattr(item, "__dict__", {})
        for name, value in named.items():
            if isinstance(value, nn.Module):
                free = str(name) not in found and not hasattr(nn.ModuleDict(), str(name))
                found[str(name) if free else f"{name}_{len(found)}"] = value
            elif inspect.isroutine(value):
                pending.append(value)
    return found


def _examples(arguments: Arguments, dimensions: Dimensions) -> tuple[Tensor, ...]:
    """Tensors of the examples' types. Export would take a size of 1 for a constant, so it is 2."""
    shapes = [list(x.shape) for x in arguments.tensors]
    seen: dict[str, int] = {}
    for (place, axis), dim in dimensions.items():
        extent, where = shapes[place][axis], f"axis {axis} of {arguments.names[place]!r}"
        size = seen.setdefault(dim.name, dim.solve(extent))
        if dim.extent(size) != extent:
            raise InputError(f"{where} is {extent}, which does not fit {dim.name} = {size}")
        if not dim.low <= size <= (dim.high or size):
            allowed = f"from {dim.low} " + (f"to {dim.high}" if dim.high else "up")
            raise InputError(f"{where} makes {dim.name} = {size}, but it must be {allowed}")
        shapes[place][axis] = dim.extent(min(max(size, 2), dim.high or size + 1))
    return tuple(
        torch.empty(shape, dtype=getattr(torch, name_of(x.dtype, repr(name))))
        for name, x, shape in zip(arguments.names, arguments.tensors, shapes, strict=True)
    )


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """PyTorch's own fixes the length."""
    options = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1)
    size, step, margin, gap = ((first, x if isinstance(x, int) else x[0]) for x, first in options)
    return F.max_pool2d(input.unsqueeze(-2), size, step, margin, gap, ceil_mode).squeeze(-2)


class _Substitutes(TorchFunctionMode):
    """Replaces functions that export cannot trace, or not with symbolic sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: dict[Any, Callable[..., Any]] = {
            torch._pack_padded_sequence: packing.pack,
            torch._pad_packed_sequence: packing.unpack,
            torch.max_pool1d: _max_pool1d,
            F.max_pool1d: _max_pool1d,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.functions.get(func, func)(*args, **(kwargs or {}))
