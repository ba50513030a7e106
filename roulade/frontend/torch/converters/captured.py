"""The markers of Python's own loops and branches. The interpreter hands over the bodies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch.fx import Node

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ..flow import markers
from ..registry import converts
from ..scalars import Number, Scalar, as_size, as_tensor, check


@dataclass
class Token:
    slots: Sequence[Value] = ()
    index: Size | Number = 0  # In a loop, of the trip. After it, the number of trips.


Bodies: TypeAlias = Sequence[Callable[[Token], Sequence[Value]]]


@converts(markers.loop)
def loop(
    trips: Any, conditional: bool, first: Sequence[Value], *, bodies: Bodies, node: Node
) -> Token:
    if isinstance(trips, int) and trips == 0:
        return Token(first)
    varying = {user.args[1:3] for user in node.users if user.target is markers.size}

    def alike(slot: int, new: Value, old: Value) -> Value:
        pairs = enumerate(zip(new.shape, old.shape, strict=True))
        return ops.with_shape(new, tuple(a if (slot, k) in varying else b for k, (a, b) in pairs))

    def step(index: Size, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        after = map(alike, range(len(first)), bodies[0](Token(carried, index)), carried)
        return [*after, ops.as_value(index + 1, "int64")], []

    start = [*first, ops.as_value(0, "int64")]
    (*last, ran), _ = ops.for_loop(
        step, start, None if trips is None else as_size(trips), conditional
    )
    return Token(last, Number(ran, signed=False))


@converts(markers.branch)
def branch(condition: Scalar, *, bodies: Bodies, node: Node) -> Token:
    yes, no = bodies
    return Token(ops.cond(as_tensor(condition), lambda: yes(Token()), lambda: no(Token())))


@converts(markers.otherwise, *markers.CLOSING)
def end(token: Token, results: Sequence[Value]) -> None:
    raise UnsupportedError("a value is used outside the loop or branch that made it")


@converts(markers.size)
def size(token: Token, slot: int, axis: int, least: int) -> Size | Number:
    return token.index if slot == markers.INDEX else token.slots[slot].shape[axis]


@converts(markers.tensor, markers.contents)
def tensor(token: Token, slot: int, shape: Sequence[Size], *, dtype: str) -> Value:
    return ops.with_shape(token.slots[slot], tuple(shape))


@converts(markers.hidden, markers.saved)
def same(x: Size | Value) -> Size | Value:
    return x


@converts(markers.check)
def check_(condition: Scalar, message: str) -> None:
    check(condition, message)


@converts(markers.assume, markers.forget)
def hint(fact: Any = None) -> None:
    """These are for PyTorch alone."""
