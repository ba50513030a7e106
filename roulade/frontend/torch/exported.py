"""Reads a program that the user exported, in memory or from a .pt2 file."""

import inspect
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch._export.utils import _get_shape_env_from_gm
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from roulade_runtime.foreign import recognize

from ...errors import ModelError, UnsupportedError
from ..source import Call, guess_size
from .dimensions import Dimension, Dimensions, default_name, is_fixed, limit
from .exporting.aliasing import depends_on_strides
from .exporting.decompose import decompose
from .exporting.guards import Decisions, Guard
from .exporting.trace import Trace, axis_name
from .joining.exploration import Case
from .joining.phases import Phase
from .joining.program import Machine
from .mutation.heap import Heap
from .mutation.state import State
from .mutation.variables import group
from .nesting import Arguments, Leaves
from .nodes import tensors_of

_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def load(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            _check_archive(file)
            file.seek(0)
            return torch.export.load(file)
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {str(path)!r} as a .pt2 file: {cause}") from error


def _check_archive(file: BinaryIO) -> None:
    if cause := recognize(file.read(64), "zip"):
        raise ModelError(cause)
    if not zipfile.is_zipfile(file):
        raise ModelError("it is cut off, damaged, or a file of another kind")
    with zipfile.ZipFile(file) as archive:
        names = {name.partition("/")[2] or name for name in archive.namelist()}
        if "data.pkl" in names:
            kind = "TorchScript" if "constants.pkl" in names else "a checkpoint from torch.save"
            raise ModelError(f"it is {kind}: pass the module itself, or use torch.export.save")
        if names.isdisjoint({"archive_format", "serialized_exported_program.json"}):
            raise ModelError("it is a zip archive of another kind")
        if damaged := archive.testzip():  # PyTorch does not look at the checksums.
            raise ModelError(f"it is damaged: the checksum of {damaged!r} is wrong")


def adopt(program: ExportedProgram, example: Call | None) -> Machine:
    """An example, if there is one, gives the typical sizes."""
    specs = [s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    if symbolic := [s.name for s in specs if not isinstance(s, TensorArgument | ConstantArgument)]:
        raise UnsupportedError(f"the inputs {symbolic} must be tensors, or constants")
    call, placeholders = _marked(specs, program.call_spec.in_spec)
    arguments = Arguments(_parameters(program, Call(*call)), Call(*call))
    inputs = [specs[placeholders[id(marker)]].name for marker in arguments.tensors]

    returned = program.graph_signature.output_specs
    result, places = _marked(
        [s.arg for s in returned if s.kind is OutputKind.USER_OUTPUT], program.call_spec.out_spec
    )
    results = Leaves()
    signature = arguments.signature(results.describe_result(result), results.classes)
    signature.contiguous = depends_on_strides(program.graph, inputs)

    fakes = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    shapes = [fakes[name].shape for name in inputs]
    aliases = _aliases(arguments, Call(*call), placeholders)
    dimensions = _dimensions(program, arguments.names, shapes, aliases)
    given = shapes if example is None else [x.shape for x in signature.bind(*example)]
    sizes = {
        dim.name: dim.solve(_typical(given[k][axis]))
        for (k, axis), dim in reversed(dimensions.items())
    }
    earlier = Decisions().guards(program)
    lowered = decompose(program)
    later = [guard for guard in Decisions().guards(lowered) if guard not in earlier]

    kinds = [spec.kind for spec in lowered.graph_signature.output_specs]
    outputs = [place for place, kind in enumerate(kinds) if kind is OutputKind.USER_OUTPUT]
    pairs = zip(results.names, results.tensors, strict=True)
    before, after, buffers = _states(lowered)
    trace = Trace(
        lowered,
        signature,
        arguments.names,
        before.variables,
        [*inputs, *buffers],
        dimensions,
        sizes,
        {name: outputs[places[id(x)]] for name, x in pairs},
        after,
    )
    names = {
        f"{alias}.size()[{axis}]": axis_name(place, axis)
        for alias, place in aliases.items()
        for axis in range(len(shapes[place]))
    }
    guards = [*map(Guard, program._guards_code), *later]
    trace.assume(guards, [*shapes, *(variable.shape for variable in before.variables)], names)
    phase = Phase(before, [Case(trace)])
    phase.targets.append(phase)
    return Machine([phase], sizes)


def template(program: ExportedProgram) -> tuple[inspect.Signature, Call]:
    """The program's parameters, and a call of it with an empty tensor for each input."""
    specs = [s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    call = Call(*_marked(specs, program.call_spec.in_spec)[0])
    return _parameters(program, call), call


def _states(program: ExportedProgram) -> tuple[State, State, list[str]]:
    """The buffers that it writes to, before a call and after it, and their placeholders."""
    specs, tensors = program.graph_signature, tensors_of(program)
    written = {str(s.target): k for k, s in enumerate(specs.output_specs) if s.kind in _STATE}
    before = [variable for path in written for variable in group({path: tensors[path]})]
    after = [replace(variable, data=None, output=written[variable.path]) for variable in before]
    names = {str(spec.target): spec.arg.name for spec in specs.input_specs}
    return (
        State(Heap({}), {}, before),
        State(Heap({}), {}, after),
        [names[path] for path in written],
    )


def _marked(specs: list[Any], tree: Any) -> tuple[Any, dict[int, int]]:
    """A nest with a new tensor for each leaf that is not a constant, and their places by `id`."""
    leaves = [s.value if isinstance(s, ConstantArgument) else torch.empty(0) for s in specs]
    return pytree.tree_unflatten(leaves, tree), {id(x): place for place, x in enumerate(leaves)}


def _parameters(program: ExportedProgram, call: Call) -> inspect.Signature:
    recorded = program.module_call_graph[0].signature
    names = (recorded and recorded.forward_arg_names) or []
    names = [names[k] if k < len(names) else f"args_{k}" for k in range(len(call.args))]
    return inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        + [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
    )


def _aliases(arguments: Arguments, call: Call, placeholders: dict[int, int]) -> dict[str, int]:
    """Guards name an input by its path from the parameters of `forward`, starred or not."""
    places = {id(marker): place for place, marker in enumerate(arguments.tensors)}
    scope: dict[str, Any] = {"args": call.args, "kwargs": call.kwargs}
    for name, item in zip(arguments.by_place, call.args, strict=True):
        starred, _, number = name.rpartition("_")
        if number.isdigit() and starred != "args":
            scope.setdefault(starred, {})[int(number)] = item
    named = dict(zip(arguments.by_place, call.args, strict=True)) | dict(call.kwargs)
    paths = [pair for root in (scope, named) for pair in pytree.tree_leaves_with_path(root)]
    found = {f"L{pytree.keystr(path)}": places[id(x)] for path, x in paths if id(x) in places}
    return found | {f"L['flat_args'][{placeholders[key]}]": place for key, place in places.items()}


def _dimensions(
    program: ExportedProgram, names: list[str], shapes: list[Any], aliases: dict[str, int]
) -> Dimensions:
    """A program in memory remembers the names of its Dims. A file does not."""
    shape_env = _get_shape_env_from_gm(program.graph_module)
    labels = shape_env.source_name_to_debug_name if shape_env else {}
    given = {
        (place, axis): label
        for alias, place in aliases.items()
        for axis in range(len(shapes[place]))
        if (label := labels.get(f"{alias}.size()[{axis}]"))
    }
    roots: dict[Any, Dimension] = {}
    found: Dimensions = {}
    for place, shape in enumerate(shapes):
        for axis, extent in enumerate(shape):
            if is_fixed(extent):
                continue
            name, expr = default_name(names[place], axis), extent.node.expr
            offset, term = expr.as_coeff_Add()
            scale, symbol = term.as_coeff_Mul()
            if not symbol.is_Symbol:
                found[place, axis] = Dimension(name, named=False)
                continue
            if symbol not in roots:
                words = given.get((place, axis), "").replace("*", " ").split()
                bounds = program.range_constraints[symbol]
                # PyTorch writes 2 for "any size", and itself accepts 1 there.
                low = int(bounds.lower) if bounds.lower > 2 else 1
                roots[symbol] = Dimension(
                    next(filter(str.isidentifier, words), name), low, limit(bounds.upper)
                )
            found[place, axis] = replace(roots[symbol], scale=int(scale), offset=int(offset))
    return found


def _typical(extent: Any) -> int:
    return extent if isinstance(extent, int) else int(extent.node.hint or guess_size(""))
