"""How the axes of a view lie in memory."""

from collections import defaultdict

from ..ir import Size, Value
from ..ir.indexing import with_axis
from ..ir.sizes import evaluate
from ..ops.views import position

_LARGE = 1024  # What a symbolic size is taken to be.


def roughly(size: Size) -> int:
    return evaluate(size, defaultdict(lambda: _LARGE))


def mean_steps(x: Value) -> dict[int, float]:
    """For each axis longer than 1, how far apart its elements are. They need not be evenly so."""
    corner = (0,) * x.rank

    def step(axis: int, last: Size) -> float:
        span = position(x, with_axis(corner, axis, last)) - position(x, corner)
        return abs(roughly(span)) / max(1, roughly(last))

    return {axis: step(axis, n - 1) for axis, n in enumerate(x.shape) if n != 1}


def memory_order(x: Value) -> tuple[int, ...]:
    """The axes, outermost first. Those of extent 1, and broadcast ones, keep their places."""
    steps = {axis: step for axis, step in mean_steps(x).items() if step}
    moving = iter(sorted(steps, key=lambda axis: -steps[axis]))
    return tuple(next(moving) if axis in steps else axis for axis in range(x.rank))
