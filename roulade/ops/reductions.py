"""Reductions. The primitive takes the last axes; views put the chosen ones there."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ..errors import ModelError
from ..ir import Node, Size, Type, Value, emit
from ..ir.sizes import at_most, product
from . import scalar
from .checks import axes_of, axis_of, require
from .elementwise import cast, equal, is_nan, positions, where
from .primitive import Kind, Primitive
from .terms import Term, is_float
from .views import full, reshape, transpose

Axes: TypeAlias = int | Sequence[int] | None  # None means all of them.

# The most numbers for one running total in float32, as in a 3x3 convolution of 512 channels. If
# they are all alike, its roundings add up to 6e-5.
SHORT = 4608

# The elementwise function that each reduction repeats, and the other way round.
STEPS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
REDUCTIONS = {step: function for function, step in STEPS.items()}

COMBINE: dict[str, Callable[[Term, Term], Term]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": scalar.maximum,
    "min": scalar.minimum,
}


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combines the last `depth` axes, which stay with extent 1."""

    function: str
    depth: int
    kind = Kind.REDUCE

    @property
    def name(self) -> str:
        return self.function

    def infer(self, node: Node) -> list[Type]:
        (x,) = node.inputs
        return [Type(x.shape[: -self.depth] + (1,) * self.depth, x.dtype)]

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        (array,), axes = arrays, tuple(range(-self.depth, 0))
        if self.function == "sum" and array.dtype == "float32":
            return array.sum(axes, "float64", keepdims=True)  # Across strides, NumPy's sum drifts.
        return getattr(array, self.function)(axes, keepdims=True)

    def lift(self, operands: list[Value]) -> Value:
        return emit(self, operands)[0]

    def flops(self, node: Node) -> Size:
        return node.inputs[0].count


def identity(function: str, dtype: str) -> Any:
    """What a reduction of no elements gives."""
    if function in ("sum", "prod"):
        return function == "prod"
    if dtype == "bool":
        return function == "min"
    if is_float(dtype):
        return -np.inf if function == "max" else np.inf
    return getattr(np.iinfo(dtype), "min" if function == "max" else "max")


def reduce(function: str, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    """One of `COMBINE`, in the dtype of `x`. On bools, "max" is any and "min" is all."""
    if x.dtype == "bool" and function in ("sum", "prod"):
        raise ModelError(f"{function} is not defined on bool")
    gone = _chosen(x, axes)
    kept = [axis for axis in range(x.rank) if axis not in gone]
    shape = [n if k in kept else 1 for k, n in enumerate(x.shape) if keep or k in kept]
    if 0 in x.shape:
        return full(shape, identity(function, x.dtype), x.dtype)
    if all(x.shape[axis] == 1 for axis in gone):
        return reshape(x, shape)
    rows = transpose(widened(x), kept + gone)
    return reshape(cast(emit(Reduce(function, len(gone)), [rows])[0], x.dtype), shape)


def mean(x: Value, axes: Axes = None, keep: bool = False) -> Value:
    count = product(x.shape[axis] for axis in _chosen(x, axes))
    return cast(sum_of(widened(x), axes, keep) / count, x.dtype)


def arg_reduce(function: str, x: Value, axis: int, keep: bool = False, last: bool = False) -> Value:
    """The first (or last) index of the "max" or "min". A NaN counts as both."""
    extent = x.shape[axis_of(axis, x.rank)]
    require(1, extent, f"an empty axis has no arg{function}")
    found = equal(x, reduce(function, x, axis, keep=True)) | is_nan(x)
    indices = where(found, positions(x.shape, axis), 0 if last else extent)
    return reduce("max" if last else "min", indices, axis, keep)


def widened(x: Value) -> Value:
    """float16 as float32, for work whose steps should not each be rounded."""
    return cast(x, "float32") if x.dtype == "float16" else x


def running_dtype(x: Value, axis: int) -> str:
    """For a total that is carried along an axis: float64, if a narrower float might drift."""
    if is_float(x.dtype) and not at_most(x.shape[axis], SHORT):
        return "float64"
    return "float32" if x.dtype == "float16" else x.dtype


def _chosen(x: Value, axes: Axes) -> list[int]:
    return list(range(x.rank)) if axes is None else sorted(axes_of(axes, x.rank))


sum_of, max_of, min_of = partial(reduce, "sum"), partial(reduce, "max"), partial(reduce, "min")
