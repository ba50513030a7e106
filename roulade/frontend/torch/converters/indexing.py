"""Reading and writing by indices and masks, and the writes that go through views."""

from collections.abc import Sequence

from torch.fx import Node

from .... import ops
from ....errors import ModelError
from ....ir import Size, Value
from ....ops.reductions import identity
from ..registry import converts
from ..scalars import Number, Operand, as_tensor
from . import views
from .layers import at_least_1d

_COMBINATIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_FAR_APART = 16  # A slice with this step is written row by row, and not by a pass over all rows.


@converts("embedding")
def embedding(table: Value, indices: Value, padding_idx: Size) -> Value:
    return ops.take(table, indices, wrap=False)


@converts("index_select")
def index_select(x: Value, dim: int, indices: Value) -> Value:
    rows = ops.take(at_least_1d(x), at_least_1d(indices), dim, wrap=False)
    return rows if x.rank else ops.reshape(rows, ())


@converts("gather")
def gather(x: Value, dim: int, indices: Value) -> Value:
    if 0 in indices.shape:
        return ops.full(indices.shape, 0, x.dtype)
    x, wanted = at_least_1d(x), at_least_1d(indices)
    x = ops.corner(x, wanted.shape, but=ops.axis_of(dim, x.rank))
    return ops.reshape(ops.take_along(x, wanted, dim, wrap=False), indices.shape)


@converts("take")
def take(x: Value, indices: Value) -> Value:
    return ops.take(ops.ravel(x), indices)


@converts("put")
def put_flat(x: Value, indices: Value, values: Value, accumulate: bool) -> Value:
    how = "add" if accumulate else "replace"
    return ops.reshape(ops.put(ops.ravel(x), [ops.ravel(indices)], ops.ravel(values), how), x.shape)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    found = _by_axis(x, indices)
    if _adjacent(found):
        return ops.take(x, list(found.values()), min(found))
    return ops.take(ops.transpose(x, _indexed_first(x, found)), list(found.values()))


@converts("index_put", "_unsafe_index_put")
def index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    values = ops.cast(values, x.dtype)
    given = [(axis, i) for axis, i in enumerate(indices) if i is not None]
    if len(given) == 1 and _is_mask(given[0][1]) and values.count == 1 and not accumulate:
        # This way no size depends on data.
        axis, mask = given[0]
        mask = ops.with_shape(ops.cast(mask, "bool"), x.shape[axis : axis + mask.rank])
        mask = ops.reshape(mask, mask.shape + (1,) * (x.rank - axis - mask.rank))
        return ops.where(mask, ops.reshape(values, ()), x)
    found = _by_axis(x, indices)
    order, before = _indexed_first(x, found), min(found) if _adjacent(found) else 0
    rank = max(i.rank for i in found.values())
    extra = rank + x.rank - len(found) - values.rank
    values = ops.squeeze(ops.unsqueeze(values, range(extra)), range(-extra))
    axes = list(range(values.rank))
    values = ops.transpose(
        values, axes[before : before + rank] + axes[:before] + axes[before + rank :]
    )
    combine = "add" if accumulate else "replace"
    y = ops.put(ops.transpose(x, order), list(found.values()), values, combine)
    return ops.transpose(y, [order.index(axis) for axis in range(x.rank)])


@converts("scatter.src", "scatter.value")
def scatter(x: Value, dim: int, indices: Value, source: Operand) -> Value:
    return _scatter(x, dim, indices, source, "replace")


@converts("scatter.reduce", "scatter.value_reduce")
def scatter_by(x: Value, dim: int, indices: Value, source: Operand, *, reduce: str) -> Value:
    return _scatter(x, dim, indices, source, "add" if reduce == "add" else "mul")


@converts("scatter_add")
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _scatter(x, dim, indices, source, "add")


@converts("scatter_reduce.two")
def scatter_reduce(
    x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    if not include_self:
        neutral = identity({"mean": "sum"}.get(reduce, reduce.removeprefix("a")), x.dtype)
        x = _scatter(x, dim, indices, neutral, "replace")
    y = _scatter(x, dim, indices, source, _COMBINATIONS[reduce])
    if reduce != "mean":
        return y
    counts = _scatter(ops.full(x.shape, include_self, x.dtype), dim, indices, 1, "add")
    counts = ops.maximum(counts, 1)
    return y / counts if ops.is_float(x.dtype) else ops.floor_divide(y, counts)


@converts("index_reduce")
def index_reduce(
    x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    source = at_least_1d(source)
    spread = ops.take(ops.ravel(indices), ops.positions(source.shape, dim))
    spread = ops.broadcast_to(spread, source.shape)
    return scatter_reduce(x, dim, spread, source, reduce, include_self=include_self)


@converts("slice_scatter")
def slice_scatter(
    x: Value, source: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    dim = ops.axis_of(dim, x.rank)
    source = ops.with_shape(ops.cast(source, x.dtype), views.slice_(x, dim, start, end, step).shape)
    count, extent = source.shape[dim], x.shape[dim]
    if count == 0:
        return x
    before = ops.slice_axis(x, dim, 0, start or 0)
    first = before.shape[dim]
    if step == 1:
        after = ops.narrow(x, dim, first + count, extent - first - count)
        return ops.concat([before, source, after], dim)
    if isinstance(step, int) and step >= _FAR_APART:
        rows = ops.arange(count) * step + ops.as_value(first, "int64")
        y = ops.put(ops.move_axis(x, dim, 0), [rows], ops.move_axis(source, dim, 0))
        return ops.move_axis(y, 0, dim)
    offset = ops.positions(x.shape, dim) - first
    written = (offset >= 0) & (offset < count * step) & ops.equal(ops.fmod(offset, step), 0)
    spread = ops.take(source, ops.ravel(ops.clamp(offset / step, 0, as_tensor(count - 1))), dim)
    return ops.where(written, spread, x)


@converts("select_scatter", takes_numbers=True)
def select_scatter(x: Value, source: Value, dim: int, place: Size | Number) -> Value:
    row = ops.cast(source, x.dtype)
    if isinstance(place, Number):
        return ops.move_axis(ops.put(ops.move_axis(x, dim, 0), [place.value], row), 0, dim)
    return ops.put_row(x, dim, place, ops.with_shape(row, ops.select(x, dim, place).shape))


@converts("diagonal_scatter")
def diagonal_scatter(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    return _write(x, views.diagonal(ops.numbered(x.shape), offset, first, second), source)


@converts("as_strided_scatter")
def as_strided_scatter(
    x: Value,
    source: Value,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None,
    *,
    node: Node,
) -> Value:
    return _write(
        x, views.as_strided(ops.numbered(x.shape), shape, strides, offset, node=node), source
    )


@converts("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    mask = ops.broadcast_to(mask, shape)
    if 0 in source.shape:
        source = ops.full((1,), 0, x.dtype)
    ranks = ops.reshape(ops.cumulative("sum", ops.ravel(ops.cast(mask, "int64")), 0), shape)
    return ops.where(mask, ops.take(ops.ravel(source), ops.where(mask, ranks - 1, 0)), x)


@converts("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    return index(ops.ravel(ops.broadcast_to(x, shape)), [ops.ravel(ops.broadcast_to(mask, shape))])


@converts("nonzero")
def nonzero(x: Value) -> Value:
    return ops.nonzero(x)


@converts("repeat_interleave.Tensor")
def repeat_interleave(repeats: Value, *, output_size: Size | None) -> Value:
    """Each index into `repeats`, as often as its entry says."""
    counts = ops.bounded(repeats, 2**62, wrap=False)
    length = ops.data_dim(ops.sum_of(counts)) if output_size is None else output_size
    return ops.cast(_segments(ops.cumulative("sum", counts, 0), length), repeats.dtype)


@converts("_embedding_bag", "_embedding_bag_forward_only", "embedding_bag.padding_idx")
@converts("embedding_bag")
def embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    mode: int,
    weights: Value | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
    *,
    node: Node,
) -> list[Value]:
    """The modes are sum, mean and max."""
    rows, bags = ops.widened(ops.take(table, indices, wrap=False)), offsets.shape[0]
    if weights is not None:
        rows = rows * ops.unsqueeze(ops.widened(weights), 1)
    bags -= include_last_offset
    bag = _segments(offsets, indices.shape[0]) - 1
    if padding_idx is not None and (padding_idx >= 0 or "padding_idx" in str(node.target)):
        bag = ops.where(ops.equal(indices, padding_idx % table.shape[0]), bags, bag)  # A spare bag.
    counts = ops.put(ops.full((bags + 1, 1), 0, rows.dtype), [bag], as_tensor(1, rows.dtype), "add")
    start = ops.full((bags + 1, table.shape[1]), -float("inf") if mode == 2 else 0, rows.dtype)
    y = ops.put(start, [bag], rows, "maximum" if mode == 2 else "add")
    y = ops.where(counts > 0, y / counts if mode == 1 else y, 0)
    return [ops.cast(ops.narrow(y, 0, 0, bags), table.dtype)]


@converts("tril")
def tril(x: Value, diagonal: Size) -> Value:
    return ops.triangle(x, diagonal, upper=False)


@converts("triu")
def triu(x: Value, diagonal: Size) -> Value:
    return ops.triangle(x, diagonal, upper=True)


def _by_axis(x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """Integer indices by the axis that they are for. A mask gives some for each of its axes."""
    found: dict[int, Value] = {}
    axis = 0
    for given in indices:
        if given is not None and _is_mask(given):
            if axis + given.rank > x.rank:
                raise ModelError(f"a mask {given.type} does not fit {x.type}")
            places = ops.nonzero(ops.with_shape(given, x.shape[axis : axis + given.rank]))
            found |= {axis + k: ops.select(places, 1, k) for k in range(given.rank)}
            axis += given.rank
            continue
        if given is not None:
            found[axis] = given
        axis += 1
    return found


def _is_mask(x: Value) -> bool:
    return x.dtype in ("bool", "uint8")


def _adjacent(found: dict[int, Value]) -> bool:
    """Whether the indices' axes stay in place in the result, rather than go to its front."""
    return max(found) - min(found) + 1 == len(found)


def _indexed_first(x: Value, found: dict[int, Value]) -> list[int]:
    return [*found, *(axis for axis in range(x.rank) if axis not in found)]


def _scatter(x: Value, dim: int, indices: Value, source: Operand, combine: str) -> Value:
    if 0 in indices.shape:
        return x
    rows, indices, values = at_least_1d(x), at_least_1d(indices), as_tensor(source, x.dtype)
    at = ops.places_along(indices, dim)
    values = ops.corner(values, indices.shape) if values.rank else values
    return ops.reshape(ops.put(rows, at, values, combine, wrap=False), x.shape)


def _segments(starts: Value, length: Size) -> Value:
    """For each position in `range(length)`, how many of `starts` are at or before it."""
    marks = ops.put(ops.full((length + 1,), 0, "int64"), [starts], as_tensor(1), "add", wrap=False)
    return ops.narrow(ops.cumulative("sum", marks, 0), 0, 0, length)


def _write(x: Value, places: Value, source: Value) -> Value:
    return ops.reshape(ops.put(ops.ravel(x), [places], ops.cast(source, x.dtype)), x.shape)
