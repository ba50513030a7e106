"""Sequences whose length is not a constant, and how sequences pass through loops and branches.

A sequence of constant length is a Python list of its tensors. Any other is packed into tensors.
A loop that appends to one thus extends a carried tensor, which is a scan output if it is not read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ... import ops
from ...errors import ModelError, UnsupportedError
from ...ir import Size, Type, Value
from ...ir.indexing import with_axis
from .partial_evaluation import measured, tensor_of


@dataclass(frozen=True)
class Stacked:
    """Tensors of one shape, as the rows of one."""

    rows: Value

    @property
    def count(self) -> Size:
        return self.rows.shape[0]

    def at(self, index: Size) -> Value:
        return ops.select(self.rows, 0, index)

    def between(self, start: Size, stop: Size) -> Stacked:
        return Stacked(ops.narrow(self.rows, 0, start, stop - start))


@dataclass(frozen=True)
class Ragged:
    """Tensors that differ in one axis, concatenated along it."""

    joined: Value
    axis: int
    extents: Value  # A vector, with each tensor's own.
    chunk: Size | None = None  # The extent of all but the last, if they are known to have one.

    @property
    def count(self) -> Size:
        return self.extents.shape[0]

    def at(self, index: Size) -> Value:
        return self.between(index, index + 1).joined

    def between(self, start: Size, stop: Size) -> Ragged:
        extents = ops.narrow(self.extents, 0, start, stop - start)
        joined = ops.slice_axis(self.joined, self.axis, self._start(start), self._start(stop))
        return Ragged(joined, self.axis, extents)

    def _start(self, index: Size) -> Size:
        if index == self.count:
            return self.joined.shape[self.axis]
        if self.chunk is not None:
            return index * self.chunk
        return measured(ops.sum_of(ops.narrow(self.extents, 0, 0, index)))


@dataclass(frozen=True)
class Flag:
    """One bool whose rank depends on a branch, as from TorchScript's `a and bool(tensor)`."""

    scalar: Value


Packed: TypeAlias = Stacked | Ragged
AnySequence: TypeAlias = list[Value] | Packed
# What a name in a model stands for: a tensor, a sequence, a flag, or an optional that is empty.
Item: TypeAlias = Value | AnySequence | Flag | None


def length_of(items: AnySequence) -> Size:
    return len(items) if isinstance(items, list) else items.count


# Each form says which tensors stand for a name in a loop or a branch.


@dataclass(frozen=True)
class AsItself:
    def pack(self, x: Any) -> list[Value]:
        return [x]

    def unpack(self, values: Iterator[Value]) -> Value:
        return next(values)


@dataclass(frozen=True)
class AsFlag:
    def pack(self, x: Any) -> list[Value]:
        return [x.scalar if isinstance(x, Flag) else ops.reshape(x, ())]

    def unpack(self, values: Iterator[Value]) -> Flag:
        return Flag(next(values))


@dataclass(frozen=True)
class AsList:
    count: int

    def pack(self, items: Any) -> list[Value]:
        return list(items)

    def unpack(self, values: Iterator[Value]) -> list[Value]:
        return [next(values) for _ in range(self.count)]


@dataclass(frozen=True)
class AsRows:
    row: Type

    def pack(self, *parts: Any) -> list[Value]:
        """Several sequences are packed as one."""
        rows = [ops.full((0, *self.row.shape), 0, self.row.dtype)]
        for part in parts:
            if isinstance(part, Stacked):
                rows.append(part.rows)
            else:
                rows += (ops.unsqueeze(x, 0) for x in part)
        return [ops.concat(rows, 0)]

    def unpack(self, values: Iterator[Value]) -> Stacked:
        return Stacked(next(values))


@dataclass(frozen=True)
class AsPieces:
    empty: Type  # A piece of extent 0.
    axis: int

    def pack(self, *parts: Any) -> list[Value]:
        """Several sequences are packed as one."""
        pieces, extents = [ops.full(self.empty.shape, 0, self.empty.dtype)], [tensor_of([])]
        for part in parts:
            if isinstance(part, Ragged):
                pieces.append(part.joined)
                extents.append(part.extents)
            elif isinstance(part, Stacked):
                pieces.append(ops.end_to_end(part.rows, self.axis))
                extent = tensor_of([part.rows.shape[1 + self.axis]])
                extents.append(ops.broadcast_to(extent, (part.count,)))
            else:
                pieces += part
                extents.append(tensor_of([x.shape[self.axis] for x in part]))
        return [ops.concat(pieces, self.axis), ops.concat(extents, 0)]

    def unpack(self, values: Iterator[Value]) -> Ragged:
        return Ragged(next(values), self.axis, next(values))


Form: TypeAlias = AsItself | AsFlag | AsList | AsRows | AsPieces


def form_of(items: Sequence[Item], varies: Callable[[Size], bool]) -> Form:
    """The simplest form that holds each of some items."""
    ranks = {x.rank if isinstance(x, Value) else None for x in items}
    if all(map(_is_flag, items)) and (len(ranks) > 1 or None in ranks):
        return AsFlag()
    if None not in ranks:
        return AsItself()
    parts = [item for item in items if isinstance(item, list | Packed)]
    if len(parts) < len(items):
        raise UnsupportedError("a loop or a branch must give tensors, or sequences, every time")
    lengths = {len(part) if isinstance(part, list) else None for part in parts}
    length = lengths.pop()
    return _packed_form(parts, varies) if lengths or length is None else AsList(length)


def _is_flag(x: Item) -> bool:
    return isinstance(x, Flag) or (isinstance(x, Value) and x.dtype == "bool" and x.count == 1)


def flag_of(x: Item) -> Flag:
    """What logic on a flag gives."""
    if not _is_flag(x):
        raise UnsupportedError("a bool whose rank depends on a branch can only be a condition")
    return Flag(*AsFlag().pack(x))


def pack(forms: Sequence[Form], items: Sequence[Item]) -> list[Value]:
    return [x for form, item in zip(forms, items, strict=True) for x in form.pack(item)]


def unpack(forms: Sequence[Form], values: Sequence[Value]) -> list[Item]:
    rest = iter(values)
    return [form.unpack(rest) for form in forms]


def _packed_form(parts: Sequence[AnySequence], varies: Callable[[Size], bool]) -> AsRows | AsPieces:
    """One for all their tensors. An extent that `varies` differs even from itself."""
    types, uneven = list[Type](), set[int]()
    for part in parts:
        if isinstance(part, Stacked):
            types.append(Type(part.rows.shape[1:], part.rows.dtype))
        elif isinstance(part, Ragged):
            types.append(part.joined.type)
            uneven.add(part.axis)
        else:
            types += (x.type for x in part)
    if len({x.dtype for x in types}) != 1:
        raise ModelError(f"a sequence must hold tensors of one dtype, got {types}")
    shapes, (shape, dtype) = [x.shape for x in types], types[0]
    columns = enumerate(zip(*shapes, strict=False))
    uneven |= {k for k, column in columns if len(set(column)) > 1 or varies(column[0])}
    if len(uneven) > 1 or len(set(map(len, shapes))) > 1:
        raise UnsupportedError(
            "the tensors of a sequence whose length is not a constant may differ in one extent "
            f"only, got {list(dict.fromkeys(types))}"
        )
    if not uneven:
        return AsRows(types[0])
    (axis,) = uneven
    return AsPieces(Type(with_axis(shape, axis, 0), dtype), axis)


def chained(*parts: AnySequence) -> Packed:
    form = _packed_form(parts, lambda _: False)
    return form.unpack(iter(form.pack(*parts)))
