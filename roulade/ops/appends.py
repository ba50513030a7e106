"""A carried tensor that every trip extends alike, and that none reads, is a scan output."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..ir import Graph, Node, Shape, Symbol, Value, building
from ..ir.control import size_symbols
from ..ir.indexing import any_index, flatten
from ..ir.sizes import symbols
from .concatenation import Concat, concat
from .views import base_of, flip, move_axis, position, reshape


@dataclass(frozen=True)
class Appended:
    """What a trip adds to the carried value at `place`."""

    place: int
    axis: int
    part: Value
    in_front: bool

    def whole(self, first: Value, rows: Value) -> Value:
        """The last value, from the first one and from all trips' parts."""
        rows = reshape(rows, (rows.shape[0], *self.part.shape))
        joined = end_to_end(rows, self.axis, self.in_front)
        return concat([joined, first] if self.in_front else [first, joined], self.axis)


def end_to_end(rows: Value, axis: int, backwards: bool = False) -> Value:
    """The rows of a tensor, concatenated along one of their own axes."""
    parts = move_axis(flip(rows, 0) if backwards else rows, 0, axis)
    count, each, *after = parts.shape[axis:]
    return reshape(parts, (*parts.shape[:axis], count * each, *after))


def unreshaped(x: Value) -> Value:
    """What `x` is a reshape of. As a scan output, that may share memory with a carried value."""
    base, index = base_of(x), any_index(x.shape)
    return base if base.count == x.count and position(x, index) == flatten(index, x.shape) else x


def only_appended(body: Graph, count: int) -> set[int]:
    """The places of the carried values that a trip may do nothing with but extend."""
    reads, pairs = _reads(body), zip(body.inputs[:count], body.outputs, strict=False)
    return {
        place
        for place, (x, after) in enumerate(pairs)
        if isinstance(after.op, Concat) and reads[x] == reads[after] == 1
    }


def take_appends(body: Graph, varying: Shape, inner: set[Symbol]) -> list[Appended]:
    """Finds them, and removes their concatenations. `inner` are the sizes that trips differ in."""
    if not varying:
        return []
    reads, found = _reads(body), []
    for place, (x, after) in enumerate(zip(body.inputs, body.outputs, strict=False)):
        if not isinstance(after.op, Concat) or x.shape[after.op.axis] not in varying:
            continue
        axis, (pieces, own) = after.op.axis, _pieces(after, after.op, reads, set(body.nodes))
        added = [piece for piece in pieces if piece is not x]
        if reads[x] != 1 or x not in (pieces[0], pieces[-1]) or not added:
            continue
        rest = [node for node in body.nodes if node not in own]
        others = _symbols([y for y in body.outputs if y is not after])
        if inner & _symbols(added) or symbols(x.shape[axis]) & others.union(
            *map(size_symbols, rest)
        ):
            continue
        body.nodes = rest
        with building(body):
            found.append(Appended(place, axis, concat(added, axis), x is not pieces[0]))
        body.outputs[place] = found[-1].part
    return found


def _reads(body: Graph) -> Counter[Value]:
    return Counter([*body.outputs, *(x for node in body.nodes for x in node.reads())])


def _pieces(
    x: Value, op: Concat, reads: Counter[Value], body: set[Node]
) -> tuple[list[Value], set[Node]]:
    """`x` as the operands of the concatenations that serve it alone, and their nodes."""
    pieces, nodes, pending = [], set(), [x]
    while pending:
        piece = pending.pop()
        if piece.node and piece.node in body and piece.op == op and reads[piece] == 1:
            nodes.add(piece.node)
            pending += reversed(piece.node.inputs)
        else:
            pieces.append(piece)
    return pieces, nodes


def _symbols(values: Sequence[Value]) -> frozenset[Symbol]:
    return symbols(*(extent for x in values for extent in x.shape))
