"""Scatters, updates, sorts and compaction."""

import numpy as np

from ...codegen.grid import GridBuilder
from ...codegen.statements import Variable
from ...ir.indexing import unflatten
from ...ir.sizes import ceildiv, product
from ...ops import scalar
from ...ops.elementwise import Elementwise
from ...ops.lookups import Scatter, inside
from ...ops.ordering import ArgSort
from ...ops.updates import Update
from ..template import Knobs
from .template import GridTemplate, powers

_MOST_OWNERS = 1 << 12
_REREADS = 1 << 22  # What all owners together may read, by default, in excess of the table.


class GridScatter(GridTemplate):
    """An item owns, in one column, every so-manyth row. It copies them, and then goes through all
    the updates in order, so the result is the CPU's even where a row is named twice."""

    def choices(self) -> dict[str, list[int]]:
        height = self.task.typical(self.task.anchor.output.shape[0])
        return super().choices() | {"owners": powers(_MOST_OWNERS, height)}

    def guess(self) -> Knobs:
        table, _, updates = (self.task.typical(x.count) for x in self.task.anchor.inputs)
        most = max(1, (table + _REREADS) // max(1, updates))
        return super().guess() | {"owners": max(n for n in self.space()["owners"] if n <= most)}

    def write_grid(self, code: GridBuilder, knobs: Knobs) -> None:
        node, owners, items = self.task.anchor, knobs["owners"], knobs["items"]
        assert isinstance(node.op, Scatter)
        (table, rows, updates), result = node.inputs, code.memory[node.output]
        height, width = table.shape
        group, item = code.launch(ceildiv(owners * width, items), items)
        with code.below(group * items + item, owners * width) as place:
            owner = code.name(place // width, 0, owners - 1)
            column = code.name(place % width, 0, width - 1)
            with code.strided(height, owner, owners) as row:
                code.store(result, row * width + column, code.read(table, (row, column)))

            def update() -> None:
                position, new = row * width + column, code.read(updates, (k, column))
                if (combine := node.op.combine) != "replace":  # type: ignore[attr-defined]
                    new = Elementwise(combine).compute(code.load(result, position), new)
                code.store(result, position, new)

            with code.loop(rows.count) as k:
                row = inside(code.read(rows, (k,)), height)
                code.branch(code.integer(row % owners).equals(code.integer(owner)), update)


class GridUpdate(GridTemplate):
    """An item has one place in a block, and goes through the blocks in order."""

    def write_grid(self, code: GridBuilder, knobs: Knobs) -> None:
        node, items = self.task.anchor, knobs["items"]
        op, blocks, result = node.op, node.inputs[1], code.memory[node.output]
        assert isinstance(op, Update)
        number, *shape = blocks.shape
        group, item = code.launch(ceildiv(product(shape), items), items)
        with code.below(group * items + item, product(shape)) as place, code.loop(number) as k:
            index = unflatten(place, shape)
            position = op.corner(node, k, code) + op.distance(index)
            new = code.read(blocks, (k, *index))
            if op.combine != "replace":
                new = Elementwise(op.combine).compute(code.load(result, position), new)
            code.store(result, position, new)


class GridSort(GridTemplate):
    """A work group for each row. The network is in codegen/c/dialects.h."""

    def guess(self) -> Knobs:
        width, items = self.task.typical(self.task.anchor.output.shape[1]), self.space()["items"]
        return {"items": next((n for n in items if n >= width), items[-1])}

    def write_grid(self, code: GridBuilder, knobs: Knobs) -> None:
        node = self.task.anchor
        assert isinstance(node.op, ArgSort)
        (keys,) = node.inputs
        row, _ = code.launch(keys.shape[0], knobs["items"])
        numbers = row, keys.shape[1], ord(np.dtype(keys.dtype).kind), int(node.op.descending)
        pointers = code.pointers[keys], code.pointers[node.output]
        code.do("roulade_argsort", *pointers, *(code.integer(n).expr for n in numbers))


class GridCompact(GridTemplate):
    """One work group. Each item counts in its own stretch, and writes behind those before it."""

    def write_grid(self, code: GridBuilder, knobs: Knobs) -> None:
        node, items = self.task.anchor, knobs["items"]
        (mask,), result, count = node.inputs, code.memory[node.output], node.output.count
        _, item = code.launch(1, items)
        length, totals = ceildiv(mask.count, items), code.shared("int64", items)
        slot, total, zero = Variable(code, "int64"), Variable(code, "int64"), code.integer(0)
        slot.set(zero)
        with code.loop(length) as i, code.below(item * length + i, mask.count) as at:
            slot.set(slot.get() + scalar.cast(code.read(mask, (at,)), "int64"))
        code.store(totals, item, slot.get())
        code.barrier()
        slot.set(zero)
        total.set(zero)
        with code.rolled(items) as other:
            total.set(total.get() + code.load(totals, other))
            slot.set((code.integer(other) < code.integer(item)).pick(total.get(), slot.get()))

        def write() -> None:
            code.store(result, code.as_index(slot.get(), count), code.integer(at))
            slot.set(slot.get() + 1)

        with code.loop(length) as i, code.below(item * length + i, mask.count) as at:
            code.branch(code.read(mask, (at,)) & (slot.get() < code.integer(count)), write)
        with code.strided(count, item, items) as k:
            code.branch(code.integer(k) >= total.get(), lambda: code.store(result, k, zero))
