"""Histograms, and the distinct elements of a tensor."""

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ....ir.sizes import maximum
from ....ops.flow import require_true
from ..registry import converts
from ..scalars import Scalar, as_tensor
from .layers import at_least_1d
from .ordering import picked


@converts("histc")
def histogram(x: Value, bins: Size, low: Scalar, high: Scalar) -> Value:
    """If the bounds are equal, they are the data's. If those are, they move apart by 1."""
    flat = ops.ravel(ops.widened(x))
    if not ops.is_float(x.dtype):
        raise UnsupportedError("only floats have a histogram")
    ends = [as_tensor(bound, flat.dtype) for bound in (low, high)]
    if low == high and flat.count != 0:
        ends = [ops.min_of(flat), ops.max_of(flat)]
        require_true(ends[1] - ends[0] < float("inf"), "the range of a histogram is not finite")
    apart = ops.cast(ops.equal(*ends), flat.dtype)
    first, last = ends[0] - apart, ends[1] + apart
    places = ops.minimum(ops.cast((flat - first) * bins / (last - first), "int64"), bins - 1)
    places = ops.where((flat >= first) & (flat <= last), places, bins)
    return ops.cast(ops.narrow(_counts(places, bins + 1), 0, 0, bins), x.dtype)


@converts("bincount")
def bincount(x: Value, weights: Value | None, least: Size, *, dtype: str) -> Value:
    places = ops.cast(x, "int64")
    bins = maximum(ops.data_dim(ops.maximum(ops.max_of(places), -1) + 1), least)
    ones = ops.as_value(1, dtype) if weights is None else ops.cast(weights, dtype)
    return ops.put(ops.full((bins,), 0, dtype), [places], ones, "add", wrap=False)


@converts("unique_consecutive")
def unique_consecutive(x: Value, inverse: bool = True, counts: bool = True) -> list[Value]:
    flat = ops.ravel(x)
    places = ops.arange(flat.count)
    is_new = ops.equal(places, 0) | ~ops.equal(flat, ops.take(flat, ops.relu(places - 1)))
    firsts = ops.ravel(ops.nonzero(is_new))
    runs = ops.cumulative("sum", ops.cast(is_new, "int64"), 0) - 1
    none = ops.full((0,), 0, "int64")
    return [
        ops.take(flat, firsts),
        ops.reshape(runs, x.shape) if inverse else none,
        _counts(runs, firsts.count) if counts else none,
    ]


@converts("_unique2")
def unique(x: Value, is_sorted: bool, inverse: bool, counts: bool) -> list[Value]:
    values, order = ops.sort(ops.ravel(x), 0)
    found = unique_consecutive(values, inverse, counts)
    if inverse:
        found[1] = ops.reshape(ops.put(order, [order], found[1]), x.shape)
    return found


@converts("mode")
def mode(x: Value, dim: int, keep: bool) -> list[Value]:
    """The least of the most frequent values, and its last place."""
    values, order = ops.sort(at_least_1d(x), dim)
    places = ops.broadcast_to(ops.positions(values.shape, dim), values.shape)
    is_new = ~ops.equal(values, ops.take_along(values, ops.relu(places - 1), dim))
    lengths = places - ops.cumulative("max", ops.where(is_new, places, 0), dim)
    end = ops.arg_reduce("max", lengths, dim, keep=True)
    return picked([ops.take_along(v, end, dim) for v in (values, order)], x, dim, keep)


def _counts(places: Value, bins: Size) -> Value:
    return ops.put(ops.full((bins,), 0, "int64"), [places], ops.as_value(1, "int64"), "add")
