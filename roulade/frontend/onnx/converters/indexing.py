"""Reading and writing at indices, and picking elements by their values."""

from collections.abc import Sequence

from .... import ops
from ....errors import ModelError
from ....ir import Value
from ....ir import sizes as sz
from ..partial_evaluation import decide, known_size
from ..registry import Count, converts, one_of


@converts("Gather")
def gather(data: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = ops.axis_of(axis, data.rank)
    # One index that is known and in range is a view. Any other is checked when it is read.
    index = known_size(indices) if indices.count == 1 and indices.dtype != "bool" else None
    extent = data.shape[axis]
    if index is None or sz.at_most(extent, index) or sz.at_most(index, -extent - 1):
        return ops.take(data, indices, axis)
    return ops.unsqueeze(ops.select(data, axis, index), range(axis, axis + indices.rank))


@converts("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = ops.axis_of(axis, data.rank)
    _check_ranks(data, indices)
    return ops.take_along(ops.corner(data, indices.shape, but=axis), indices, axis)


@converts("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    for own, other in zip(data.shape[:batch_dims], indices.shape[:batch_dims], strict=True):
        ops.require_equal(own, other, f"the batches of {data.type} and {indices.type} differ")
    batches = [ops.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return ops.take(data, batches + _columns(indices))


@converts("Scatter")
@converts("ScatterElements")
def scatter_elements(
    data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    _check_ranks(data, indices)
    return _scatter(data, ops.places_along(indices, axis), updates, reduction)


@converts("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    # An axis of 1 in front gives an empty tuple of indices something to point at.
    places = [ops.full(indices.shape[:-1], 0, "int64"), *_columns(indices)]
    return ops.select(_scatter(ops.unsqueeze(data, 0), places, updates, reduction), 0, 0)


@converts("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    mode: str = "linear",
    axis: int = -2,
) -> Value:
    rows, new = ops.move_axis(cache, axis, 1), ops.move_axis(update, axis, 1)
    steps = ops.positions(new.shape[:2], 1)
    if starts is not None:
        steps = steps + ops.unsqueeze(starts, 1)
    if one_of("mode", mode, linear=False, circular=True):
        steps = ops.remainder(steps, ops.as_value(rows.shape[1], "int64"))
    written = ops.put(rows, [ops.positions(new.shape[:2], 0), steps], new, wrap=False)
    return ops.move_axis(written, 1, axis)


@converts("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("the batch and time axes must be 0 and 1, in either order")
    times = ops.positions(x.shape, time_axis)
    ends = ops.bounded(lengths, x.shape[time_axis] + 1, wrap=False)
    ends = ops.reshape(ends, ops.positions(x.shape, batch_axis).shape)
    return ops.take_along(x, ops.where(times < ends, ends - 1 - times, times), time_axis)


@converts("TopK")
def top_k(
    x: Value, k: Count, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    return ops.top_k(x, k, axis, bool(largest))


@converts("NonZero")
def non_zero(x: Value) -> Value:
    if (data := ops.known(x)) is not None and x.rank:
        return ops.constant(data.nonzero(), "int64")
    return ops.swap_axes(ops.nonzero(x))


@converts("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    rows = ops.ravel(x) if axis is None else x
    return ops.take(rows, _chosen(condition), axis or 0)


@converts("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    rows = ops.ravel(x) if axis is None else ops.move_axis(x, axis, 0)
    count = rows.shape[0]
    matrix = ops.reshape(rows, (count, sz.product(rows.shape[1:])))
    order = _row_order(matrix)
    ranked, ranks = ops.take(matrix, order), ops.arange(count)
    repeats = ops.min_of(ops.equal(ranked, ops.take(ranked, ranks - 1)), 1) & (ranks > 0)
    starts = _chosen(~repeats)
    firsts = ops.take(order, starts)
    counts = ops.slice_axis(ops.pad(starts, [(0, 1)], fill=ops.as_value(count, "int64")), 0, 1)
    counts = counts - starts
    groups = ops.cumulative("sum", ops.cast(~repeats, "int64"), 0) - 1
    inverse = ops.put(ranks, [order], groups)
    if not sorted:
        firsts, by_first = ops.sort(firsts, 0)
        counts = ops.take(counts, by_first)
        inverse = ops.take(ops.put(by_first, [by_first], ops.arange(by_first.count)), inverse)
    return ops.move_axis(ops.take(rows, firsts), 0, axis or 0), firsts, inverse, counts


def _row_order(matrix: Value) -> Value:
    """The indices that sort a matrix's rows: a stable sort by each column, the last one first."""

    def step(order: list[Value], column: list[Value]) -> tuple[list[Value], list[Value]]:
        return [ops.take(order[0], ops.sort(ops.take(column[0], order[0]), 0)[1])], []

    count, width = matrix.shape
    return ops.scan(step, [ops.arange(count)], [ops.swap_axes(matrix)], width, reverse=True)[0][0]


def _chosen(mask: Value) -> Value:
    return ops.select(non_zero(ops.ravel(mask)), 0, 0)


def _columns(indices: Value) -> list[Value]:
    depth = decide(indices.shape[-1], "the number of indices in a tuple")
    return [ops.select(indices, -1, k) for k in range(depth)]


def _scatter(data: Value, places: Sequence[Value], updates: Value, reduction: str) -> Value:
    if reduction == "mean":
        total = ops.put(ops.widened(data), places, ops.widened(updates), "add")
        ones = ops.full(data.shape, 1, total.dtype), ops.full(updates.shape, 1, total.dtype)
        count = ops.put(ones[0], places, ones[1], "add")
        mean = total / count if ops.is_float(data.dtype) else ops.floor_divide(total, count)
        return ops.cast(mean, data.dtype)
    combine = one_of(
        "reduction", reduction, none="replace", add="add", mul="mul", max="maximum", min="minimum"
    )
    return ops.put(data, places, updates, combine)


def _check_ranks(data: Value, indices: Value) -> None:
    if data.rank != indices.rank:
        raise ModelError(f"the indices {indices.type} and the data {data.type} differ in rank")
