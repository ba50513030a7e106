"""Finds the axes along which a loop's values do not mix: its channels.

An operator ties an axis of its result to an axis of an operand if each element is computed from the
same place along both. It mixes an axis that it reduces, cuts, joins or reshapes. Axes that are
tied, round the loop too, and of which none is mixed, are one channel. Each point of the channels,
such as one head of one sequence, is then a small loop of its own, over the other axes alone.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from networkx.utils import UnionFind

from ..ir import Index, Loop, Node, Shape, Size, Type, Value
from ..ir import sizes as sz
from ..ir.indexing import any_index, axis_symbols
from ..ops.concatenation import Concat
from ..ops.primitive import Kind, Primitive
from ..ops.reductions import Reduce
from ..ops.views import View, base_of

_Axis = tuple[Value, int]

# A value that lacks a channel is computed again at each point of it. It may be so many times as
# large as a point of the largest value.
_REPEATED = 4


@dataclass(frozen=True)
class Scan(Loop):
    """A counted loop that is one kernel. It reads its rows through views at its index.

    Its body has only views, pointwise operators, copies, concatenations and reductions. Each next
    carried value is the result of a node of its own that is no view.
    """

    axis: int = 0  # Of the trips in each scan output, as in `stacked`.

    def infer(self, node: Node) -> list[Type]:
        (body,), trips = node.bodies, self.trips or 0
        rows = body.outputs[self.carried :]
        wholes = (Type(stacked(x.shape, trips, self.axis), x.dtype) for x in rows)
        return [*(x.type for x in body.inputs), *wholes]


def stacked(row: Sequence[Size], trips: Size, axis: int) -> Shape:
    """A row's shape or index, with that of the trips at an axis, or last if there are too few."""
    return *row[:axis], trips, *row[axis:]


class Channels:
    def __init__(self, node: Node) -> None:
        (self._body,) = node.bodies
        body, self._tied, self._mixed = self._body, UnionFind(), list[_Axis]()
        computed = [n.output for n in body.nodes if not _is_free(n)]
        # What is read from outside can be read anywhere, so a view of it mixes nothing.
        self._local = dict.fromkeys([*body.inputs, *computed])
        for inner in body.nodes:
            self._tie(inner)
        for x, after in zip(body.inputs, body.outputs, strict=False):
            self._align(x, after)
        self.values = list(dict.fromkeys([*self._local, *body.outputs]))
        self.largest = max(self.values, key=lambda x: guessed(x.count))
        self._choose()

    def of(self, x: Value) -> list[int | None]:
        """For each axis of a value of the body, the number of its channel, if it is one."""
        return [self._numbers.get(self._tied[x, axis]) for axis in range(x.rank)]

    def inner(self, x: Value) -> Shape:
        """The shape of a value at one point of the channels."""
        return tuple(n if c is None else 1 for n, c in zip(x.shape, self.of(x), strict=True))

    def index(self, x: Value, point: Index, inner: Index) -> Index:
        return tuple(i if c is None else point[c] for i, c in zip(inner, self.of(x), strict=True))

    def lacking(self, x: Value) -> list[int]:
        return [c for c in range(len(self.extents)) if c not in self.of(x)]

    def _tie(self, node: Node) -> None:
        op, result = node.op, node.output
        if isinstance(op, View):
            if node.inputs[0] in self._local:
                self._tie_view(op, node.inputs[0], result)
            return
        for x in node.inputs:
            self._align(x, result)
            if isinstance(op, Reduce):
                self._mixed += ((x, axis) for axis in range(x.rank - op.depth, x.rank))
            elif isinstance(op, Concat):
                self._mixed += (x, op.axis), (result, op.axis)

    def _align(self, x: Value, y: Value) -> None:
        for axis, (n, m) in enumerate(zip(x.shape, y.shape, strict=True)):
            if n == m != 1:
                self._tied.union((x, axis), (y, axis))

    def _tie_view(self, op: View, base: Value, x: Value) -> None:
        index, symbols = any_index(x.shape), axis_symbols(x.shape)
        for axis, entry in enumerate(op.source):
            own = [k for k, symbol in enumerate(symbols) if symbol in sz.symbols(entry)]
            if len(own) == 1 and (index[own[0]], x.shape[own[0]]) == (entry, base.shape[axis]):
                self._tied.union((base, axis), (x, own[0]))
            else:
                self._mixed += [(base, axis), *((x, k) for k in own)]

    def _classes(self, x: Value) -> list[_Axis]:
        return [self._tied[x, axis] for axis, n in enumerate(x.shape) if n != 1]

    def _choose(self) -> None:
        """The channels are among the axes of the largest value."""
        mixed = {self._tied[axis] for axis in self._mixed}
        met = defaultdict[_Axis, set[_Axis]](set)  # The classes that some value has beside it.
        for x in dict.fromkeys([*self.values, *(n.output for n in self._body.nodes)]):
            classes = self._classes(x)
            mixed.update(c for c in classes if classes.count(c) > 1)
            for c in classes:
                met[c].update(classes)
        chosen = [c for c in self._classes(self.largest) if c not in mixed]
        self._number(chosen, mixed, met)
        most = _REPEATED * guessed(sz.product(self.inner(self.largest)))
        dropped = {
            c
            for x in self.values
            for c in self.lacking(x)
            if guessed(sz.product(self.inner(x))) > most
            # A channel that is empty has no point at which to write a result that lacks it.
            or (x in self._body.outputs and not sz.at_most(1, self.extents[c]))
        }
        if dropped:
            mixed.update(chosen[c] for c in dropped)
            self._number([c for c in chosen if c not in mixed], mixed, met)

    def _number(self, chosen: list[_Axis], mixed: set[_Axis], met: dict[_Axis, set[_Axis]]) -> None:
        """Values that never meet, such as two running averages, share channels of equal extent."""
        self.extents: Shape = tuple(x.shape[axis] for x, axis in chosen)
        self._numbers = {c: number for number, c in enumerate(chosen)}
        for x, axis in (c for c in met if c not in mixed and c not in chosen):
            taken = {self._numbers.get(c) for c in met[x, axis]}
            free = (k for k, n in enumerate(self.extents) if n == x.shape[axis] and k not in taken)
            if (number := next(free, None)) is not None:
                self._numbers[x, axis] = number


class KeptValues:
    """Which values a trip keeps, at one point of the channels. It computes the others when read."""

    def __init__(self, node: Node) -> None:
        (body,) = node.bodies
        self._after = dict(zip(body.inputs, body.outputs, strict=False))
        reads = defaultdict[Value, list[Size]](list)
        for inner in (n for n in body.nodes if not _is_free(n)):
            for x in dict.fromkeys(inner.inputs):
                each = isinstance(inner.op, Reduce | Concat)
                reads[base_of(x)].append((x if each else inner.output).count)
        self.rows = body.outputs[len(body.inputs) :]
        for x in self.rows:
            reads[base_of(x)].append(x.count)
        self.kept: list[Value] = []  # In the order in which to compute them.
        self.fixed: list[Value] = []  # Results that are the same on every trip.
        # For each value, the kept ones that it is computed from, and whether at its own index.
        self._sources = {x: {(x, True)} for x in body.inputs}
        self._needs: dict[Value, set[tuple[Value, bool]]] = {}
        moving, self.recurrent = moving_in(node), set(body.inputs)
        for inner in body.nodes:
            x = inner.output
            if self.recurrent.intersection(inner.inputs):
                self.recurrent.add(x)
            self._add(inner, reads[x], x in moving)
        # A carried value whose next one can be written over it.
        self.in_place = {after: x for x, after in self._after.items() if self._ends_at(x, after)}

    def _add(self, node: Node, reads: list[Size], moves: bool) -> None:
        x = node.output
        aligned = not isinstance(node.op, View | Reduce | Concat)
        needs = {
            (source, own and aligned and y.shape == x.shape)
            for y in node.inputs
            for source, own in self._sources.get(y, ())
        }
        self._sources[x] = self._needs[x] = needs
        if _is_free(node):
            return
        needed = isinstance(node.op, Reduce) or x in self._after.values()
        if needed or (moves and self._is_worth_keeping(node, reads)):
            self.kept.append(x)
            self._sources[x] = {(x, True)}
        elif not moves:
            self.fixed.append(x)

    def _is_worth_keeping(self, node: Node, reads: list[Size]) -> bool:
        """One instruction on what is in memory anyway costs less than a store and a load."""
        assert isinstance(node.op, Primitive)
        count, bases = node.output.count, map(base_of, node.inputs)
        if sz.at_most(sum(reads), count):
            return False
        at_hand = all(y.node is None or y in self.kept or y not in self._needs for y in bases)
        broadcast = not all(sz.at_most(n, count) for n in reads)
        return broadcast or not at_hand or not sz.at_most(node.op.flops(node), count)

    def _ends_at(self, x: Value, after: Value) -> bool:
        later = [self._needs[y] for y in self.kept[self.kept.index(after) + 1 :]]
        later += (self._sources.get(y, set()) for y in self.rows)
        read_later = any(source is x for sources in later for source, _ in sources)
        return not read_later and (x, False) not in self._needs[after]

    def nbytes(self, channels: Channels) -> Size:
        """The memory that one point of the channels takes."""
        held = [*self._after, *(x for x in self.kept if x not in self.in_place)]
        return sum(Value(channels.inner(x), x.dtype).nbytes for x in held)


def moving_in(node: Node) -> set[Value]:
    """The values of a loop's body that may differ from trip to trip."""
    assert isinstance(node.op, Loop)
    (body,) = node.bodies
    moving = set(body.inputs)
    for inner in body.nodes:
        if node.op.index in sz.symbols(*inner.op.sizes()) or moving.intersection(inner.inputs):
            moving.add(inner.output)
    return moving


def _is_free(node: Node) -> bool:
    return isinstance(node.op, Primitive) and node.op.kind is Kind.FREE


def guessed(size: Size) -> float:
    """To compare sizes by."""
    return math.fabs(sz.evaluate(size, defaultdict(lambda: 64)))
