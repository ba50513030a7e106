"""Operators that rearrange, cut, join and pad."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ....ir import sizes as sz
from ....ops.views import from_front
from ..registry import converts, operator_name
from ..scalars import Number, Operand, as_size, as_tensor


@converts("view", "reshape", "_unsafe_view", "view_copy")
def reshape(x: Value, shape: Sequence[Size]) -> Value:
    return ops.reshape(x, shape)


@converts("resize")
def resize(x: Value, shape: Sequence[Size]) -> Value:
    """Elements beyond the old end are undefined in PyTorch, and 0 here."""
    return ops.reshape(ops.pad(ops.ravel(x), [(0, sz.product(shape) - x.count)]), shape)


@converts("view_as", "reshape_as")
def reshape_as(x: Value, other: Value) -> Value:
    return ops.reshape(x, other.shape)


@converts("flatten.using_ints")
def flatten(x: Value, first: int, last: int) -> Value:
    first, last = (ops.axis_of(axis, max(x.rank, 1)) for axis in (first, last))
    merged = sz.product(x.shape[first : last + 1])
    return ops.reshape(x, (*x.shape[:first], merged, *x.shape[last + 1 :]))


@converts("unflatten.int")
def unflatten(x: Value, dim: int, extents: Sequence[Size]) -> Value:
    dim = ops.axis_of(dim, x.rank)
    rest = sz.product(n for n in extents if n != -1)
    extents = [x.shape[dim] // rest if n == -1 else n for n in extents]
    return ops.reshape(x, (*x.shape[:dim], *extents, *x.shape[dim + 1 :]))


@converts("permute", "permute_copy")
def permute(x: Value, order: Sequence[int]) -> Value:
    return ops.transpose(x, order)


@converts("transpose.int", "swapaxes", "transpose_copy.int")
def transpose(x: Value, a: int, b: int) -> Value:
    return ops.swap_axes(x, a, b) if x.rank else x


@converts("movedim.int", "moveaxis.int")
def movedim(x: Value, source: int, destination: int) -> Value:
    return ops.move_axis(x, source, destination) if x.rank else x


@converts("t", "numpy_T", "t_copy")
def reverse_axes(x: Value) -> Value:
    return ops.transpose(x, range(x.rank)[::-1])


@converts("unsqueeze", "unsqueeze_copy")
def unsqueeze(x: Value, dim: int) -> Value:
    return ops.unsqueeze(x, dim)


@converts("squeeze", "squeeze.dim", "squeeze.dims", "squeeze_copy.dim", "squeeze_copy.dims")
def squeeze(x: Value, dims: int | Sequence[int] | None = None, *, node: Node) -> Value:
    """The rank of the result depends on extents, so they must agree with the trace."""
    axes = range(x.rank) if dims is None or x.rank == 0 else ops.axes_of(dims, x.rank)
    gone = [k for k in axes if statically_known_true(_traced(node).shape[k] == 1)]
    for extent in (x.shape[k] for k in axes if k not in gone):
        message = f"the model squeezes an axis of {extent}, and was traced for when that is not 1"
        ops.require(1, sz.maximum(extent - 1, 1 - extent), message)
    return ops.squeeze(x, gone)


@converts("expand", "broadcast_to", "expand_copy")
def expand(x: Value, shape: Sequence[Size]) -> Value:
    extra = len(shape) - x.rank
    return ops.broadcast_to(x, (x.shape[k - extra] if n == -1 else n for k, n in enumerate(shape)))


@converts("expand_as")
def expand_as(x: Value, other: Value) -> Value:
    return ops.broadcast_to(x, other.shape)


@converts("repeat")
def repeat(x: Value, repeats: Sequence[Size]) -> Value:
    return ops.tile(ops.unsqueeze(x, range(len(repeats) - x.rank)), repeats)


@converts("flip")
def flip(x: Value, dims: Sequence[int]) -> Value:
    return ops.flip(x, dims) if x.rank else x


@converts("slice.Tensor", "slice_copy.Tensor")
def slice_(x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    return ops.slice_axis(x, dim, start, end, fixed(step, "a slice's step"))


@converts("narrow", takes_numbers=True)
def narrow(x: Value, dim: int, start: Size | Number, length: Size | Number) -> Value:
    count = as_size(length)
    if isinstance(start, Number):
        first = ops.where(start.value < 0, start.value + x.shape[dim], start.value)
        return ops.take(x, first + ops.arange(count), dim, wrap=False)
    return ops.narrow(x, dim, from_front(start, x.shape[dim]), count)


@converts("select.int", "select_copy.int", takes_numbers=True)
def select(x: Value, dim: int, index: Size | Number) -> Value:
    return ops.take(x, index.value, dim) if isinstance(index, Number) else ops.select(x, dim, index)


@converts("unbind.int", "unbind_copy.int")
def unbind(x: Value, dim: int, *, node: Node) -> list[Value]:
    count = len(node.meta["val"])
    ops.require_equal(x.shape[dim], count, f"the model was traced for {count} items in {x.type}")
    return [ops.select(x, dim, k) for k in range(count)]


@converts("split_with_sizes", "split_with_sizes_copy", "split.sizes")
def split_with_sizes(x: Value, extents: Sequence[Size], dim: int) -> list[Value]:
    return ops.split(x, dim, extents)


@converts("split.Tensor", "unsafe_split.Tensor", "split_copy.Tensor")
def split(x: Value, size: Size, dim: int, *, node: Node) -> list[Value]:
    whole = len(node.meta["val"]) - 1
    rest = x.shape[dim] - whole * size
    message = f"the model was traced for a split of {x.type} into {whole + 1} parts"
    ops.require(min(whole, 1), rest, message)
    ops.require(rest, size, message)
    return ops.split(x, dim, [size] * whole + [rest])


@converts("chunk", "unsafe_chunk")
def chunk(x: Value, chunks: int, dim: int, *, node: Node) -> list[Value]:
    return split(x, sz.ceildiv(x.shape[dim], chunks), dim, node=node)


@converts("cat", "concat", "concatenate")
def cat(parts: Sequence[Value], dim: int, *, dtype: str) -> Value:
    # An empty vector joins tensors of any rank.
    kept = [ops.cast(x, dtype) for x in parts if x.shape != (0,)]
    return ops.concat(kept, dim) if kept else ops.full((0,), 0, dtype)


@converts("stack")
def stack(parts: Sequence[Value], dim: int, *, dtype: str) -> Value:
    return ops.stack([ops.cast(x, dtype) for x in parts], dim)


@converts("pad")
def pad(x: Value, widths: Sequence[Size], mode: str, fill: Operand | None = None) -> Value:
    pairs = list(zip(widths[0::2], widths[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.rank - len(pairs)) + pairs
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    if mode in ("constant", "wrap"):
        return ops.pad(x, pairs, mode, as_tensor(0 if fill is None else fill, x.dtype))
    if mode == "reflect":
        for extent, pair in zip(x.shape, pairs, strict=True):
            if pair != (0, 0):
                message = f"an axis of {extent} is too short to be reflected by {pair}"
                ops.require(sz.maximum(*pair) + 1, extent, message)
    # These modes read the whole tensor, even the part that a negative width removes.
    return ops.pad_then_cut(x, pairs, mode)


@converts("constant_pad_nd")
def constant_pad(x: Value, widths: Sequence[Size], fill: Operand) -> Value:
    return pad(x, widths, "constant", fill)


@converts(*(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def border_pad(x: Value, widths: Sequence[Size], *, node: Node) -> Value:
    return pad(x, widths, "reflect" if "reflect" in operator_name(node.target) else "replicate")


@converts("diagonal", "diagonal_copy")
def diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    axes = ops.axes_of([first, second], x.rank)
    x = ops.transpose(x, [k for k in range(x.rank) if k not in axes] + axes)
    row, column = max(-offset, 0), max(offset, 0)
    count = sz.maximum(sz.minimum(x.shape[-2] - row, x.shape[-1] - column), 0)
    return ops.view(x, (*x.shape[:-2], count), lambda *i: (*i[:-1], i[-1] + row, i[-1] + column))


@converts("unfold", "unfold_copy")
def unfold(x: Value, dim: int, size: Size, step: Size) -> Value:
    if x.rank == 0:
        return ops.broadcast_to(x, (size,))
    dim = ops.axis_of(dim, x.rank)
    ops.require(size, x.shape[dim], f"axis {dim} of {x.type} is shorter than a window of {size}")
    shape = (*x.shape[:dim], (x.shape[dim] - size) // step + 1, *x.shape[dim + 1 :], size)
    return ops.view(x, shape, lambda *i: (*i[:dim], i[dim] * step + i[-1], *i[dim + 1 : -1]))


@converts("as_strided", "as_strided_copy")
def as_strided(
    x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None, *, node: Node
) -> Value:
    """Reads memory as PyTorch would have laid it out, which must be `x` and nothing else."""
    traced = _traced(node)
    order = traced.dim_order()
    if traced.storage_offset() != 0 or not traced.permute(order).is_contiguous():
        raise UnsupportedError("as_strided is supported only on a dense tensor, not on a slice")

    def position(*index: Size) -> list[Size]:
        return [sum(map(sz.product, zip(index, strides, strict=True)), offset or 0)]

    if 0 not in shape:
        (last,) = position(*(n - 1 for n in shape))
        message = f"as_strided reads beyond the end of {x.type}"
        if sz.at_most(x.count, last):  # PyTorch allows it, if `x` lies in a larger storage.
            raise UnsupportedError(message)
        ops.require(last + 1, x.count, message)
    return ops.view(ops.ravel(ops.transpose(x, order)), shape, position)


def fixed(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise UnsupportedError(f"{what} must be known when compiling, but is {size}")
    return size


def _traced(node: Node) -> Any:
    """The first argument, as PyTorch saw it."""
    return node.all_input_nodes[0].meta["val"]
