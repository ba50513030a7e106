"""The templates for operators that have a kernel to themselves."""

from contextlib import ExitStack
from functools import partial, reduce
from operator import and_

import numpy as np
from tvm import tirx

from ...codegen import Builder
from ...codegen.statements import Variable
from ...ir import Size, Value
from ...ir.indexing import with_axis
from ...ir.sizes import ceildiv
from ...ops import scalar
from ...ops.elementwise import Elementwise
from ...ops.lookups import Scatter, inside
from ...ops.ordering import ArgSort, Compact
from ...ops.terms import Term
from ...ops.updates import Update
from ..template import Knobs, Template
from .loops import Lanes, portion, shared, sweep

_STRETCH = 32  # So many elements of a mask are passed over at once, if all are false.


def _combine(code: Builder, how: str, x: Value, position: Size, new: Term, at: Lanes) -> None:
    """Stores to `x`. Lanes that the vector before has covered are not combined again."""
    if how != "replace":
        old = code.load(code.memory[x], position)
        new = Elementwise(how).compute(old, new)
        new = new if at.fresh is None else at.fresh.pick(new, old)
    code.store(code.memory[x], position, new)


def _span(code: Builder, rows: Value, share: Size, shares: int) -> list[Term]:
    """The least and the greatest of one thread's share of some indices."""
    low, high = Variable(code, "int64"), Variable(code, "int64")
    low.set(code.integer(2**63 - 1))
    high.set(code.integer(0))
    begin, count = portion(code, rows.count, share, shares)
    with code.loop(count) as i:
        row = code.keep(code.read(rows, (code.name(begin + i, 0, rows.count - 1),)))
        low.set(scalar.minimum(low.get(), row))
        high.set(scalar.maximum(high.get(), row))
    return [low.get(), high.get()]


class InPlace(Template):
    """An `Update`, on one thread: it is a small part, and its blocks go in order."""

    def choices(self) -> dict[str, list[int]]:
        return {"threads": [1]}

    def write(self, code: Builder, knobs: Knobs) -> None:
        node = self.task.anchor
        op, blocks = node.op, node.inputs[1]
        assert isinstance(op, Update)
        shape = blocks.shape
        along = max((k for k in range(1, blocks.rank) if shape[k] != 1), default=None)

        def update(at: Lanes) -> None:
            index = outer if along is None else with_axis(outer, along, at.column)
            position = corner + op.distance(index[1:])
            _combine(code, op.combine, node.output, position, code.read(blocks, index), at)

        with ExitStack() as loops:
            outer = tuple(
                loops.enter_context(code.loop(1 if k == along else n)) for k, n in enumerate(shape)
            )
            corner = op.corner(node, outer[0], code)
            sweep(
                code, 1 if along is None else shape[along], self.target.lanes(blocks.dtype), update
            )


class Opaque(Template):
    def write(self, code: Builder, knobs: Knobs) -> None:
        op = self.task.anchor.op
        if isinstance(op, Scatter):
            self._scatter(code, op, knobs["threads"])
        elif isinstance(op, Compact):
            self._compact(code, op)
        else:
            assert isinstance(op, ArgSort)
            self._sort(code, op, knobs["threads"])

    def _scatter(self, code: Builder, op: Scatter, threads: int) -> None:
        node = self.task.anchor
        (table, rows, updates), result = node.inputs, code.memory[node.output]
        (height, width), lanes = table.shape, self.target.lanes(table.dtype)

        def copy(at: Lanes) -> None:
            code.store(result, at.column, code.read_flat(table, at.column))

        def update(at: Lanes, k: Size, row: Size) -> None:
            position, new = row * width + at.column, code.read(updates, (k, at.column))
            _combine(code, op.combine, node.output, position, new, at)

        def apply(shares: int) -> None:
            with shared(code, rows.count, shares) as k:  # In order, as a row may be named twice.
                row = inside(code.read(rows, (k,)), height)
                sweep(code, width, lanes, partial(update, k=k, row=row))

        spans = code.stack("int64", 2 * threads)
        with shared(code, threads, threads) as share:
            sweep(code, table.count, lanes, copy, (share, threads))
            for end, row in enumerate(_span(code, rows, share, threads) if threads > 1 else ()):
                code.store(spans, 2 * share + end, code.integer(inside(row, height)))
        if threads == 1:
            return apply(1)
        # Threads share the updates if each then has rows of its own, as in a batch of scatters.
        gaps = (code.load(spans, 2 * k - 1) < code.load(spans, 2 * k) for k in range(1, threads))
        are_apart = reduce(and_, gaps, code.integer(rows.count) >= threads)
        code.branch(are_apart, partial(apply, threads), partial(apply, 1))

    def _compact(self, code: Builder, op: Compact) -> None:
        """Every position is stored, and only a true one moves the slot on: no branch to guess."""
        node, slot = self.task.anchor, Variable(code, "int64")
        (mask,), result, count = node.inputs, code.memory[node.output], op.count
        slot.set(code.integer(0))

        def take(first: Size, length: Size, is_checked: bool) -> None:
            def store() -> None:
                code.store(result, code.as_index(slot.get(), count), code.integer(at))
                slot.set(slot.get() + scalar.cast(code.read(mask, (at,)), "int64"))

            with code.loop(length) as i:
                at = code.name(first + i, 0, mask.count - 1)
                code.branch(slot.get() < code.integer(count), store) if is_checked else store()

        def whole() -> None:
            with code.lanes(first, _STRETCH, 0, mask.count - 1) as (at, _):
                has_any = code.keep(code.read(mask, (at,)).in_any_lane())
            has_room = slot.get() + _STRETCH <= code.integer(count)
            sides = (partial(take, first, _STRETCH, is_checked) for is_checked in (False, True))
            code.branch(has_any, lambda: code.branch(has_room, *sides))

        with code.loop(ceildiv(mask.count, _STRETCH)) as stretch:
            first, left = stretch * _STRETCH, mask.count - stretch * _STRETCH
            code.if_at_most(_STRETCH, left, whole, lambda: take(first, left, True))
        filled = code.name(slot.get(), 0, count)
        with code.loop(count - filled) as i:
            code.store(result, filled + i, code.integer(0))

    def _sort(self, code: Builder, op: ArgSort, threads: int) -> None:
        node = self.task.anchor
        (keys,) = node.inputs
        with shared(code, keys.shape[0], threads) as row:
            kind = ord(np.dtype(keys.dtype).kind)
            numbers = row, keys.shape[1], kind, int(op.descending), op.wanted(node)
            pointers = code.pointers[keys], code.pointers[node.output]
            arguments = (*pointers, *(code.integer(number).expr for number in numbers))
            code.add(tirx.Evaluate(tirx.call_extern("int32", "roulade_argsort", *arguments)))
