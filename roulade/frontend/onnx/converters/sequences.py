"""Sequences and optionals, which exist only while compiling: as Python's lists and None."""

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Size, Value
from ....ir import sizes as sz
from ..partial_evaluation import decide, known_size, shape_of, tensor_of
from ..registry import Anything, Appended, Int, Item, Stacked, Tensors, converts, sequence
from .indexing import gather


@converts("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@converts("SequenceConstruct")
def construct(*inputs: Value) -> list[Value]:
    return list(inputs)


@converts("SequenceLength")
def length(items: Anything) -> Value:
    count = items[0].shape[0] if isinstance(items, Stacked) else len(sequence(items))
    return ops.reshape(tensor_of([count]), ())


@converts("SequenceAt")
def at(items: Anything, position: Value) -> Value:
    position = ops.reshape(position, ())
    if isinstance(items, Stacked):
        return gather(items[0], position)
    tensors = sequence(items)
    if isinstance(index := known_size(position), int):
        return tensors[ops.axis_of(index, len(tensors))]
    if len({x.type for x in tensors}) != 1:
        raise UnsupportedError("a position that is not a constant needs tensors of one shape")
    return gather(ops.stack(tensors, 0), position)


@converts("SequenceInsert")
def insert(items: Anything, x: Value, position: Int | None = None) -> list[Value]:
    if isinstance(items, Appended) and position is None:
        return Appended([*items, x])
    tensors = sequence(items)
    index = len(tensors) if position is None else position
    if abs(index) > len(tensors):
        raise ModelError(f"position {index} is out of range for a sequence of {len(tensors)}")
    return [*tensors[:index], x, *tensors[index:]]


@converts("SequenceErase")
def erase(items: Tensors, position: Int = -1) -> list[Value]:
    index = ops.axis_of(position, len(items))
    return items[:index] + items[index + 1 :]


@converts("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    extent = x.shape[ops.axis_of(axis, x.rank)]
    counts: list[Size] = [1] if split is None else shape_of(split)
    if split is None or split.rank == 0:
        (each,) = counts
        ops.require(1, each, f"an axis cannot be split into parts of {each}")
        parts = decide(sz.ceildiv(extent, each), "the length of the sequence")
        counts = [each] * (parts - 1) + [extent - each * (parts - 1)] if parts else []
    pieces = ops.split(x, axis, counts)
    return [ops.squeeze(v, axis) for v in pieces] if split is None and not keepdims else pieces


@converts("ConcatFromSequence")
def concat_from_sequence(items: Anything, *, axis: int, new_axis: int = 0) -> Value:
    if not isinstance(items, Stacked):
        return (ops.stack if new_axis else ops.concat)(sequence(items), axis)
    if new_axis:
        return ops.move_axis(items[0], 0, axis)
    axis = ops.axis_of(axis, items[0].rank - 1)
    x = ops.move_axis(items[0], 0, axis)
    return ops.reshape(
        x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    )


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
