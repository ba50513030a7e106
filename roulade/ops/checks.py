"""Rules about shapes: settled while compiling if they can be, and otherwise at each call."""

from collections.abc import Iterable

from ..errors import ModelError
from ..ir import Require, Size, emit
from ..ir.sizes import at_most


def require(low: Size, high: Size, message: str) -> None:
    """`low <= high` must hold, or `message` says what is wrong."""
    if at_most(high + 1, low):
        raise ModelError(message)
    if not at_most(low, high):
        emit(Require(high - low, message), [])


def require_equal(a: Size, b: Size, message: str) -> None:
    require(a, b, message)
    require(b, a, message)


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def axes_of(axes: int | Iterable[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes)]
    if len(set(found)) < len(found):
        raise ModelError(f"the axes {found} name one axis twice")
    return found
