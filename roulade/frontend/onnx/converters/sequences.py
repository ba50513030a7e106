"""Sequences and optionals, which exist only while compiling. An empty optional is None."""

from .... import ops
from ....errors import ModelError
from ....ir import Size, Value
from ....ir import sizes as sz
from ....ops.arithmetic import less
from ..partial_evaluation import integers_of, known_size, measured, shape_of, tensor_of
from ..registry import Anything, Item, Tensors, converts
from ..sequences import AnySequence, Packed, Ragged, Stacked, chained, length_of
from .branches import refuse_if
from .indexing import gather


@converts("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@converts("SequenceConstruct")
def construct(*inputs: Value) -> list[Value]:
    return list(inputs)


@converts("SequenceLength")
def length(items: Tensors) -> Value:
    return ops.reshape(tensor_of([length_of(items)]), ())


@converts("SequenceAt")
def at(items: Tensors, position: Value) -> Value:
    position = ops.reshape(position, ())
    if isinstance(items, list):
        if (index := _constant(position, items)) is not None:
            return items[_checked(index, len(items), len(items) - 1)]
        items = chained(items)
    if isinstance(items, Stacked):
        return gather(items.rows, position)
    return items.at(_place(position, items.count, items.count - 1))


@converts("SequenceInsert")
def insert(items: Tensors, x: Value, position: Value | None = None) -> AnySequence:
    if isinstance(items, list):
        if (index := len(items) if position is None else _constant(position, items)) is not None:
            index = _checked(index, len(items), len(items))
            return [*items[:index], x, *items[index:]]
        items = chained(items)
    place = items.count if position is None else _place(position, items.count, items.count)
    if place in (0, items.count):
        return chained(items, [x]) if place == items.count else chained([x], items)
    return chained(items.between(0, place), [x], items.between(place, items.count))


@converts("SequenceErase")
def erase(items: Tensors, position: Value | None = None) -> AnySequence:
    position = ops.constant(-1, "int64") if position is None else position
    if isinstance(items, list):
        if (index := _constant(position, items)) is not None:
            index = _checked(index, len(items), len(items) - 1)
            return items[:index] + items[index + 1 :]
        items = chained(items)
    place = _place(position, items.count, items.count - 1)
    return chained(items.between(0, place), items.between(place + 1, items.count))


@converts("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> AnySequence:
    axis = ops.axis_of(axis, x.rank)
    if split is not None and split.rank > 0:
        return ops.split(x, axis, shape_of(split))
    extent, (each,) = x.shape[axis], [1] if split is None else shape_of(split)
    ops.require(1, each, f"an axis cannot be split into parts of {each}")
    count = sz.ceildiv(extent, each)
    parts: Packed
    if each == 1:
        rows = ops.move_axis(x, axis, 0)
        # As in ONNX Runtime, a `split` of 1 honours `keepdims`. PyTorch writes `unbind` so.
        parts = Stacked(ops.unsqueeze(rows, axis + 1) if keepdims else rows)
    else:
        parts = Ragged(x, axis, ops.minimum(ops.arange(count) * -each + extent, each), each)
    return [parts.at(k) for k in range(count)] if isinstance(count, int) else parts


@converts("ConcatFromSequence")
def concat_from_sequence(items: Tensors, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(items, list):
        return (ops.stack if new_axis else ops.concat)(items, axis)
    if (
        isinstance(items, Ragged)
        and not new_axis
        and ops.axis_of(axis, items.joined.rank) == items.axis
    ):
        return items.joined
    rows = items.rows if isinstance(items, Stacked) else _as_rows(items)
    if new_axis:
        return ops.move_axis(rows, 0, axis)
    return ops.end_to_end(rows, ops.axis_of(axis, rows.rank - 1))


def _as_rows(items: Ragged) -> Value:
    """The tensors must turn out to have one shape after all."""
    shape, axis = items.joined.shape, items.axis
    each = shape[axis] // sz.maximum(items.count, 1)
    refuse_if(ops.max_of(~ops.equal(items.extents, each)), "the tensors to join differ in shape")
    parts = ops.reshape(items.joined, (*shape[:axis], items.count, each, *shape[axis + 1 :]))
    return ops.move_axis(parts, axis, 0)


def _constant(position: Value, items: list[Value]) -> int | None:
    """A position in a list, if it is a constant or has to be one: the ranks may differ."""
    if isinstance(index := known_size(position), int):
        return index
    shapes = {x.shape for x in items}
    uneven = sum(len(set(column)) > 1 for column in zip(*shapes, strict=False))
    packs = len(set(map(len, shapes))) == 1 and uneven <= 1
    return None if packs else integers_of(position)[0]


def _checked(index: int, count: int, last: int) -> int:
    if not -count <= index <= last:
        raise ModelError(f"position {index} is out of range for a sequence of {count}")
    return index + count * (index < 0)


def _place(position: Value, count: Size, last: Size) -> Size:
    """A position, counted from the front."""
    if (place := known_size(position)) is None:
        index = ops.reshape(ops.cast(position, "int64"), ())
        return measured(ops.bounded(ops.where(index < 0, index + count, index), last + 1, False))
    place += count * less(place, 0)
    for low, high in (0, place), (place, last):
        ops.require(low, high, f"a position is out of range for a sequence of {count}")
    return place


@converts("Optional")
def optional(item: Anything = None, *, type: object = None) -> Item:
    return item


@converts("OptionalHasElement")
def has_element(item: Anything = None) -> Value:
    return ops.constant(item is not None)


@converts("OptionalGetElement")
def get_element(item: Anything) -> Item:
    if item is None:
        raise ModelError("the optional is empty")
    return item
