"""Matmuls and determinants."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .... import ops
from ....errors import ModelError
from ....ir import Size, Value
from ....ir import sizes as sz
from ....ops import solvers
from ..registry import converts

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@converts("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@converts("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if ops.is_float(x.dtype) or factor.is_integer():
            return x if factor == 1 else x * factor
        return ops.cast(x, "float64") * factor

    if b.rank != 2:
        raise ModelError(f"B must be a matrix, got {b.type}")
    left = ops.swap_axes(a) if transA and a.rank > 1 else a
    y = scaled(ops.matmul(ops.widened(left), ops.widened(ops.swap_axes(b) if transB else b)), alpha)
    if c is not None and beta != 0:
        shift = ops.broadcast_to(scaled(ops.widened(c), beta), y.shape)
        common = shift.dtype if ops.is_float(shift.dtype) else y.dtype
        y = ops.cast(y, common) + ops.cast(shift, common)
    return ops.cast(y, a.dtype)


class Labelled(NamedTuple):
    """A tensor whose axes have distinct labels."""

    value: Value
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Value:
        """With these axes in this order. Others are summed over, and new ones have extent 1."""
        kept = [label for label in self.labels if label in labels]
        x = ops.sum_of(self.value, [k for k, name in enumerate(self.labels) if name not in kept])
        x = ops.transpose(x, [kept.index(label) for label in labels if label in kept])
        return ops.unsqueeze(x, [k for k, label in enumerate(labels) if label not in kept])


@converts("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise ModelError(f"the equation {equation!r} does not fit {len(inputs)} inputs")
    labels = [_labels(term, x.rank) for term, x in zip(terms, inputs, strict=True)]
    used = [label for own in labels for label in own]
    dots = len({label for label in used if not label.isalpha()})
    if not arrow:
        right = "..." + "".join(sorted(c for c in used if c.isalpha() and used.count(c) == 1))
    result = _labels(right, len(right) + (dots - 3 if "..." in right else 0))
    if len(set(result)) < len(result) or not set(result) <= set(used):
        raise ModelError(f"the result of {equation!r} repeats a label or has a new one")
    product, *others = map(_diagonal, map(ops.widened, inputs), labels)
    for k, other in enumerate(others):
        needed = {*result, *(label for later in others[k + 1 :] for label in later.labels)}
        product = _multiply(product, other, needed)
    return ops.cast(product.arranged(result), inputs[0].dtype)


def _labels(term: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from the back, so that they broadcast."""
    if match := _TERM.fullmatch(term):
        before, ellipsis, after = match.groups()
        extra = rank - len(before + after)
        if extra == 0 or (ellipsis and extra > 0):
            return [*before, *map(str, range(-extra, 0)), *after]
    raise ModelError(f"the term {term!r} does not fit a tensor of rank {rank}")


def _diagonal(x: Value, labels: list[str]) -> Labelled:
    extents: dict[str, Size] = {}
    for label, extent in zip(labels, x.shape, strict=True):
        message = f"the axes of {x.type} that are labelled {label!r} differ"
        ops.require_equal(extents.setdefault(label, extent), extent, message)
    own = list(extents)
    return Labelled(
        ops.view(x, extents.values(), lambda *i: (i[own.index(c)] for c in labels)), own
    )


def _multiply(a: Labelled, b: Labelled, needed: set[str]) -> Labelled:
    shared = [label for label in a.labels if label in b.labels]
    batch, depth = [c for c in shared if c in needed], [c for c in shared if c not in needed]
    rows, columns = ([c for c in x.labels if c in needed and c not in shared] for x in (a, b))
    if not depth:
        labels = batch + rows + columns
        return Labelled(a.arranged(labels) * b.arranged(labels), labels)
    x, y, count = a.arranged(batch + depth + rows), b.arranged(batch + depth + columns), len(shared)
    common = ops.broadcast_shapes(x.shape[:count], y.shape[:count])
    x, y = (ops.broadcast_to(v, common + v.shape[count:]) for v in (x, y))
    width = y.shape[count:]
    x = Labelled(x, batch + depth + rows).arranged(batch + rows + depth)
    z = ops.contract(x, ops.reshape(y, (*common, sz.product(width))), len(batch))
    return Labelled(ops.reshape(z, z.shape[:-1] + width), batch + rows + columns)


@converts("Det")
def determinant(x: Value) -> Value:
    if x.rank < 2:
        raise ModelError(f"expected matrices, got {x.type}")
    order, message = x.shape[-1], f"expected square matrices, got {x.type}"
    square = ops.with_shape(ops.widened(x), (*x.shape[:-2], order, order), message)
    pivots = solvers.signed_pivots(*solvers.lu_factor(square))
    return ops.cast(ops.reduce("prod", pivots, -1), x.dtype)
