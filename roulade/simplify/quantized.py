"""Has a matmul read a quantised weight as it is stored.

Whatever wrote a model, its quantised operands come to `(codes - zero) * scale`, seen through views
and padding. If both have that form, the matmul is one of integers, and the zero points come out:

    sum (a - za) (b - zb) = sum a b - za sum (b - zb) - zb sum a

If only the weight has, it is kept in blocks, and the matmul stays one of floats.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from .. import ops
from ..ir import Graph, Node, Value, emit
from ..ir.control import size_symbols
from ..ir.rewrite import rewrite
from ..ir.sizes import product
from ..ops.blocks import Blocks
from ..ops.concatenation import Concat
from ..ops.contraction import Contract
from ..ops.elementwise import Cast, Elementwise
from ..ops.lookups import Gather
from ..ops.primitive import FOLD_LIMIT, Primitive, identity_of, static
from ..ops.quantized import LONGEST, BlockMatmul, IntegerMatmul, block_matmul, block_weight, centred
from ..ops.views import View, base_of
from .weights import LARGE

_T = TypeVar("_T")

_BLOCK_SIZES = (256, 128, 64, 32, 16, 8)
_DEEPEST = 12  # Operators between a matmul and the codes of its operand.
_DECODING = View, Cast, Elementwise, Concat  # What those may be.


class Affine(NamedTuple):
    """`(codes - zero) * scale`. The zero point and the scale are scalars, or have its shape."""

    codes: Value
    zero: Value | None = None
    scale: Value | None = None

    def through(self, move: Callable[[Value], Value]) -> "Affine":
        zero, scale = (x if x is None or x.rank == 0 else move(x) for x in self[1:])
        return Affine(move(self.codes), zero, scale)


class _Weight(NamedTuple):
    """Arrays of [*batch, K, N]. The codes are unsigned."""

    codes: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray
    names: frozenset[str]


class _Once(dict[Hashable, Any]):
    """Converts a weight once, though each matmul that reads it widens and views it for itself."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, Value] = {}

    def _first_like(self, x: Value, depth: int = _DEEPEST) -> Value:
        """The first value seen that is computed in the same way from the same constants."""
        if x not in self._firsts:
            node, key = x.node or x.recipe, cast(Hashable, x)
            if node and depth and isinstance(node.op, _DECODING):
                key = node.op, *(self._first_like(y, depth - 1) for y in node.inputs)
            elif x.data is not None:
                key = identity_of(x.data), x.names
            self._firsts[x] = self._firsts.setdefault(key, x)
        return self._firsts[x]

    def __call__(self, convert: Callable[..., _T], x: Value, *rest: Hashable) -> _T:
        key = convert, self._first_like(x), *rest
        if key not in self:
            self[key] = convert(x, *rest)
        return cast(_T, self[key])


def keep_quantized(graph: Graph) -> None:
    once = _Once()

    def rule(node: Node) -> list[Value] | None:
        op = node.op
        if (
            type(op) is Contract
            and isinstance(k := product(op.extents(node)[2]), int)
            and k <= LONGEST
        ):
            a, b = node.inputs
            x = _affine(a)
            if x and _by_tensor(x) and (integers := once(_as_integers, b, op.batch)):
                return [_in_integers(node, x, *integers)]
            if op.batch == 0 and b.dtype == "float32" and (blocks := once(_as_blocks, b)):
                return [block_matmul(a, *blocks, depth=b.rank - 1)]
        return _in_floats(node, once)

    rewrite(graph, rule)


def widen_quantized(graph: Graph) -> None:
    """For a GPU, which has no kernels for quantised weights."""
    rewrite(graph, partial(_in_floats, once=_Once(), decodes=True))


def _in_floats(node: Node, once: _Once, decodes: bool = False) -> list[Value] | None:
    op = node.op
    if isinstance(op, Gather):
        return _looked_up(node)
    if isinstance(op, BlockMatmul) and decodes:
        weight = once(_decoded, node.inputs[1], op.blocks, op.extents(node)[2])
        return emit(Contract(0), [node.inputs[0], weight])
    if type(op) is not Contract:
        return None
    wide = (once(_widened, x) if x.node else None for x in node.inputs)
    operands = [x if y is None else y for x, y in zip(node.inputs, wide, strict=True)]
    return None if operands == node.inputs else emit(op, operands)


def _affine(x: Value, depth: int = _DEEPEST) -> Affine | None:
    """What has folded is followed as well. The nodes that this emits may stay unused."""
    node = x.node or x.recipe
    if node is None or depth == 0 or x.dtype not in ("float32", "int32"):
        return None
    op, inputs = node.op, node.inputs
    if isinstance(op, Cast) and inputs[0].dtype in ("int8", "uint8"):
        return Affine(inputs[0])
    if isinstance(op, Cast):
        return _affine(inputs[0], depth - 1) if inputs[0].dtype == "int32" else None
    if isinstance(op, View):
        inner = _affine(inputs[0], depth - 1)
        return inner and inner.through(lambda y: emit(op, [y])[0])
    if isinstance(op, Concat):
        return _padded(op, inputs, depth - 1)
    if op != Elementwise("sub") and (op, x.dtype) != (Elementwise("mul"), "float32"):
        return None
    for first, other in (inputs, inputs[::-1])[: 1 if op.name == "sub" else 2]:
        inner = _affine(first, depth - 1) if first.shape == x.shape else None
        if inner is None or inner.scale is not None:
            continue
        if op.name == "mul":
            return inner._replace(scale=_parameter(other, x))
        if inner.zero is None and (zero := _zero_point(other, inner.codes.dtype)) is not None:
            return inner._replace(zero=_parameter(zero, x))
    return None


def _parameter(x: Value, like: Value) -> Value:
    if base_of(x).count == 1:
        return ops.reshape(base_of(x), ())
    return ops.broadcast_to(x, like.shape)


def _zero_point(x: Value, dtype: str) -> Value | None:
    """`x` in the dtype of the codes, if that is sure to hold it."""
    base = base_of(x)
    if base.data is not None:
        with np.errstate(all="ignore"):
            codes = base.data.astype(dtype)
        found = ops.constant(codes) if np.array_equal(codes, base.data) else None
    else:
        is_cast = base.node and isinstance(base.op, Cast) and base.node.inputs[0].dtype == dtype
        found = base.node.inputs[0] if base.node and is_cast else None
    return found if found is None or x is base or x.op is None else emit(x.op, [found])[0]


def _padded(op: Concat, parts: list[Value], depth: int) -> Affine | None:
    """Padding with zeros is padding the codes with the zero point."""
    given = [x for x in parts if (data := base_of(x).data) is None or data.any()]
    inner = _affine(given[0], depth) if len(given) == 1 else None
    if inner is None or not _by_tensor(inner):
        return None
    zero = ops.constant(0, inner.codes.dtype) if inner.zero is None else inner.zero
    codes = [inner.codes if x is given[0] else ops.broadcast_to(zero, x.shape) for x in parts]
    return inner._replace(codes=emit(op, codes)[0])


def _by_tensor(x: Affine) -> bool:
    return all(y is None or y.rank == 0 for y in x[1:])


def _weight(x: Value, batch: int) -> _Weight | None:
    if (found := _affine(x)) is None:
        return None
    zero = ops.constant(0, "int8") if found.zero is None else found.zero
    scale = ops.constant(1, "float32") if found.scale is None else found.scale
    codes, zeros, scales = map(_evaluated, (found.codes, zero, scale))
    if codes is None or zeros is None or scales is None:
        return None
    if not np.isfinite(scales).all():
        return None
    if codes.dtype == "int8":
        codes, zeros = (y.view("uint8") ^ np.uint8(128) for y in (codes, zeros))
    shape = *codes.shape[:batch], -1, codes.shape[-1]
    codes, zeros, scales = (
        np.broadcast_to(y, codes.shape).reshape(shape) for y in (codes, zeros, scales)
    )
    return _Weight(codes, zeros, scales, base_of(found.codes).names)


def _is_even(x: np.ndarray, size: int) -> bool:
    """Whether all elements of each block along K are equal."""
    if x.strides[-2] == 0:
        return True
    return np.array_equal(x[..., ::size, :].repeat(size, -2)[..., : x.shape[-2], :], x)


def _as_integers(x: Value, batch: int) -> tuple[Value, np.ndarray, np.ndarray, np.ndarray] | None:
    """int8 codes, and each column's zero point, scale, and sum of `codes - zero`."""
    weight = _weight(x, batch)
    if weight is None or not all(_is_even(y, y.shape[-2]) for y in (weight.zeros, weight.scales)):
        return None
    codes = (weight.codes ^ np.uint8(128)).view("int8")
    zeros = weight.zeros[..., 0, :].astype("int32") - 128
    sums = codes.sum(-2, "int32") - codes.shape[-2] * zeros
    stored = ops.constant(codes.reshape(static(x.shape)), names=weight.names)
    return stored, zeros, weight.scales[..., 0, :], sums


def _in_integers(
    node: Node, x: Affine, weight: Value, zeros: np.ndarray, scales: np.ndarray, sums: np.ndarray
) -> Value:
    assert isinstance(node.op, Contract)
    groups, rows, depth, _ = node.op.extents(node)

    def by_column(numbers: np.ndarray) -> Value:
        if (numbers == numbers.flat[0]).all():
            return ops.constant(numbers.flat[0])
        return ops.constant(numbers.reshape(*static(groups), *(1,) * len(rows), -1))

    codes, zero = x.codes, ops.constant(0, x.codes.dtype) if x.zero is None else x.zero
    if codes.dtype == "int8":
        codes, zero = _unsigned(codes), _unsigned(zero)
    (total,) = emit(IntegerMatmul(node.op.batch), [codes, weight])
    if zero.data is None or zero.data.any():
        total = total - ops.cast(zero, "int32") * by_column(sums)
    if zeros.any():
        summed = ops.sum_of(ops.cast(codes, "int32"), range(-len(depth), 0))
        total = total - ops.unsqueeze(summed, -1) * by_column(zeros)
    if node.output.dtype == "int32":
        return total
    scale = by_column(scales) if x.scale is None else x.scale * by_column(scales)
    return ops.cast(total, "float32") * scale


def _unsigned(x: Value) -> Value:
    """`x + 128`, computed before any windows and padding, where it joins the kernel that rounds."""
    if x.node and isinstance(x.op, View | Concat):
        return emit(x.node.op, [_unsigned(y) for y in x.node.inputs])[0]
    return ops.cast(x, "uint8") ^ 128


def _as_blocks(x: Value) -> tuple[Blocks, Value] | None:
    weight = _weight(x, 0) if isinstance(x.count, int) and x.count >= LARGE else None
    if weight is None:
        return None
    codes, k = weight.codes, len(weight.codes)
    # The fewest bytes, where a scale takes about as many as 4 codes.
    sizes = sorted(_BLOCK_SIZES, key=lambda size: -(-k // size) * (size + 4))
    size = next(
        (n for n in sizes if all(_is_even(y, n) for y in (weight.zeros, weight.scales))), None
    )
    if size is None:
        return None
    zeros, scales = weight.zeros[::size], weight.scales[::size]
    least, most = min(codes.min(), zeros.min()), max(codes.max(), zeros.max())
    if most - least < 16:
        least = 120 if least >= 120 and most < 136 else least  # Signed codes lie around 128.
        return block_weight(4, size, codes - least, scales, zeros - least, weight.names)
    return block_weight(8, size, codes, scales, zeros, weight.names)


def _looked_up(node: Node) -> list[Value] | None:
    """Only the rows that are picked from a quantised table are widened."""
    table, *indices = node.inputs
    found = _affine(table) if base_of(table).data is None else None
    if found is None or not isinstance(table.count, int) or base_of(found.codes).data is None:
        return None
    codes, zero, scale = found.through(lambda x: emit(node.op, [x, *indices])[0])
    rows = ops.cast(centred(codes, zero), table.dtype)
    return [rows if scale is None else rows * scale]


def _decoded(x: Value, blocks: Blocks, depth: tuple[int, ...]) -> Value:
    assert x.data is not None
    return ops.constant(
        blocks.decode(x.data, int(np.prod(depth))).reshape(*depth, -1), names=x.names
    )


def _widened(x: Value) -> Value | None:
    """A weight that did not fold because it is quantised, and that no kernel reads as it is."""
    codes = _large_codes(x, _DEEPEST)
    data = None if codes is None else _evaluated(x)
    return None if codes is None or data is None else ops.constant(data, names=codes.names)


def _large_codes(x: Value, depth: int) -> Value | None:
    if x.data is not None:
        return x if x.dtype in ("int8", "uint8") and x.data.size > FOLD_LIMIT else None
    if x.node is None or depth == 0 or not isinstance(x.op, _DECODING):
        return None
    found = (_large_codes(y, depth - 1) for y in dict.fromkeys(x.node.inputs))
    return next((y for y in found if y is not None), None)


def _evaluated(x: Value, depth: int = _DEEPEST) -> np.ndarray | None:
    """The elements of a value that depends on constants alone, however large it is."""
    node = x.node
    if node is None or depth == 0 or not isinstance(node.op, Primitive) or size_symbols(node):
        return x.data
    arrays = []
    for y in node.inputs:
        if (array := _evaluated(y, depth - 1)) is None:
            return None
        arrays.append(array)
    with np.errstate(all="ignore"):
        result = node.op.fold(node, *arrays)
    return None if result is None else np.asarray(result).astype(x.dtype, copy=False)
