"""What both the knobs and the loops of a matmul rest on: how its operands lie in memory."""

from functools import cached_property

import numpy as np

from ....codegen import Target
from ....ir import Size, Symbol
from ....ir.indexing import any_index, unflatten
from ....ir.sizes import product, stride
from ....ops.views import position
from ....partition import Task
from ...template import Knobs, MatmulTemplate


class Geometry(MatmulTemplate):
    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self.itemsize, self.weight_size = (np.dtype(x.dtype).itemsize for x in self.node.inputs)
        lanes = target.lanes(self.dtype)
        self.lanes = min(lanes, self.columns) if isinstance(self.columns, int) else lanes

    @cached_property
    def run(self) -> Size:
        """How many consecutive k lie at even steps in both operands."""
        a, b = self.node.inputs
        for axis in range(len(self.k_shape)):
            shape = self.k_shape[axis:]
            k = Symbol("term", 0, product(shape) - 1)
            inner, rank = unflatten(k.size, shape), len(shape)
            left = (*any_index(a.shape)[:-rank], *inner)
            right = (*any_index(b.shape)[: -rank - 1], *inner, 0)
            is_even = self.task.packed is not None or stride(position(b, right), k) is not None
            if is_even and stride(position(a, left), k) is not None:
                break
        return product(shape)

    @cached_property
    def rows_are_neighbours(self) -> bool:
        """Whether the left operand lies transposed in memory."""
        row = Symbol("row", 0, self.m - 1)
        index = any_index(self.batch_shape) + unflatten(row.size, self.row_shape)
        place = position(self.node.inputs[0], index + (0,) * len(self.k_shape))
        return self.k != 1 and stride(place, row) == 1

    def panels(self, knobs: Knobs) -> int:
        return -(-self.task.typical(self.columns) // (self.lanes * knobs["vectors"]))

    def last_vectors(self, knobs: Knobs) -> int:
        """Of the last panel. It gets code of its own where that saves a twentieth of the work."""
        whole = knobs["vectors"]
        if self.task.packed is not None or self.task.parts > 1 or not isinstance(self.columns, int):
            return whole
        needed = -(-self.columns // self.lanes)
        return needed % whole if 20 * (-needed % whole) >= needed else whole

    def copies(self, knobs: Knobs) -> bool:
        return self.task.packed is None and bool(knobs["fetch_weights"])
