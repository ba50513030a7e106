"""Sorting, and what is found by it."""

from .... import ops
from ....ir import Size, Value
from ..dtypes import promoted
from ..registry import converts
from ..scalars import Operand
from .layers import at_least_1d


@converts("sort")
def sort(x: Value, dim: int, descending: bool) -> list[Value]:
    return [ops.reshape(v, x.shape) for v in ops.sort(at_least_1d(x), dim, descending)]


@converts("sort.stable")
def stable_sort(x: Value, *, stable: bool | None, dim: int, descending: bool) -> list[Value]:
    return sort(x, dim, descending)


@converts("topk")
def topk(x: Value, k: Size, dim: int, largest: bool, ordered: bool) -> list[Value]:
    return list(ops.top_k(x, k, dim, largest)) if x.rank else sort(x, dim, largest)


@converts("kthvalue")
def kthvalue(x: Value, k: Size, dim: int, keep: bool) -> list[Value]:
    found = [ops.narrow(v, dim, k - 1, 1) for v in ops.top_k(at_least_1d(x), k, dim, False)]
    return picked(found, x, dim, keep)


@converts("median.dim")
def median_along(x: Value, dim: int, keep: bool) -> list[Value]:
    """The lower of two middle values, or the first NaN."""
    rows = at_least_1d(x)
    extent = rows.shape[dim]
    gaps = ops.sum_of(ops.cast(ops.is_nan(rows), "int64"), dim, keep=True)
    place = ops.where(gaps > 0, extent - gaps, (extent - 1) // 2)
    found = [ops.take_along(v, place, dim) for v in ops.sort(rows, dim)]
    return picked(found, x, dim, keep)


@converts("median")
def median(x: Value) -> Value:
    return median_along(ops.ravel(x), 0, False)[0]


@converts("nanmedian.dim")
def nanmedian_along(x: Value, dim: int, keep: bool) -> list[Value]:
    rows = at_least_1d(x)
    count = ops.sum_of(ops.cast(~ops.is_nan(rows), "int64"), dim, keep=True)
    found = [ops.take_along(v, ops.relu(count - 1) / 2, dim) for v in ops.sort(rows, dim)]
    return picked(found, x, dim, keep)


@converts("nanmedian")
def nanmedian(x: Value) -> Value:
    return nanmedian_along(ops.ravel(x), 0, False)[0]


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    edges: Value, x: Operand, *, out_int32: bool, right: bool, side: str | None, dtype: str
) -> Value:
    return ops.cast(ops.search_sorted(*promoted(edges, x), right or side == "right"), dtype)


@converts("bucketize.Tensor", "bucketize.Scalar")
def bucketize(x: Operand, edges: Value, *, out_int32: bool, right: bool, dtype: str) -> Value:
    return searchsorted(edges, x, out_int32=out_int32, right=right, side=None, dtype=dtype)


def picked(found: list[Value], x: Value, dim: int, keep: bool) -> list[Value]:
    """One value and its place along an axis of `x`. A scalar keeps no axis."""
    return found if keep and x.rank else [ops.squeeze(v, dim) for v in found]
