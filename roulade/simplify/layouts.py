"""Chooses the order in memory of what the graph computes.

An elementwise operator on a transposed result works in the order in which that result was written,
and the transpose moves behind it, where it meets the next one. That is how activations stay
channels-last between convolutions, and why a bias or an activation fuses into its convolution.
"""

from dataclasses import replace

from .. import ops
from ..ir import Graph, Node, Size, Value, emit
from ..ir.indexing import any_index, dense_order, inverse, strides
from ..ir.rewrite import rewrite
from ..ir.sizes import at_most
from ..ops.concatenation import Concat
from ..ops.contraction import Contract
from ..ops.elementwise import Pointwise
from ..ops.patterns import is_sparse
from ..ops.views import base_of, position
from .stencils import choose_form, planar_results

_FAR = 256  # Elements.


def choose_layouts(graph: Graph) -> None:
    wanted_planar = planar_results(graph)
    rewrite(graph, lambda node: _sink_transpose(node) or choose_form(node, wanted_planar))
    rewrite(graph, _straighten_product)


def _sink_transpose(node: Node) -> list[Value] | None:
    op = node.op
    if not isinstance(op, Pointwise | Concat):
        return None
    whole = [x for x in node.inputs if isinstance(op, Concat) or x.shape == node.output.shape]
    order = next(filter(None, map(_written_order, whole)), None)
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


def _straighten_product(node: Node) -> list[Value] | None:
    """A matmul reads its right operand in vectors, so its columns must be neighbours.

    It reads the left one term by term, and again for each few columns. Where that would touch a new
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


def _last_stride(x: Value) -> Size | None:
    affine = strides(position(x, any_index(x.shape)), x.shape)
    return affine[1][-1] if affine else None
