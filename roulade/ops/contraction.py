"""Matmuls. Convolutions and attention use the same primitive, on views."""

from dataclasses import dataclass

import numpy as np

from ..errors import ModelError
from ..ir import Node, Shape, Size, Type, Value, emit
from ..ir.sizes import product
from .bits import FromBfloat16
from .checks import require_equal
from .elementwise import Cast, cast
from .primitive import Kind, Primitive, static
from .reductions import sum_of, widened
from .terms import Term
from .views import (
    broadcast_shapes,
    broadcast_to,
    full,
    move_axis,
    reshape,
    select,
    swap_axes,
    unsqueeze,
    view,
)

PART_LIMIT = 8  # Of a result that one kernel splits and recombines. Each needs its own registers.


@dataclass(frozen=True)
class Contract(Primitive):
    """`a[*B, *M, *K]` times `b[*B, *K, N]` gives `[*B, *M, N]`; `B` has `batch` axes.

    A constant `b` may have a narrower dtype than `a`, and is widened as it is read. Beside
    float32, its uint16 are the bits of bfloat16.
    """

    batch: int
    kind = Kind.MATMUL

    @property
    def name(self) -> str:
        return "matmul"

    def extents(self, node: Node) -> tuple[Shape, Shape, Shape, Size]:
        """B, M, K and N."""
        a, b = node.inputs
        depth = b.shape[self.batch : -1]
        return b.shape[: self.batch], a.shape[self.batch : -len(depth)], depth, b.shape[-1]

    def infer(self, node: Node) -> list[Type]:
        batch, rows, _, columns = self.extents(node)
        return [Type((*batch, *rows, columns), node.inputs[0].dtype)]

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        *groups, n = self.extents(node)
        b, m, k, n = static((*map(product, groups), n))
        left, right = arrays
        right = widening(right.dtype.name, left.dtype.name).fold(node, right)
        result = left.reshape(b, m, k) @ right.reshape(b, k, n)
        return result.reshape(static(node.output.shape))

    def lift(self, operands: list[Value]) -> Value:
        a, b = operands
        if b.shape[0] != 1:
            return contract(broadcast_to(a, b.shape[:1] + a.shape[1:]), b, self.batch + 1)
        # The trips become more rows of one matmul.
        rows = contract(move_axis(a, 0, self.batch), select(b, 0, 0), self.batch)
        return move_axis(rows, self.batch, 0)

    def flops(self, node: Node) -> Size:
        return 2 * node.output.count * product(self.extents(node)[2])


def widening(stored: str, dtype: str) -> FromBfloat16 | Cast:
    """What gives the value of a `Contract`'s weight, from the dtype that it is stored in."""
    return FromBfloat16() if (stored, dtype) == ("uint16", "float32") else Cast(dtype)


def widen_weight(weight: Term, dtype: str) -> Term:
    return widening(weight.dtype, dtype).compute(weight)


def contract(a: Value, b: Value, batch: int = 0) -> Value:
    """See `Contract`."""
    depth = b.shape[batch:-1]
    message = f"{a.type} and {b.type} cannot be multiplied"
    if a.dtype != b.dtype or a.dtype == "bool" or a.rank < b.rank - 1:
        raise ModelError(message)
    rows = a.shape[batch : -len(depth)]
    shape = (*b.shape[:batch], *rows, *depth)
    for own, wanted in zip(a.shape, shape, strict=True):
        require_equal(own, wanted, message)
    result = (*b.shape[:batch], *rows, b.shape[-1])
    if 0 in a.shape or 0 in b.shape:
        return full(result, 0, a.dtype)
    left, right = widened(view(a, shape, lambda *index: index)), widened(b)
    if b.shape[-1] != 1:
        return cast(emit(Contract(batch), [left, right])[0], a.dtype)
    # One column leaves a matmul's vectors empty. A reduction fills them.
    column = reshape(right, (*b.shape[:batch], *(1,) * len(rows), *depth))
    return cast(reshape(sum_of(left * column, range(-len(depth), 0)), result), a.dtype)


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `a @ b`."""
    if a.rank == 0 or b.rank == 0:
        raise ModelError(f"{a.type} and {b.type} cannot be multiplied")
    if b.rank == 1:
        return select(matmul(a, unsqueeze(b, 1)), -1, 0)
    if a.rank == 1:
        return select(matmul(unsqueeze(a, 0), b), -2, 0)
    if a.data is not None and b.data is None and a.shape[-2] != 1:
        # A weight belongs on the right, where it is packed.
        return swap_axes(matmul(swap_axes(b), swap_axes(a)))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = broadcast_to(a, batch + a.shape[-2:])
    # The batch axes that `b` does not vary along, from the back, count as rows.
    own = (1,) * (len(batch) + 2 - b.rank) + b.shape[:-2]
    used = max((axis + 1 for axis, extent in enumerate(own) if extent != 1), default=0)
    b = reshape(b, own[:used] + b.shape[-2:])
    return contract(a, broadcast_to(b, batch[:used] + b.shape[-2:]), used)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """`x @ weight.T + bias`."""
    y = matmul(widened(x), widened(swap_axes(weight) if weight.rank > 1 else weight))
    return cast(y if bias is None else y + widened(bias), x.dtype)
