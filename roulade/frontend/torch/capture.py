"""Exports a module or a function, for example arguments."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ...errors import InputError, RouladeError
from ...runtime.signature import Signature, Tree
from .attributes import (
    assigned,
    buffers_of,
    held_tensors,
    make_plain,
    refuse_state,
    restoring,
    write_back,
)
from .decompose import decompose
from .dimensions import Dimensions
from .dtypes import name_of
from .guards import Decisions
from .nesting import Arguments, Leaves
from .nodes import ROOT
from .recurrent_layers import whole_layers
from .substitutes import Substitutes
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
    export = partial(_export, model, arguments, dimensions)
    trace = export()
    if trace.assigns:
        export(twice=True)
    # Code such as `causal = length > 1 and is_decoder` rules out a size of 1, mostly for nothing.
    # If taking the other side gives the same graph, that graph serves both.
    traces, doubted = [trace], trace.decisions.against_one()
    for count in range(1, len(doubted) + 1):
        for ones in combinations(doubted, count):
            with suppress(RouladeError):
                if (other := export(ones=ones)).equals(trace):
                    traces.append(other)
    if len(traces) < 2 ** len(doubted):
        traces, doubted = [trace], []
    program = decompose(traces[-1].program)
    programs = [other.program for other in traces[:-1]] + [program]
    guards = (
        g for p, t in zip(programs, traces, strict=True) for g in t.decisions.guards(p, doubted)
    )
    placeholders = map(str, program.graph_signature.user_inputs)
    return Captured(
        program,
        arguments.signature(trace.tree, trace.results.classes),
        dict(zip(arguments.names, placeholders, strict=True)),
        {name: place for place, name in enumerate(trace.results.names)},
        dimensions,
        [x.shape for x in arguments.tensors],
        list(dict.fromkeys(guards)),
    )


@dataclass
class _Trace:
    """What one export found. It restores a module's attributes, but does not look inside this."""

    decisions: Decisions
    results: Leaves = field(default_factory=Leaves)
    tree: Tree = 0
    assigns: bool = False  # Whether the model put tensors in attributes that are not buffers.
    program: ExportedProgram = field(init=False)

    def equals(self, other: "_Trace") -> bool:
        mine, theirs = self.program.constants, other.program.constants
        return self._text() == other._text() and all(
            torch.equal(mine[name], theirs[name]) for name in mine
        )

    def _text(self) -> list[Any]:
        graphs = (str(module.graph) for module in self.program.graph_module.modules())
        return [self.tree, list(self.program.constants), *graphs]


def _export(
    model: Callable[..., Any],
    arguments: Arguments,
    dimensions: Dimensions,
    ones: Sequence[str] = (),
    twice: bool = False,
) -> _Trace:
    trace = _Trace(Decisions(ones))
    flat, examples = _Flat(model, arguments, trace, twice), _examples(arguments, dimensions)
    # With named Dims, export refuses any rule about sizes that it cannot prove. With these it
    # records the rule, and the library checks it at each call.
    hints: list[dict[int, Any]] = [{} for _ in examples]
    for (place, axis), dim in dimensions.items():
        high = None if dim.high is None else dim.extent(dim.high)
        hints[place][axis] = Dim.AUTO(min=max(dim.extent(dim.low), 0), max=high)
    spec = (tuple(hints),) if dimensions else None
    with tracing("trace the model"), restoring(flat):
        make_plain(flat)
        with whole_layers(), trace.decisions.recording(), Substitutes():
            trace.program = torch.export.export(flat, examples, dynamic_shapes=spec, strict=False)
    return trace


class _Flat(nn.Module):
    """The model, as a function from tensors to tensors."""

    def __init__(
        self, model: Callable[..., Any], arguments: Arguments, trace: _Trace, twice: bool
    ) -> None:
        super().__init__()
        self.model, self.arguments, self.trace, self.twice = partial(model), arguments, trace, twice
        held = model if isinstance(model, nn.Module) else nn.ModuleDict(_modules_used(model))
        self.add_module(ROOT, held)

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        (args, kwargs), trace = self.arguments.rebuild(tensors), self.trace
        buffers = buffers_of(self)
        before = held_tensors(self, buffers)
        trace.tree = trace.results.describe_result(self.model(*args, **kwargs))
        trace.assigns = bool(assigned(before, held_tensors(self, buffers)))
        if self.twice:
            args, kwargs = self.arguments.rebuild([x.clone() for x in tensors])
            refuse_state(self, buffers, partial(self.model, *args, **kwargs))
        return tuple(write_back(self, buffers, trace.results.tensors))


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


@torch.inference_mode(False)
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
