"""How much memory may go to keeping a value for all trips of a loop at once.

A loop over chunks is often there to save memory, which hoisting must not undo. But a cell's gates
should be hoisted at any length, and lengths are symbolic. So the measure is one trip: its value may
be a few times what the trip takes, gives and carries anyway.
"""

from collections.abc import Iterable

from ..ir import Loop, Node, Size, Value
from ..ir.sizes import at_most, symbols
from ..ops.contraction import PART_LIMIT

_SMALL_TOTAL = 64 << 20  # Bytes for all trips that are always granted.
_SMALL_ROW = 16 << 10  # Bytes for each trip that are granted if the trips are not known.
_FACTOR = PART_LIMIT  # A cell has up to so many gates for each element of its state.


class Budget:
    def __init__(self, node: Node, loop: Loop) -> None:
        (body,) = node.bodies
        self._trips, self._inner = loop.trips or 0, {loop.index, *loop.defines()}
        self._state = self._elements(body.inputs[: loop.carried])
        self._streamed = self._elements(body.inputs[loop.carried :] + body.outputs[loop.carried :])

    def streams(self, count: Size) -> None:
        """Counts more elements that each trip takes from outside."""
        self._streamed += count

    def allows(self, x: Value, for_state: bool = True) -> bool:
        """Without `for_state`, what is carried is no reason to keep `x`."""
        if isinstance(self._trips, int):
            small = at_most(x.nbytes * self._trips, _SMALL_TOTAL)
        else:
            small = at_most(x.nbytes, _SMALL_ROW)
        return small or at_most(x.count, _FACTOR * (self._streamed + for_state * self._state))

    def _elements(self, values: Iterable[Value]) -> Size:
        return sum(x.count for x in values if self._inner.isdisjoint(symbols(*x.shape)))
