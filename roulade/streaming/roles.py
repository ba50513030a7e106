"""What a tensor of the offline graph is to a stream. One that has no role is simply computed."""

from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeAlias

from ..errors import UnsupportedError
from ..ir import If, Index, Node, Shape, Size
from ..ir.indexing import flatten, unflatten, with_axis
from .clock import Progress


class Layout(NamedTuple):
    """Where time lies in a tensor. A reshape may have merged it with axes before and after it."""

    axis: int
    outer: Size = 1
    inner: Size = 1

    @property
    def is_merged(self) -> bool:
        return (self.outer, self.inner) != (1, 1)

    @property
    def time(self) -> int:
        """Its axis once the merged ones are split off."""
        return self.axis + self.is_merged

    def shape(self, like: Shape, rows: Size) -> Shape:
        return with_axis(like, self.axis, self.outer * rows * self.inner)

    def split_shape(self, like: Shape, rows: Size) -> Shape:
        return (*like[: self.axis], *self._extents(rows), *like[self.axis + 1 :])

    def split(self, index: Index, rows: Size) -> Index:
        parts = unflatten(index[self.axis], self._extents(rows))
        return (*index[: self.axis], *parts, *index[self.axis + 1 :])

    def merge(self, index: Index, rows: Size) -> Index:
        end = self.axis + len(self._extents(rows))
        place = flatten(index[self.axis : end], self._extents(rows))
        return (*index[: self.axis], place, *index[end:])

    def _extents(self, rows: Size) -> Shape:
        return (self.outer, rows, self.inner) if self.is_merged else (rows,)


@dataclass(frozen=True)
class Stream:
    """It has a time axis of `length` rows, and each call computes those that have become ready."""

    layout: Layout
    length: Size
    ready: Progress


@dataclass(frozen=True)
class Early:
    """It follows from the stream's first frames, and is known once there are `start` of them."""

    start: int


@dataclass(frozen=True)
class Late:
    """It is known only at the stream's end, because of `cause`."""

    cause: Node


Role: TypeAlias = Stream | Early | Late


def name_of(node: Node) -> str:
    if node.origin:
        return repr(str(node.origin))
    return "a branch" if isinstance(node.op, If) else "a step"


def refuse(node: Node, why: str) -> NoReturn:
    raise UnsupportedError(f"the model cannot be streamed: {name_of(node)} {why}")
