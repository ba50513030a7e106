"""The templates for operators that have a kernel to themselves."""

import numpy as np
from tvm import tirx

from ...codegen import Builder
from ...ops.elementwise import Elementwise
from ...ops.lookups import Scatter, inside
from ...ops.sequences import ArgSort
from ..template import Knobs, Template
from .loops import Lanes, shared, sweep


class Opaque(Template):
    def write(self, code: Builder, knobs: Knobs) -> None:
        op = self.task.anchor.op
        if isinstance(op, Scatter):
            self._scatter(code, op, knobs["threads"])
        else:
            assert isinstance(op, ArgSort)
            self._sort(code, op, knobs["threads"])

    def _scatter(self, code: Builder, op: Scatter, threads: int) -> None:
        node = self.task.anchor
        (table, rows, updates), result = node.inputs, code.memory[node.output]
        (height, width), lanes = table.shape, self.target.lanes(table.dtype)

        def copy(at: Lanes) -> None:
            code.store(result, at.column, code.read_flat(table, at.column))

        def update(at: Lanes) -> None:
            position, new = row * width + at.column, code.read(updates, (k, at.column))
            if op.combine != "replace":
                old = code.load(result, position)
                new = Elementwise(op.combine).compute(old, new)
                new = new if at.fresh is None else at.fresh.pick(new, old)
            code.store(result, position, new)

        with shared(code, threads, threads) as share:
            sweep(code, table.count, lanes, copy, (share, threads))
        with code.loop(rows.count) as k:  # In order, since a row may be named twice.
            row = inside(code.read(rows, (k,)), height)
            sweep(code, width, lanes, update)

    def _sort(self, code: Builder, op: ArgSort, threads: int) -> None:
        node = self.task.anchor
        (keys,) = node.inputs
        with shared(code, keys.shape[0], threads) as row:
            numbers = row, keys.shape[1], ord(np.dtype(keys.dtype).kind), int(op.descending)
            pointers = code.pointers[keys], code.pointers[node.output]
            arguments = (*pointers, *(code.integer(number).expr for number in numbers))
            code.add(tirx.Evaluate(tirx.call_extern("int32", "roulade_argsort", *arguments)))
