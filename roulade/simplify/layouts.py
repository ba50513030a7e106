"""Chooses the order in memory of what the graph computes.

An elementwise operator on a transposed result works in the order in which that result was written,
and the transpose moves behind it, where it meets the next one. That is how activations stay
channels-last between convolutions, and why a bias or an activation fuses into its convolution.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from .. import ops
from ..ir import Graph, Node, Size, Value, emit
from ..ir.graph import emit_as_is
from ..ir.indexing import any_index, dense_order, inverse, strides
from ..ir.rewrite import rewrite
from ..ir.sizes import at_most, interval
from ..ops.concatenation import Concat, is_padding
from ..ops.contraction import Contract
from ..ops.elementwise import Elementwise, Iota, Pointwise
from ..ops.patterns import is_sparse
from ..ops.reductions import Reduce
from ..ops.terms import is_float
from ..ops.views import View, base_of, position, source_of
from .orders import mean_steps, memory_order, roughly
from .stencils import choose_form, planar_results

_FAR = 256  # Elements.
_VECTOR = 8
_PAGE = 512  # Elements of int64.
_EPILOGUE = 32  # Operators in a chain.


def choose_layouts(graph: Graph) -> None:
    wanted_planar = planar_results(graph)
    rules = (
        _sink_view,
        _sink_transpose,
        partial(choose_form, wanted_planar=wanted_planar),
        _order_rows,
        _order_reduced_axes,
    )
    rewrite(graph, lambda node: next(filter(None, (rule(node) for rule in rules)), None))
    rewrite(graph, _straighten_matmul)
    rewrite(graph, _unfold_margins)
    rewrite(graph, _unfold_positions)


def _sink_transpose(node: Node) -> list[Value] | None:
    op = node.op
    if not isinstance(op, Pointwise | Concat):
        return None
    whole = [x for x in node.inputs if isinstance(op, Concat) or x.shape == node.output.shape]
    order = next(filter(None, [*map(_written_order, whole), *map(_scattered_order, whole)]), None)
    if order is None or order == tuple(sorted(order)):
        return None
    if isinstance(op, Concat):
        op = replace(op, axis=order.index(op.axis))
    (result,) = emit(op, [ops.transpose(x, order) for x in node.inputs])
    return [ops.transpose(result, inverse(order))]


def _written_order(x: Value) -> tuple[int, ...] | None:
    """The order of the axes of `x` in memory, if it is all of something that a node computed."""
    base = base_of(x)
    if base.node is None or base.count != x.count:
        return None
    return dense_order(position(x, any_index(x.shape)), x.shape)


def _scattered_order(x: Value) -> tuple[int, ...] | None:
    """The same for a part of it, or for interleaved phases, if its last axis is far apart."""
    base, moving = base_of(x), [axis for axis, n in enumerate(x.shape) if n != 1]
    if base.node is None or len(moving) < 2 or roughly(x.count) > roughly(base.count):
        return None
    order = memory_order(x)
    inner = [axis for axis in order if axis in moving][-1]
    return (
        order
        if inner != moving[-1] and mean_steps(x)[inner] == 1 and roughly(x.shape[inner]) >= _VECTOR
        else None
    )


def _sink_view(node: Node) -> list[Value] | None:
    """An activation of a convolution's result is computed before that is cropped or interleaved.

    It is then the convolution's epilogue. The little that is cut off is computed for nothing.
    """
    if not isinstance(node.op, Pointwise):
        return None
    shape = node.output.shape
    x = next((x for x in node.inputs if x.shape == shape and isinstance(x.op, View)), None)
    if x is None or not isinstance(x.op, View) or not is_float(node.inputs[-1].dtype):
        return None
    base, column = base_of(x), x.op.source[-1] if x.op.source else 0
    most = 0.75 * roughly(base.count) <= roughly(x.count) <= roughly(base.count)
    whole_rows = base.rank > 0 and interval(column) == (0, roughly(base.shape[-1]) - 1)
    if not (most and whole_rows and _is_convolved(base)) or _written_order(x):
        return None
    operands = [_before_view(y, x) for y in node.inputs]
    found = [y for y in operands if y is not None]
    return emit(x.op, emit(node.op, found)) if len(found) == len(operands) else None


def _is_convolved(x: Value) -> bool:
    """Whether it is the result of a convolution, or of a few operators after one."""
    for _ in range(_EPILOGUE):
        if x.node is None or not isinstance(x.node.op, Pointwise):
            break
        x = base_of(max(x.node.inputs, key=lambda y: roughly(y.count)))
    if x.node and isinstance(x.node.op, Contract):
        return len(x.node.op.extents(x.node)[2]) > 1
    return isinstance(x.op, Reduce)


def _before_view(operand: Value, x: Value) -> Value | None:
    """An operand beside the view `x`, in the shape of its base: a like view, or one per channel."""
    base, moving = base_of(x), [axis for axis, n in enumerate(operand.shape) if n != 1]
    if operand.op == x.op and base_of(operand).shape == base.shape:
        return base_of(operand)
    if not moving:
        return ops.reshape(operand, (1,) * base.rank)
    channel = source_of(x)[-1] % operand.count
    if operand.data is None or len(moving) > 1 or channel != any_index(x.shape)[moving[0]]:
        return None
    shape = *(1,) * (base.rank - 1), base.shape[-1]
    return ops.view(ops.reshape(operand, (-1,)), shape, lambda *i: (i[-1] % operand.count,))


def _order_rows(node: Node) -> list[Value] | None:
    """A reduction takes whole rows in the order of memory, and so fuses with what wrote them."""
    if not isinstance(node.op, Reduce):
        return None
    (x,), kept = node.inputs, node.output.rank - node.op.depth
    order = _written_order(x)
    if order is None or order == tuple(sorted(order)) or order[kept:] != tuple(range(kept, x.rank)):
        return None
    (result,) = emit(node.op, [ops.transpose(x, order)])
    return [ops.transpose(result, inverse(order))]


def _order_reduced_axes(node: Node) -> list[Value] | None:
    """A reduction over several axes takes them in the order of memory."""
    if not isinstance(node.op, Reduce):
        return None
    (x,), kept = node.inputs, node.output.rank - node.op.depth
    order = dense_order(position(x, any_index(x.shape)), x.shape) or ()
    summed = [axis for axis in order if axis >= kept]
    if summed == sorted(summed):
        return None
    return emit(node.op, [ops.transpose(x, [*range(kept), *summed])])


def _straighten_matmul(node: Node) -> list[Value] | None:
    """A matmul reads its right operand in vectors, so its columns must be neighbours.

    It reads the left one along `k`, and again for each few columns. Where that would touch a new
    page each time, a copy is cheaper. A sparse matmul makes its own.
    """
    if not isinstance(node.op, Contract):
        return None
    a, b = node.inputs
    if b.data is None and _last_stride(b) != 1:
        b = ops.copy(b)
    sizes = _last_stride(a) or 0, a.shape[-1], b.shape[-1]
    if all(at_most(_FAR, size) for size in sizes) and not is_sparse(b):
        a = ops.copy(a)
    return None if [a, b] == node.inputs else emit(node.op, [a, b])


def _unfold_margins(node: Node) -> None:
    """A filled margin has been folded to a constant, which would be stored whole and loaded."""
    for k, x in enumerate(node.inputs if is_padding(node) else ()):
        if x.data is not None and x.data.size > 1 and not any(x.data.squeeze().strides):
            node.inputs[k] = emit_as_is(View(x.shape, ()), [ops.constant(x.data.flat[0])])


def _unfold_positions(node: Node) -> None:
    """So have the positions that an argmax picks from. They would be loaded under a mask, and a
    masked load from a page that was never touched takes a hundred times as long."""
    for k, x in enumerate(node.inputs if node.op == Elementwise("where") else ()):
        if x.data is None or x.dtype != "int64" or (count := x.data.size) < _PAGE:
            continue
        if count in x.shape and np.array_equal(x.data.ravel(), np.arange(count)):
            node.inputs[k] = ops.reshape(emit_as_is(Iota(count), []), x.shape)


def _last_stride(x: Value) -> Size | None:
    affine = strides(position(x, any_index(x.shape)), x.shape)
    return affine[1][-1] if affine else None
