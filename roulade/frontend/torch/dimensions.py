"""Reads `dynamic_shapes`, in each of the forms that `torch.export` takes."""

import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch.export import Dim
from torch.export.dynamic_shapes import _DerivedDim, _DimHint

from roulade_runtime.signature import Tree

from ...errors import InputError
from .nesting import Arguments


@dataclass(frozen=True)
class Dimension:
    """An extent of `scale * size + offset`, for a size in `low..high`."""

    name: str
    low: int = 1
    high: int | None = None
    scale: int = 1
    offset: int = 0
    named: bool = True  # If not, it may turn out to be another dimension under a second name.
    optional: bool = False  # Whether the model may fix it, as `Dim.AUTO` allows.
    streamed: bool = False

    def extent(self, size: Any) -> Any:
        return self.scale * size + self.offset

    def solve(self, extent: int) -> int:
        return (extent - self.offset) // self.scale


# By an input's place in the flat list, and the axis.
Dimensions: TypeAlias = dict[tuple[int, int], Dimension]


def read_dimensions(
    spec: Any, arguments: Arguments, parameters: inspect.Signature, option: str = "dynamic_shapes"
) -> Dimensions:
    found: Dimensions = {}

    def visit(tree: Tree, spec: Any, path: str) -> None:
        if spec is None:
            return
        if isinstance(tree, int):
            rank = len(arguments.tensors[tree].shape)
            for axis, dim in _matched(spec, list(range(rank)), path).items():
                if dimension := _dimension(dim, arguments.names[tree], axis):
                    found[tree, axis] = dimension
        elif "items" not in tree:
            held = tree.get("name") or repr(tree["value"])
            raise InputError(f"{path} is for {held}, but only tensors can be dynamic")
        else:
            items = dict(
                zip(tree.get("keys", range(len(tree["items"]))), tree["items"], strict=True)
            )
            for key, part in _matched(spec, list(items), path).items():
                visit(items[key], part, f"{path}[{key!r}]")

    def read(parts: dict[str, Any]) -> Dimensions:
        found.clear()
        for name, part in parts.items():
            visit(arguments.trees[name], part, f"{option}[{name!r}]")
        return found

    # PyTorch takes `*args` and `**kwargs` as one argument each. Listing their items works too.
    if spec is not None and list(arguments.bound) != list(arguments.trees):
        with suppress(InputError):
            return read(_by_parameter(spec, arguments, parameters))
    return {} if spec is None else read(_matched(spec, list(arguments.trees), option))


def with_stream(dimensions: Dimensions, streamed: Dimensions) -> Dimensions:
    """Adds the axes of `stream=`, as one size. A stream has no bounds but the model's own."""
    names = list(dict.fromkeys(dim.name for dim in streamed.values() if dim.named))
    if not streamed or len(names) > 1:
        raise InputError(
            "stream= must give one Dim, on each axis that arrives in chunks, but gives "
            f"{names or 'none'}. Other sizes that vary belong in dynamic_shapes="
        )
    name = names[0] if names else next(iter(streamed.values())).name
    streamed = {key: dim for key, dim in dimensions.items() if dim.name == name} | streamed
    are_alike = len({(dim.scale, dim.offset) for dim in streamed.values()}) == 1
    time = Dimension(name, streamed=True)
    return dimensions | {
        key: time if are_alike else replace(time, scale=dim.scale, offset=dim.offset)
        for key, dim in streamed.items()
    }


def sizes_of(dimensions: Dimensions, names: Sequence[str], shapes: Sequence[Any]) -> dict[str, int]:
    """The value that inputs of these shapes give each dimension."""
    found: dict[str, int] = {}
    for (place, axis), dim in dimensions.items():
        extent, where = shapes[place][axis], f"axis {axis} of {names[place]!r}"
        size = found.setdefault(dim.name, dim.solve(extent))
        if dim.extent(size) != extent:
            raise InputError(f"{where} is {extent}, which does not fit {dim.name} = {size}")
        if not dim.low <= size <= (dim.high or size):
            allowed = f"from {dim.low} " + (f"to {dim.high}" if dim.high else "up")
            raise InputError(f"{where} makes {dim.name} = {size}, but it must be {allowed}")
    return found


def default_name(input_name: str, axis: int) -> str:
    return re.sub(r"\W", "_", f"{input_name}_dim{axis}")


def is_fixed(extent: Any) -> bool:
    """Whether a traced extent is a number, or a symbol that has turned out to be one."""
    return isinstance(extent, int) or extent.node.expr.is_number


def limit(bound: Any) -> int | None:
    """One of PyTorch's upper bounds, or None if it stands for no bound."""
    return None if bound is None or bound >= sys.maxsize - 1 else int(bound)


def _by_parameter(spec: Any, arguments: Arguments, parameters: inspect.Signature) -> dict[str, Any]:
    found = {}
    for name, part in _matched(spec, list(arguments.bound), "dynamic_shapes").items():
        path = f"dynamic_shapes[{name!r}]"
        if name in arguments.trees:
            found[name] = part
        elif part is not None:
            starred = parameters.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            held = arguments.bound[name]
            keys = arguments.by_place[-len(held) :] if starred else list(held)
            found |= _matched(part, keys, path)
    return found


def _matched(spec: Any, keys: list[Any], path: str) -> dict[Any, Any]:
    if isinstance(spec, Mapping):
        spec = {k + len(keys) if isinstance(k, int) and k < 0 else k: v for k, v in spec.items()}
        if unknown := [key for key in spec if key not in keys]:
            raise InputError(f"{path} names {unknown}, but the example has only {keys}")
        return spec
    if not isinstance(spec, list | tuple) or len(spec) != len(keys):
        raise InputError(f"{path} must be a dict, or have one entry for each of {keys}: got {spec}")
    return dict(zip(keys, spec, strict=True))


def _dimension(dim: Any, input_name: str, axis: int) -> Dimension | None:
    if isinstance(dim, _DimHint):
        if dim.type.name == "STATIC":
            return None
        name, optional = default_name(input_name, axis), dim.type.name == "AUTO"
        return Dimension(name, dim.min or 0, limit(dim.max), named=False, optional=optional)
    if isinstance(dim, Dim):
        root, extent = (dim.root, dim.fn) if isinstance(dim, _DerivedDim) else (dim, int)
        scale, offset = extent(1) - extent(0), extent(0)
        return Dimension(root.__name__, root.min, limit(root.max), scale, offset)
    if dim is None or isinstance(dim, int):
        return None
    raise InputError(
        f"dynamic_shapes has {dim!r} for axis {axis} of {input_name!r}: expected a Dim"
    )
