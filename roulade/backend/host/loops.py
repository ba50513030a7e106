"""Lowers a loop, and gives each carried value the cheapest home that its uses allow."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ...ir import Graph, Loop, Node, Shape, Value
from .statements import (
    Address,
    Assign,
    Buffer,
    Condition,
    Point,
    PointToOther,
    Reserve,
    Statement,
    Swap,
    While,
)
from .writer import Destination, Writer

_MOST_TRIPS = (1 << 63) - 1

Lower: TypeAlias = Callable[[Graph, Sequence[Destination]], None]  # Writes a body.


class LoopLowering:
    def __init__(self, out: Writer, node: Node, loop: Loop) -> None:
        self.out, self.node, self.loop = out, node, loop
        (self.body,) = node.bodies
        self.trip = out.variable()
        self.index = (loop.trips or 0) - 1 - self.trip if loop.reverse else self.trip
        self.head: list[Statement] = []  # Before each trip.
        self.tail: list[Statement] = []  # After it.
        self.buffers: list[Buffer] = []  # Held until the loop ends.
        self.pointed: dict[Value, Value] = {}  # For a result, the carried value that points to it.

    def write(self, lower: Lower, read: set[Value]) -> None:
        statements = self.start(lower)
        self.out.add(While(self._condition(), statements))
        self.finish(read)

    def start(self, lower: Lower) -> list[Statement]:
        """Writes what comes before the first trip. Returns the statements of a trip."""
        out, node, loop, body = self.out, self.node, self.loop, self.body
        if loop.index:
            self.head.append(Assign((loop.index.size,), (self.index,)))
        for whole, part in zip(
            node.inputs[loop.carried :], body.inputs[loop.carried :], strict=True
        ):
            out.addresses[part] = self._row(whole, part)
        scan_outputs = list(
            zip(node.outputs[loop.carried :], body.outputs[loop.carried :], strict=True)
        )
        rows = [self._scan_output(*pair) for pair in scan_outputs]
        # A scan output that grows may move, so nothing may point into it from one trip to the next.
        stacked = {} if loop.conditional else {x: self._row(whole, x) for whole, x in scan_outputs}
        destinations = [self._carry(k, stacked) for k in range(loop.carried)]

        with out.loop_body(self.trip, None if loop.conditional else loop.index) as statements:
            out.add(*self.head)
            lower(body, [*destinations, *rows])
            out.add(*self.tail, Assign(loop.varying, self._extents(body.outputs)))
            out.add(Assign((self.trip,), (self.trip + 1,)))
        out.limit(loop.trips or 0, "the trips of a loop", _MOST_TRIPS)
        out.add(Assign(loop.varying, self._extents(node.inputs)), Assign((self.trip,), (0,)))
        return statements

    def finish(self, read: set[Value]) -> None:
        """Of the last carried values, only those in `read` matter."""
        out, loop = self.out, self.loop
        if loop.ran is not None:
            out.add(Assign((loop.ran,), (self.trip,)))
        for last, x in self.pointed.items():
            if last in read:
                out.deliver(out.at(last), x)
        for buffer in self.buffers:
            out.buffers.release(buffer)

    def _condition(self) -> Condition:
        below = None if self.loop.trips is None else (self.trip, self.loop.trips)
        return Condition(below, self.out.at(self.body.inputs[0]) if self.loop.conditional else None)

    def _row(self, whole: Value, part: Value) -> Address:
        return self.out.at(whole) + self.index * part.nbytes

    def _scan_output(self, whole: Value, part: Value) -> Address:
        if self.loop.conditional:
            self.head.append(Reserve(self.out.buffer_of(whole), (self.trip + 1) * part.nbytes))
        return self._row(whole, part)

    def _carry(self, k: int, stacked: dict[Value, Address]) -> Destination:
        """Finds carried value `k` a home. Returns where the body is to leave the next one."""
        out, ties, x = self.out, self.out.liveness.ties, self.body.inputs[k]
        first, last, resizes = self.node.inputs[k], self.node.outputs[k], self.loop.resizes(x)
        if x not in ties and not resizes:
            self.pointed[last] = x
            return self._point(x, first, self.body.outputs[k], stacked)
        # It lives in the memory of the loop's result.
        out.addresses[x] = out.at(last)
        if last not in ties:
            out.deliver(out.destination(last, resizes), first)
        if x in ties:  # The body updates it in place.
            return None
        self.buffers.append(spare := out.growing(x.nbytes))
        self.tail.append(Swap(out.buffer_of(last), spare))
        return spare

    def _point(
        self, x: Value, first: Value, after: Value, stacked: dict[Value, Address]
    ) -> Destination:
        """`x` points to its first value, to the row just stacked, or to two buffers in turn."""
        out, now = self.out, self.out.pointer()
        out.addresses[x] = Address(now)
        out.add(Point(now, out.at(first)))
        if after in stacked:
            self.tail.append(Point(now, stacked[after]))
        if after in stacked or after is x or after is first:
            return None
        following, (a, b) = out.pointer(), (out.allocate(x.nbytes) for _ in range(2))
        self.buffers += a, b
        self.head.append(PointToOther(following, now, Address(a), Address(b)))
        self.tail.append(Point(now, Address(following)))
        return Address(following)

    def _extents(self, values: list[Value]) -> Shape:
        """What the varying extents are when `values` are carried."""
        return extents_of(self.loop.varying, self.body.inputs[: self.loop.carried], values)


def extents_of(variables: Shape, holders: Sequence[Value], values: Sequence[Value]) -> Shape:
    """For each variable, the extent that `values` have where `holders` have the variable."""
    pairs = zip(holders, values, strict=False)
    extents = {n: m for x, y in pairs for n, m in zip(x.shape, y.shape, strict=True)}
    return tuple(extents[n] for n in variables)
