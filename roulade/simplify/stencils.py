"""Chooses the form of a convolution or a pooling: a matmul, or a reduction in either layout.

All are imported with their channels last. A matmul fills its vectors with a group's output
channels, so it is no good where those are few. And where the input's channels are planes, as a
caller's are, the copies to channels-last and back may cost as much as the work between them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import ops
from ..ir import Graph, Node, Value, emit
from ..ir.indexing import axis_symbols, broadcast_index, inverse, map_index
from ..ir.sizes import at_most, product, stride, symbols
from ..ops.concatenation import Concat
from ..ops.contraction import Contract
from ..ops.elementwise import Elementwise, Pointwise
from ..ops.patterns import is_sparse
from ..ops.reductions import SHORT, Reduce
from ..ops.views import base_of, source_of
from ..ops.windows import PLANAR_STRIDE
from .orders import memory_order, roughly

_THIN = 8  # Output channels of a group, which leave half of a wide vector empty.
_SHUFFLED = (2, 4, 8, 16, 32)  # Output channels of groups that share a vector, or fill whole ones.
_SHORT_LINE, _SMALL_PLANE = 6, 24  # Below these, vectors along a line are mostly empty.
_CACHED = 1 << 16  # Weights, which a stencil reads again for each tile.
_COPIES_MATTER = 512  # The most terms of a sum beside which they do.


class Windows(NamedTuple):
    """A reduction of the last `depth` axes of `taps * weights`."""

    function: str
    depth: int
    taps: Value
    weights: Value | None = None

    @property
    def kept(self) -> range:
        return range(self.taps.rank - self.depth)

    def axes_in(self, entry: int) -> list[int]:
        """The axes that move along one of the base's."""
        used = symbols(source_of(self.taps)[entry])
        return [k for k, x in enumerate(axis_symbols(self.taps.shape)) if x in used]

    def sliding(self) -> list[int]:
        """The base's axes that a window slides along."""
        each = enumerate(map(self.axes_in, range(base_of(self.taps).rank)))
        return [
            k for k, axes in each if axes and axes[0] in self.kept and axes[-1] not in self.kept
        ]


def planar_results(graph: Graph) -> set[Node]:
    """The matmuls whose results the caller gets, after an epilogue at most, with the rows last."""
    found, seen = set[Node](), set[Node]()
    pending = [(x, x.shape[-1]) for x in graph.outputs if x.rank]
    while pending:
        x, width = pending.pop()
        node = base_of(x).node
        if node is None or node in seen or base_of(x).count != x.count:
            continue
        seen.add(node)
        if isinstance(node.op, Pointwise):
            pending += [(y, width) for y in node.inputs]
        elif isinstance(node.op, Contract) and node.output.shape[-2:-1] == (width,):
            found.add(node)
    return found


def choose_form(node: Node, wanted_planar: set[Node]) -> list[Value] | None:
    if isinstance(node.op, Reduce):
        y = _planar(_of_reduction(node))
    elif type(node.op) is Contract:
        y = _convolution(node, node in wanted_planar)
    else:
        return None
    return None if y is None else [ops.reshape(y, node.output.shape)]


def _of_reduction(node: Node) -> Windows:
    assert isinstance(node.op, Reduce)
    (x,), function, depth = node.inputs, node.op.function, node.op.depth
    products = base_of(x).node
    if function != "sum" or products is None or products.op != Elementwise("mul"):
        return Windows(function, depth, x)

    def seen_from_x(factor: Value) -> Value:
        source = broadcast_index(source_of(x), factor.shape)
        axes = zip(axis_symbols(x.shape), x.shape, strict=True)
        shape = [n if axis in symbols(*source) else 1 for axis, n in axes]
        return ops.view(factor, shape, lambda *index: map_index(source, x.shape, index))

    taps, weights = products.inputs
    if taps.shape != products.output.shape or base_of(taps) is taps:
        return Windows(function, depth, x)
    return Windows(function, depth, seen_from_x(taps), seen_from_x(weights))


def _convolution(node: Node, wanted_planar: bool) -> Value | None:
    assert isinstance(node.op, Contract)
    (a, b), (groups, rows, depth, columns) = node.inputs, node.op.extents(node)
    if b.data is None or base_of(a) is a or not at_most(product(depth), SHORT) or len(depth) < 2:
        return None
    weights = ops.unsqueeze(
        ops.move_axis(b, -1, len(groups)), range(len(groups), len(groups) + len(rows))
    )
    taps = ops.unsqueeze(a, len(groups) + len(rows))
    windows = Windows("sum", len(depth), taps, weights)
    if not windows.sliding() or is_sparse(b):
        return None
    thin, grouped = at_most(columns, _THIN), len(groups) == 1
    winograd = depth[:-1] == (3, 3) and at_most(16, depth[-1])
    light = at_most(product(depth), _COPIES_MATTER) and b.data.size <= _CACHED and not winograd
    if (thin or (grouped and columns in _SHUFFLED) or (wanted_planar and light)) and (
        (y := _planar(windows)) is not None
    ):
        return y
    if grouped and columns in _SHUFFLED and at_most(depth[-1], 2 * columns):
        return _interleaved(a, b)
    return _planar(windows, copy=True) if thin else None


def _interleaved(a: Value, b: Value) -> Value:
    """A grouped matmul as a reduction whose last axis is the channels of all groups."""
    groups, *depth, each = b.shape

    def merged(x: Value, *own: bool) -> Value:
        shape = *x.shape[1 : x.rank - len(own)], groups * each
        return ops.view(x, shape, lambda *i: (i[-1] // each, *i[:-1], *(i[-1] % each for _ in own)))

    y = ops.sum_of(merged(a) * merged(b, True), range(-len(depth) - 1, -1))
    return ops.move_axis(ops.reshape(y, (*y.shape[:-1], groups, each)), -2, 0)


def _planar(windows: Windows, copy: bool = False) -> Value | None:
    """The reduction with its axes in the order of its input's memory, if that ends in a line.

    With `copy`, an input whose channels are last is first copied into planes.
    """
    taps, base, kept = windows.taps, base_of(windows.taps), windows.kept
    if base is taps or not windows.sliding():
        return None
    order = [k for k in memory_order(_unpadded(base)) if base.shape[k] != 1]
    if copy:
        order.insert(sum(k == 0 for k in order[:1]), order.pop())
    places = {axis: place for place, k in enumerate(order) for axis in windows.axes_in(k)}
    # Output channels come where the input's are: before the first axis that is summed or slides.
    summed = min(place for axis, place in places.items() if axis not in kept)
    channels = summed + (0.5 if _weighs(windows, 0) and places.get(0) == summed else -0.5)
    rest = {k: channels if _weighs(windows, k) else -1 for k in range(taps.rank)}
    axes = sorted(range(taps.rank), key=lambda k: (k not in kept, places.get(k, rest[k])))
    line = axes[len(kept) - 1]
    if places.get(line) != len(order) - 1 or not _fills_vectors(
        windows, axes[: len(kept)], order[-1]
    ):
        return None
    moving = [k for k in axes if k in places or _weighs(windows, k)]
    if order == sorted(order) and moving == sorted(moving):
        return None
    order = [k for k in range(base.rank) if k not in order] + order
    planes = ops.copy(ops.transpose(base, order)) if copy else _transposed(base, order)
    source = [source_of(taps)[k] for k in order]
    terms = ops.view(
        planes,
        [taps.shape[k] for k in axes],
        lambda *i: map_index(tuple(source), taps.shape, tuple(i[k] for k in inverse(axes))),
    )
    if windows.weights is not None:
        terms = terms * ops.transpose(windows.weights, axes)
    y = ops.reduce(windows.function, terms, range(-windows.depth, 0))
    return ops.transpose(y, inverse(axes[: len(kept)]))


def _weighs(windows: Windows, axis: int) -> bool:
    return windows.weights is not None and windows.weights.shape[axis] != 1


def _fills_vectors(windows: Windows, axes: Sequence[int], entry: int) -> bool:
    taps, line = windows.taps, axes[-1]
    step = stride(source_of(taps)[entry], axis_symbols(taps.shape)[line])
    plane = product(taps.shape[k] for k in axes[-2:] if not _weighs(windows, k))
    long = roughly(taps.shape[line]) >= _SHORT_LINE and roughly(plane) >= _SMALL_PLANE
    return long and not _weighs(windows, line) and step in range(1, PLANAR_STRIDE + 1)


def _unpadded(x: Value) -> Value:
    while x.node and isinstance(x.node.op, Concat):
        x = max(x.node.inputs, key=lambda part: (base_of(part).data is None, roughly(part.count)))
    return x


def _transposed(x: Value, order: Sequence[int]) -> Value:
    """A transpose in which padding is added afterwards."""
    if x.node is None or not isinstance(x.node.op, Concat) or list(order) == sorted(order):
        return ops.transpose(x, order)
    parts = [_transposed(part, order) for part in x.node.inputs]
    return emit(replace(x.node.op, axis=order.index(x.node.op.axis)), parts)[0]
