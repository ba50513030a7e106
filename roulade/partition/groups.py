"""A set of nodes that will be one kernel, and which further nodes it can take.

A group's anchor, if it has one, is a matmul or a reduction. The kernel computes the anchor a tile
at a time, so another node can join only if each of its elements needs one tile alone:

- After a reduction, a tile is a row. Any number of reductions and elementwise nodes follow it.
- After a matmul of N columns, a tile is the same few columns from each of `parts` equal ranges.
  That is the rule that makes one kernel of a matmul that is split into gates and recombined.
- A sparse matmul sums with its rows in vectors, so it can end by writing its result transposed.
"""

import math
from dataclasses import dataclass, field

from ..ir import Node, Size, Value
from ..ir.indexing import any_index, broadcast_index, flatten
from ..ir.sizes import divide
from ..ops.contraction import PART_LIMIT, Contract
from ..ops.elementwise import Pointwise
from ..ops.patterns import is_sparse
from ..ops.primitive import Kind, Primitive
from ..ops.views import Copy, base_of, position

NODE_LIMIT = 96  # Bounds the time to compile one kernel.


def kind_of(node: Node) -> Kind | None:
    return node.op.kind if isinstance(node.op, Primitive) else None


def transposes(node: Node | None, rows: Size, columns: Size) -> bool:
    """Whether a node copies a matrix of this shape, transposed."""
    if node is None or not isinstance(node.op, Copy) or node.output.shape != (columns, rows):
        return False
    (x,), (column, row) = node.inputs, any_index(node.output.shape)
    return base_of(x).count == x.count and position(x, (column, row)) == row * columns + column


@dataclass(eq=False)
class Group:
    nodes: list[Node]
    kind: Kind | None  # None for a node that is no kernel, such as a loop.
    rows: Size = 1
    columns: Size = 1  # Of one part of a matmul.
    parts: int = 1
    ended: bool = False
    # Every group has a higher level than those that it reads, and so there is no cycle.
    level: int = 0
    ceiling: float = math.inf  # The lowest level among its readers.
    values: set[Value] = field(default_factory=set)

    @classmethod
    def start(cls, node: Node) -> "Group":
        group = cls([node], kind_of(node), values=set(node.outputs))
        if group.kind is Kind.REDUCE:
            group.rows = node.output.count
        elif group.kind is Kind.MATMUL:
            group.columns = node.output.shape[-1]
            group.rows = node.output.count // group.columns
        return group

    def take(self, node: Node) -> bool:
        """Adds a node that reads the group, if one kernel can compute both."""
        reduces = kind_of(node) is Kind.REDUCE
        if not (reduces or isinstance(node.op, Pointwise | Copy)) or len(self.nodes) >= NODE_LIMIT:
            return False
        if self.ended:
            return False
        domain = node.inputs[0] if reduces else node.output
        if self.kind is Kind.ELEMENTWISE:
            fits = (
                self._shifts(node, domain, 1) == {0} and domain.count == self.nodes[0].output.count
            )
            if fits and reduces:
                self.kind, self.rows = Kind.REDUCE, node.output.count
        elif self.kind is Kind.REDUCE:
            same_rows = not reduces or node.output.count == self.rows
            fits = same_rows and None not in self._shifts(node, domain, self.rows)
        else:
            fits = self.kind is Kind.MATMUL and not reduces
            fits = fits and (self._split_for(node) or self._end_with(node))
        if fits:
            self.nodes.append(node)
            self.values.update(node.outputs)
        return fits

    def _end_with(self, node: Node) -> bool:
        matmul = self.nodes[0]
        if self.parts == 1 and type(matmul.op) is Contract and is_sparse(matmul.inputs[1]):
            self.ended = transposes(node, self.rows, self.columns)
        return self.ended

    def _split_for(self, node: Node) -> bool:
        shifts = self._shifts(node, node.output, self.rows)
        whole, width = self.columns * self.parts, node.output.count // self.rows
        if not isinstance(whole, int) or not isinstance(width, int):
            return shifts == {0} and width == whole
        assert isinstance(self.columns, int)
        columns = math.gcd(self.columns, width, *(shift or 0 for shift in shifts))
        if None in shifts or whole // columns > PART_LIMIT:
            return False
        self.columns, self.parts = columns, whole // columns
        return True

    def _shifts(self, node: Node, domain: Value, rows: Size) -> set[int | None]:
        """For each read of the group, how many columns it lies to the right of the reader.

        None stands for a read of another row, or at a distance that varies.
        """
        width, uneven = divide(domain.count, rows)
        if uneven != 0:
            return {None}
        index, shifts = any_index(domain.shape), set[int | None]()
        for x in node.inputs:
            base = base_of(x)
            if base not in self.values:
                continue
            if x is base and x.shape == domain.shape:
                shifts.add(0)
                continue
            row, column = divide(flatten(index, domain.shape), width)
            read_width = base.count // rows
            read_row, read_column = divide(position(x, broadcast_index(index, x.shape)), read_width)
            shift = 0 if read_width == 1 and self.kind is Kind.REDUCE else read_column - column
            shifts.add(shift if read_row == row and isinstance(shift, int) else None)
        return shifts
