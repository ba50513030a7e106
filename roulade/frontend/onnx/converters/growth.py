"""Values that a Loop carries while they grow by the same amount in each trip.

A loop's carried values keep their shapes, so such a value lies in a buffer with room for all the
trips that the loop may take, and the body sees the part that is filled. Each trip copies it all.
"""

from dataclasses import dataclass

from .... import ops
from ....errors import UnsupportedError
from ....ir import Shape, Size, Value
from ....ir import sizes as sz


@dataclass(frozen=True)
class Growth:
    first: Shape
    steps: Shape  # What each trip adds to each extent.

    @classmethod
    def between(cls, old: Value, new: Value) -> "Growth | None":
        """How a value grew in one trip, if it did so by a fixed amount."""
        steps = tuple(b - a for a, b in zip(old.shape, new.shape, strict=False))
        fixed = old.rank == new.rank and all(isinstance(n, int) and n >= 0 for n in steps)
        return cls(old.shape, steps) if fixed and any(steps) else None

    def after(self, trips: Size) -> Shape:
        return tuple(n + step * trips for n, step in zip(self.first, self.steps, strict=True))

    def buffer(self, x: Value, limit: Size) -> Value:
        return ops.pad(x, [(0, step * limit) for step in self.steps])

    def filled(self, buffer: Value, trips: Size) -> Value:
        """The value after some trips, which are no more than the buffer has room for."""
        return ops.view(buffer, self.after(trips), lambda *index: index)

    def stored(self, x: Value, trips: Size, limit: Size) -> Value:
        """The buffer for the value after some trips. Its last element fills the spare room."""
        if x.shape != self.after(trips):
            raise UnsupportedError("a carried value must grow by the same amount in each trip")

        def source(*index: Size) -> list[Size]:
            axes = zip(index, x.shape, self.steps, strict=True)
            return [sz.minimum(i, n - 1) if step else i for i, n, step in axes]

        return ops.view(x, self.after(limit), source)


class Grown(Exception):  # Not an error: the loop is converted again, with buffers for these.
    def __init__(self, growths: dict[int, Growth]) -> None:
        self.growths = growths
