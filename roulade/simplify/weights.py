"""Stores the large weights of matmuls in fewer bits, on request."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from .. import ops
from ..errors import InputError, UnsupportedError
from ..ir import Graph, Node, Value, emit
from ..ir.rewrite import rewrite
from ..ops.blocks import Blocks
from ..ops.contraction import Contract, widening
from ..ops.lookups import Gather
from ..ops.quantized import LONGEST, block_matmul, block_weight, decode_rows

STORAGES = ("float16", "bfloat16", "int8", "int4")
LARGE = 1 << 14  # Elements. A smaller weight stays in the nearest cache as it is.
BLOCK = 32  # Elements of int4 that share a scale.
_EVIDENCE = 4  # Fewer elements than this may all be tiny by chance, in weights of an ordinary size.
_LISTED = 8  # Names, in an error.

Weights: TypeAlias = str | Mapping[str, str | None] | None
# From a matmul's left operand to its result.
_Multiply: TypeAlias = Callable[[Value], Value]
# From indices to those rows of a table.
_LookUp: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True)
class _InBlocks:
    blocks: Blocks
    weight: Value
    depth: int

    def __call__(self, x: Value) -> Value:
        return block_matmul(x, self.blocks, self.weight, self.depth, rounds=True)

    def as_table(self, length: int) -> _LookUp:
        assert self.weight.data is not None
        table = ops.constant(self.weight.data.T, names=self.weight.names)
        return lambda at: decode_rows(emit(Gather(0), [table, at])[0], self.blocks, length)


def patterns_of(weights: Weights) -> dict[str, str | None]:
    """The option `weights` as a dict, once it is found to be valid."""
    patterns = dict(weights) if isinstance(weights, Mapping) else {"*": weights}
    for pattern, storage in patterns.items():
        if (
            not isinstance(pattern, str)
            or not isinstance(storage, str | None)
            or storage not in (None, *STORAGES)
        ):
            raise InputError(
                f"weights must be None, one of {STORAGES}, or a dict from patterns of names to "
                f"these, got {weights!r}"
            )
    return patterns


def check_patterns(graphs: Iterable[Graph], weights: Weights, device: str | None) -> None:
    patterns = patterns_of(weights)
    if device and "int4" in patterns.values():
        raise UnsupportedError(f'weights="int4" is not supported on {device}: use "int8"')
    constants = {x for graph in graphs for x in graph.captures()}
    names = {name for x in constants for name in x.names}
    for pattern in patterns:
        if pattern != "*" and not _matches(pattern, names):
            largest = sorted(constants, key=lambda x: (-x.count, sorted(x.names)))
            some = [name for x in largest for name in sorted(x.names)][:_LISTED]
            raise InputError(
                f"the pattern {pattern!r} of weights matches no weight that the model reads. "
                f"The largest are {some}"
            )


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def shrink_weights(graphs: Sequence[Graph], weights: Weights) -> None:
    """The first pattern that matches one of a weight's names decides."""
    patterns, multiplied = patterns_of(weights), dict[Value, _Multiply]()

    def storage_of(x: Value) -> str | None:
        chosen = (own for pattern, own in patterns.items() if _matches(pattern, x.names or [""]))
        return next(chosen, None)

    @cache
    def shrunk(weight: Value, op: Contract) -> _Multiply | None:
        match storage_of(weight):
            case "float16":
                return _in_float16(weight, op)
            case "bfloat16":
                return _in_bfloat16(weight, op)
            case "int8":
                return _in_int8(weight, op)
            case "int4":
                return _in_int4(weight, op) or _in_int8(weight, op)
        return None

    def rule(node: Node) -> list[Value] | None:
        if type(node.op) is not Contract or node.output.dtype != "float32":
            return None
        x, weight = node.inputs
        if (
            weight.data is None
            or weight.data.size < LARGE
            or not (multiply := shrunk(weight, node.op))
        ):
            return None
        multiplied[weight] = multiply
        return [multiply(x)]

    @cache
    def shrunk_table(table: Value) -> _LookUp | None:
        """A table that is also a shrunk weight is rounded alike, so that one copy serves both."""
        tied = [x for x in multiplied if x.names == table.names and x.shape == table.shape[::-1]]
        if not table.names or table.rank != 2 or table.dtype != "float32" or not tied:
            return None
        assert table.data is not None
        for x in tied:
            if isinstance(own := multiplied[x], _InBlocks) and _is_transpose(table, x):
                return own.as_table(table.data.shape[1])
        if storage_of(table) == "float16":
            return partial(_rows, ops.constant(table.data, "float16", table.names), None)
        if storage_of(table) == "bfloat16":
            return partial(_rows, ops.constant(_upper_halves(table.data), names=table.names), None)
        codes, scales = by_column(table.data.T)
        return partial(_rows, ops.constant(codes.T, "int8", table.names), ops.constant(scales.T))

    def lookup(node: Node) -> list[Value] | None:
        if node.op != Gather(0) or not (look_up := shrunk_table(node.inputs[0])):
            return None
        return [look_up(node.inputs[1])]

    for stage in rule, lookup:
        for graph in graphs:
            rewrite(graph, stage)


def _is_transpose(table: Value, weight: Value) -> bool:
    assert table.data is not None and weight.data is not None
    return np.array_equal(table.data, weight.data.T)


def _rows(table: Value, scales: Value | None, indices: Value) -> Value:
    (wide,) = emit(widening(table.dtype, "float32"), emit(Gather(0), [table, indices]))
    return wide if scales is None else wide * emit(Gather(0), [scales, indices])[0]


def _data(weight: Value, op: Contract) -> np.ndarray:
    """[*batch, K, N]."""
    assert weight.data is not None
    return weight.data.reshape(*weight.data.shape[: op.batch], -1, weight.data.shape[-1])


def _narrow(weight: Value, op: Contract, data: np.ndarray) -> _Multiply:
    assert weight.data is not None
    narrow = ops.constant(data.reshape(weight.data.shape), names=weight.names)
    return lambda x: emit(op, [x, narrow])[0]


def _in_float16(weight: Value, op: Contract) -> _Multiply | None:
    data, limits = _data(weight, op), np.finfo("float16")
    sizes = np.abs(data)
    # Below the least normal number, float16 has ever fewer digits.
    if not sizes.max() <= limits.max or _is_lost(sizes >= limits.smallest_normal, sizes > 0):
        return None
    return _narrow(weight, op, data.astype("float16"))


def _in_bfloat16(weight: Value, op: Contract) -> _Multiply | None:
    data = _data(weight, op)
    if not np.abs(data).max() <= np.uint32(0x7F7F0000).view("float32"):
        return None
    return _narrow(weight, op, _upper_halves(data))


def _upper_halves(data: np.ndarray) -> np.ndarray:
    """The bits of bfloat16, rounded to even."""
    bits = data.view("uint32")
    return (bits + (bits >> 16 & 1) + 0x7FFF >> 16).astype("uint16")


def by_column(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes of int8, still as floats, and a scale for each column."""
    scales = np.maximum(np.abs(data).max(-2, keepdims=True) / 127, np.finfo("float32").tiny)
    return np.rint(data / scales), scales


def _in_int8(weight: Value, op: Contract) -> _Multiply | None:
    data = _data(weight, op)
    if not np.isfinite(data).all():
        return None
    codes, scales = by_column(data)
    if _is_lost(codes != 0, data != 0):
        return None
    multiply, scale = _narrow(weight, op, codes.astype("int8")), ops.constant(scales)

    def scaled(x: Value) -> Value:
        y = multiply(x)
        shape = *y.shape[: op.batch], *(1,) * (y.rank - op.batch - 1), y.shape[-1]
        return y * ops.reshape(scale, shape)

    return scaled


def in_blocks(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes of int4 for [K, N], still as floats, and a scale for each block of a column.

    A block's largest element gets the code -8, which has no twin. Then the scale is fitted.
    """
    k, n = data.shape
    blocks = np.pad(data.T, ((0, 0), (0, -k % BLOCK))).reshape(n, -1, BLOCK)
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    steps = np.where(-low > high, low, high) / -8
    with np.errstate(all="ignore"):
        ratios = np.where(steps == 0, 0, blocks / steps)
        codes = np.rint(ratios).clip(-8, 7)
        # The scale of least squares for these codes.
        fit = np.einsum("nbk,nbk->nb", ratios, codes) / np.einsum("nbk,nbk->nb", codes, codes)
        scales = np.nan_to_num(steps[..., 0] * fit).T
        halves = scales.astype("float16").astype("float32")
    if np.allclose(halves, scales, rtol=2**-8, atol=0):
        scales = halves
    return codes.reshape(n, -1)[:, :k].T, scales


def _in_int4(weight: Value, op: Contract) -> _Multiply | None:
    data = _data(weight, op)
    if op.batch or not BLOCK <= len(data) <= LONGEST or not np.isfinite(data).all():
        return None
    codes, scales = in_blocks(data)
    if _is_lost(codes != 0, data != 0):
        return None
    stored = block_weight(4, BLOCK, (codes + 8).astype("uint8"), scales, np.array(8), weight.names)
    return _InBlocks(*stored, weight.rank - 1)


def _is_lost(kept: np.ndarray, given: np.ndarray) -> bool:
    """Whether nothing is kept of a column, a row or the whole, though it is not all zeros.

    A tiny element among larger ones adds less error than their rounding does. But a tiny column is
    a whole output, and a tiny row may be meant for an input that is as much larger.
    """
    lost = (~kept.any(axes) & (given.sum(axes) >= _EVIDENCE) for axes in (-2, -1, None))
    return any(map(np.any, lost))
