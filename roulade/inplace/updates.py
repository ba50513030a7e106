"""Makes `Update`s of the two forms in which a frontend writes into a tensor.

One is a `Scatter`. The other is a concatenation of new pieces with the rest of the old tensor,
each where it was. Either may work on a view, as `cache[layer][:, t] = k` does. The update then
goes to the tensor behind the view, and the write's result is the same view of the new tensor. That
leaves nothing to do for the concatenation that puts the view back: all its pieces are in place.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .. import ops
from ..ir import Node, Program, Shape, Size, Value, emit
from ..ir.rewrite import rewrite
from ..ir.sizes import at_most, product
from ..ops.concatenation import Concat
from ..ops.lookups import Scatter
from ..ops.primitive import Kind, Primitive
from ..ops.updates import Update
from ..ops.views import View, base_of
from .readers import is_small, last_readers
from .regions import are_disjoint, is_writable, layout, narrowed, region_of, unmerged, widened

# Copying this many bytes, in a kernel that does other work too, is as fast as one more kernel.
_FEW_BYTES = 1 << 12


class _Version(NamedTuple):
    """How the result of an update came about."""

    previous: Value
    written: View
    original: Value
    number: int


def find_updates(program: Program) -> None:
    rewrite(program.graph, _Updates(program).rule)


class _Updates:
    def __init__(self, program: Program) -> None:
        graph = program.graph
        written = [graph.inputs[k] for k in program.written.values()]
        self.writable = last_readers(graph, written + program.state_inputs)
        self.versions: dict[Value, _Version] = {}
        self.concatenated = defaultdict[Value, list[Value]](list)  # Into what each tensor goes.
        self.readers = Counter[Value]()
        for node in graph.walk():
            for x in () if isinstance(node.op, View) else set(map(base_of, node.inputs)):
                if isinstance(node.op, Concat):
                    self.concatenated[x].append(node.output)
                else:
                    self.readers[x] += 1

    def rule(self, node: Node) -> list[Value] | None:
        if isinstance(node.op, Scatter):
            return self._scatter(node, node.op)
        return self._concat(node, node.op.axis) if isinstance(node.op, Concat) else None

    def _scatter(self, node: Node, op: Scatter) -> list[Value] | None:
        table, rows, updates = node.inputs
        if not self._may_write(node, base := base_of(table)):
            return None
        region, row_axes = unmerged(region_of(table), base)
        if not is_writable(region, base) or (found := layout(region, base)) is None:
            return None
        start, strides = found
        offsets = _offsets(rows, region.shape[:row_axes], strides[:row_axes])
        blocks = ops.reshape(updates, (rows.count, *region.shape[row_axes:]))
        operands = [blocks, offsets]
        if offsets.data is not None and offsets.count == 1:
            start, operands = start + offsets.data.item(), [blocks]
        update = Update(op.combine, start, strides[row_axes:])
        return emit(region_of(table), [self._update(update, base, region, *operands)])

    def _concat(self, node: Node, axis: int) -> list[Value] | None:
        *starts, extent = accumulate((x.shape[axis] for x in node.inputs), initial=0)
        pieces = list(zip(node.inputs, starts, strict=True))
        ways = []
        for old, start in pieces:
            base = self._latest(base_of(old), node.inputs)
            if not self._may_write(node, base) or self._fuses(base):
                continue
            for whole in widened(old, axis, start, extent):
                places = [(x, narrowed(whole, axis, at, x.shape[axis])) for x, at in pieces]
                new = [(x, place) for x, place in places if not self._is_in_place(base, place, x)]
                if is_small(sum(x.count for x, _ in new), base) and is_writable(whole, base):
                    ways.append((base, whole, new))
        if not ways:
            return None
        base, whole, new = min(ways, key=lambda way: len(way[2]))
        for x, place in new:
            found = layout(place, base)
            assert found, "a part of a region with strides has strides"
            base = self._update(Update("replace", *found), base, place, ops.unsqueeze(x, 0))
        return emit(whole, [base])

    def _update(self, op: Update, base: Value, written: View, *operands: Value) -> Value:
        (result,), before = emit(op, [base, *operands]), self.versions.get(base)
        original, number = (before.original, before.number + 1) if before else (base, 1)
        self.versions[result] = _Version(base, written, original, number)
        return result

    def _may_write(self, node: Node, base: Value) -> bool:
        if isinstance(base.op, Primitive) and base.op.kind is Kind.FREE:
            return False
        writable = base in self.versions or base in self.writable[node]
        return (
            writable and not at_most(base.nbytes, _FEW_BYTES) and self._becomes(node.output, base)
        )

    def _becomes(self, x: Value, base: Value) -> bool:
        """Whether `x` goes into a tensor like `base`, and is no mere part that lives on alone."""
        pending, seen = [x], {x}
        while pending:
            if (y := pending.pop()).count == base.count:
                return True
            pending += (fresh := set(self.concatenated[y]) - seen)
            seen |= fresh
        return False

    def _fuses(self, base: Value) -> bool:
        """Whether a concatenation would compute `base` as it goes, with no copy to save."""
        elementwise = isinstance(base.op, Primitive) and base.op.kind is Kind.ELEMENTWISE
        return elementwise and not self.readers[base]

    def _latest(self, base: Value, pieces: Sequence[Value]) -> Value:
        """The last version of a tensor that any of the pieces shows."""
        original = self.versions[base].original if base in self.versions else base
        later = {x: self.versions[x] for x in map(base_of, pieces) if x in self.versions}
        numbers = {
            x: version.number for x, version in later.items() if version.original is original
        }
        return max(numbers, key=numbers.__getitem__, default=base)

    def _is_in_place(self, base: Value, place: View, x: Value) -> bool:
        """Whether `base` has the elements of `x` in this place already."""
        if region_of(x) != place:
            return False
        while base is not base_of(x):
            if base not in self.versions or not are_disjoint(self.versions[base].written, place):
                return False
            base = self.versions[base].previous
        return True


def _offsets(rows: Value, extents: Shape, strides: Sequence[Size]) -> Value:
    """Where rows begin, given that their numbers count through several axes. It is no view."""
    terms = []
    for k, stride in enumerate(strides):
        inner = product(extents[k + 1 :])
        digit = rows if inner == 1 else rows / ops.as_value(inner, "int64")
        digit = ops.fmod(digit, ops.as_value(extents[k], "int64")) if k else digit
        terms.append(digit * ops.as_value(stride, "int64"))
    return sum(terms[1:], terms[0])
