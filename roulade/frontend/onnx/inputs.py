"""A model's inputs as it declares them, and as `shapes=`, `constants=` and a call change them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from ...errors import InputError, ModelError, UnsupportedError, within
from ..source import Call, check_names
from .tensors import dtype_of

Dims: TypeAlias = tuple[int | str, ...]  # A string names a symbolic size.


class Axis(NamedTuple):
    """A symbolic axis of an input."""

    input: str
    number: int
    name: str  # Other axes may have it too, and yet another extent.

    @property
    def place(self) -> str:
        return _unnamed(self.input, self.number)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    dims: Dims | None  # None if not even the rank is declared.
    has_default: bool  # Whether an initializer stands in for it unless it is fed.

    def dims_for(self, rank: int) -> Dims:
        return (
            tuple(_unnamed(self.name, k) for k in range(rank)) if self.dims is None else self.dims
        )

    def axes(self, rank: int) -> list[Axis]:
        dims = enumerate(self.dims_for(rank))
        return [Axis(self.name, k, dim) for k, dim in dims if isinstance(dim, str)]

    def check(self, value: Any) -> None:
        """Refuses a value of the wrong dtype, rank or fixed extent."""
        shape = shape_of(self.name, value)
        dims = self.dims_for(len(shape))
        dtype = str(getattr(value, "dtype", self.dtype)).removeprefix("torch.")
        if dtype != self.dtype:
            raise InputError(f"the input {self.name!r} must be {self.dtype}, got {dtype}")
        if not _fits(shape, dims):
            raise InputError(
                f"the input {self.name!r} must have the shape {_show(dims)}, got {list(shape)}"
            )

    def array(self, value: Any) -> np.ndarray:
        """A copy of a tensor, or of plain numbers that the dtype can hold."""
        self.check(value)
        given = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if given.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                array = given.astype(self.dtype)
            if array.dtype.kind == "f" or np.array_equal(array, given):
                return array
        raise InputError(f"the input {self.name!r} must be {self.dtype}, got {value!r}")


def declared_inputs(graph: GraphProto) -> dict[str, Input]:
    stored = {tensor.name for tensor in graph.initializer}
    stored.update(tensor.values.name for tensor in graph.sparse_initializer)
    inputs = {entry.name: _declared(entry, entry.name in stored) for entry in graph.input}
    if len(inputs) < len(graph.input):
        raise ModelError(f"two inputs have one name: {[entry.name for entry in graph.input]}")
    return inputs


def size_names(inputs: Iterable[Input]) -> list[str]:
    """The declared names, and those that axes get which may differ from the first of their name."""
    names: dict[str, None] = {}
    for axis in (axis for x in inputs for axis in x.axes(0)):
        names[axis.place if axis.name in names else axis.name] = None
    return list(names)


def reshaped(inputs: dict[str, Input], shapes: Mapping[str, Any]) -> dict[str, Input]:
    """The inputs after `shapes=`. A name that it pins or changes does so in every input."""
    check_names("shapes", shapes, "inputs", inputs)
    given = {name: _given_dims(inputs[name], shape) for name, shape in shapes.items()}
    renamed: dict[int | str, int | str] = {}
    for name, dims in given.items():
        for old, new in zip(inputs[name].dims or (), dims, strict=False):
            if isinstance(old, str) and new is not None:
                renamed.setdefault(old, new)

    def changed(x: Input) -> Input:
        if x.name not in given and x.dims is None:
            return x
        wanted = given.get(x.name) or [None] * len(x.dims or ())
        pairs = zip(x.dims_for(len(wanted)), wanted, strict=True)
        return replace(x, dims=tuple(renamed.get(a, a) if b is None else b for a, b in pairs))

    return {name: changed(x) for name, x in inputs.items()}


def positional_names(inputs: Mapping[str, Input], call: Call | None) -> list[str]:
    """The inputs without a default, or all of them if the call has more arguments than that."""
    required = [name for name, x in inputs.items() if not x.has_default]
    return list(inputs) if call and len(call.args) > len(required) else required


def feeds_of(inputs: Mapping[str, Input], call: Call) -> dict[str, Any]:
    names = positional_names(inputs, call)
    if len(call.args) > len(names):
        raise InputError(f"expected the inputs {names}, got {len(call.args)} arguments")
    feeds = dict(zip(names, call.args, strict=False))
    for name, value in call.kwargs.items():
        if name in feeds:
            raise InputError(f"the input {name!r} was given twice")
        if name not in inputs:
            raise InputError(f"the model has the inputs {list(inputs)}, but got {name!r}")
        feeds[name] = value
    for name, x in inputs.items():
        if name not in feeds and not x.has_default:
            raise InputError(f"the input {name!r} is missing")
    return feeds


def extents_in(inputs: Mapping[str, Input], feeds: Mapping[str, Any]) -> dict[Axis, int]:
    """The extent of each symbolic axis in a call."""
    extents: dict[Axis, int] = {}
    for name, value in feeds.items():
        inputs[name].check(value)
        shape = shape_of(name, value)
        extents.update((axis, shape[axis.number]) for axis in inputs[name].axes(len(shape)))
    return extents


def shape_of(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except ValueError as error:
        raise InputError(f"the input {name!r} must be a tensor: {error}") from error


def _declared(entry: ValueInfoProto, has_default: bool) -> Input:
    name, kind = entry.name, entry.type.WhichOneof("value")
    if kind is None:
        raise ModelError(f"the input {name!r} has no type")
    if kind != "tensor_type":
        kind = kind.removesuffix("_type")
        raise UnsupportedError(f"the input {name!r} is of the kind {kind}, and not a tensor")
    declared = entry.type.tensor_type
    with within(f"the input {name!r}"):
        dtype = dtype_of(declared.elem_type)

    def dim(axis: int, proto: TensorShapeProto.Dimension) -> int | str:
        if proto.HasField("dim_value") and proto.dim_value >= 0:
            return proto.dim_value
        # These marks begin the compiler's own symbols; exporters write "?" for no name.
        text = proto.dim_param.lstrip("#?")
        return _unnamed(name, axis) if text in ("", "-1", "None") else text

    dims = tuple(dim(*item) for item in enumerate(declared.shape.dim))
    return Input(name, dtype, dims if declared.HasField("shape") else None, has_default)


def _given_dims(x: Input, shape: Any) -> list[int | str | None]:
    def is_dim(d: Any) -> bool:
        if isinstance(d, str):
            return d[:1] not in "#?"
        return d is None or (isinstance(d, Integral) and not isinstance(d, bool) and int(d) >= 0)

    if isinstance(shape, str) or not isinstance(shape, Sequence) or not all(map(is_dim, shape)):
        raise InputError(
            f"shapes= must give {x.name!r} a tuple of extents, names or None, got {shape!r}"
        )
    dims = [int(d) if isinstance(d, Integral) else d for d in shape]
    if not _fits(dims, x.dims_for(len(dims))):
        raise InputError(
            f"shapes= gives {x.name!r} the shape {_show(dims)}, "
            f"but the model declares {_show(x.dims or ())}"
        )
    return dims


def _fits(shape: Sequence[Any], dims: Dims) -> bool:
    pairs = zip(shape, dims, strict=False)
    clashes = (isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(shape) == len(dims) and not any(clashes)


def _unnamed(name: str, axis: int) -> str:
    return f"{name.lstrip('#?')}_dim{axis}"


def _show(dims: Sequence[Any]) -> str:
    return f"[{', '.join(map(str, dims))}]"
