"""Sums, extremes, norms and running totals."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from .... import ops
from ....ir import Value
from ....ir.sizes import product
from ....ops.reductions import running_dtype
from ..dtypes import working
from ..registry import converts
from ..scalars import Scalar, as_tensor
from .layers import at_least_1d
from .views import fixed

Dims: TypeAlias = int | Sequence[int] | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    """No axes at all means every axis."""
    if dims is None or x.rank == 0 or (not isinstance(dims, int) and not dims):
        return list(range(x.rank))
    return ops.axes_of(dims, x.rank)


def total(function: str, x: Value, dims: Dims = None, keep: bool = False, *, dtype: str) -> Value:
    wide = ops.cast(ops.cast(x, dtype), working(dtype))
    return ops.cast(ops.reduce(function, wide, axes_of(x, dims), keep), dtype)


def extreme(function: str, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    for axis in axes_of(x, dims):
        ops.require(1, x.shape[axis], f"axis {axis} of {x.type} is empty, and has no {function}")
    return ops.reduce(function, x, axes_of(x, dims), keep)


def place_of(function: str, x: Value, dim: int | None, keep: bool) -> Value:
    if dim is not None and x.rank:
        return ops.arg_reduce(function, x, dim, keep)
    place = ops.arg_reduce(function, ops.ravel(x), 0)
    return ops.reshape(place, (1,) * x.rank if keep else ())


def extreme_with_place(function: str, x: Value, dim: int, keep: bool) -> list[Value]:
    return [extreme(function, x, dim, keep), place_of(function, x, dim, keep)]


def quantified(function: str, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    axes = [] if dims == [] else axes_of(x, dims)
    found = ops.reduce(function, ops.cast(x, "bool"), axes, keep)
    return ops.cast(found, "uint8") if x.dtype == "uint8" else found


def running_total(function: str, x: Value, dim: int, *, dtype: str) -> Value:
    wide = ops.cast(ops.cast(at_least_1d(x), dtype), working(dtype))
    return ops.reshape(ops.cast(ops.cumulative(function, wide, dim), dtype), x.shape)


def running_extreme(function: str, x: Value, dim: int) -> list[Value]:
    rows = at_least_1d(x)
    values = ops.cumulative(function, rows, dim)
    records = ops.where(
        ops.equal(rows, values) | ops.is_nan(rows), ops.positions(rows.shape, dim), 0
    )
    return [ops.reshape(v, x.shape) for v in (values, ops.cumulative("max", records, dim))]


converts("sum", "sum.dim_IntList")(partial(total, "sum"))
converts("prod", "prod.dim_int")(partial(total, "prod"))
converts("any", "any.dim", "any.dims")(partial(quantified, "max"))
converts("all", "all.dim", "all.dims", "_is_all_true")(partial(quantified, "min"))
converts("cumsum")(partial(running_total, "sum"))
converts("cumprod")(partial(running_total, "prod"))
for _name in "max", "min":
    converts(_name, f"a{_name}")(partial(extreme, _name))
    converts(f"arg{_name}")(partial(place_of, _name))
    converts(f"{_name}.dim")(partial(extreme_with_place, _name))
    converts(f"cum{_name}")(partial(running_extreme, _name))


@converts("mean", "mean.dim")
def mean(x: Value, dims: Dims = None, keep: bool = False, *, dtype: str) -> Value:
    return ops.mean(ops.cast(x, dtype), axes_of(x, dims), keep)


@converts("var.correction")
def variance(x: Value, dims: Dims, *, correction: Scalar | None, keepdim: bool) -> Value:
    wide, axes = ops.widened(x), axes_of(x, dims)
    deviation = wide - ops.mean(wide, axes, keep=True)
    count = as_tensor(product(x.shape[axis] for axis in axes), wide.dtype)
    freedom = ops.relu(count - as_tensor(1 if correction is None else correction, wide.dtype))
    return ops.cast(ops.sum_of(deviation * deviation, axes, keepdim) / freedom, x.dtype)


@converts("var.dim")
def variance_by_flag(x: Value, dims: Dims, unbiased: bool, keep: bool) -> Value:
    return variance(x, dims, correction=int(unbiased), keepdim=keep)


@converts("var_mean.correction")
def var_mean(x: Value, dims: Dims, *, correction: Scalar | None, keepdim: bool) -> list[Value]:
    spread = variance(x, dims, correction=correction, keepdim=keepdim)
    return [spread, mean(x, dims, keepdim, dtype=x.dtype)]


@converts("logsumexp")
def logsumexp(x: Value, dims: Dims, keep: bool, *, dtype: str) -> Value:
    return ops.log_sum_exp(ops.cast(x, dtype), axes_of(x, dims), keep)


@converts("logcumsumexp")
def logcumsumexp(x: Value, dim: int) -> Value:
    def step(before: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        a, b = before[0], ops.cast(row[0], dtype)
        gap = ops.where(ops.equal(a, b), 0, ops.absolute(a - b))  # Infinities may be equal too.
        share = ops.cast(ops.exp(-ops.cast(gap, rows.dtype)), dtype)
        after = ops.maximum(a, b) + ops.log(1 + share)
        return [after], [ops.cast(after, rows.dtype)]

    rows = ops.move_axis(at_least_1d(ops.widened(x)), dim, 0)
    dtype = running_dtype(rows, 0)
    start = ops.full(rows.shape[1:], -math.inf, dtype)
    (totals,) = ops.scan(step, [start], [rows], rows.shape[0])[1]
    return ops.reshape(ops.cast(ops.move_axis(totals, 0, dim), x.dtype), x.shape)


@converts("linalg_vector_norm")
def norm(x: Value, order: float, dims: Dims, keep: bool, *, dtype: str) -> Value:
    wide, axes = ops.widened(ops.cast(x, dtype)), axes_of(x, dims)
    if math.isinf(order):
        y = ops.reduce("max" if order > 0 else "min", ops.absolute(wide), axes, keep)
    elif order == 0:
        y = ops.sum_of(ops.cast(~ops.equal(wide, 0), wide.dtype), axes, keep)
    elif order == 2:
        y = ops.sqrt(ops.sum_of(wide * wide, axes, keep))
    else:
        y = ops.power(ops.sum_of(ops.power(ops.absolute(wide), order), axes, keep), 1 / order)
    return ops.cast(y, dtype)


@converts("_cdist_forward", "cdist")
def cdist(a: Value, b: Value, order: float, compute_mode: int | None) -> Value:
    return norm(ops.unsqueeze(a, -2) - ops.unsqueeze(b, -3), order, -1, False, dtype=a.dtype)


@converts("_pdist_forward")
def pdist(x: Value, order: float) -> Value:
    pairs = np.triu_indices(fixed(x.shape[0], "the number of rows"), 1)
    a, b = (ops.take(x, ops.constant(rows, "int64")) for rows in pairs)
    return norm(a - b, order, -1, False, dtype=x.dtype)
