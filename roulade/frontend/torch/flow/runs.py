"""Any number of a list's items, as one of them.

A list or a tuple that a loop has grown stays the same Python object, and holds a `Run` among its
other items. `indexing` makes Python's operations look into it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..diagnostics.lines import users_line
from .refusals import Conflict, Refusal
from .session import current
from .snapshots import MISSING
from .symbols import Int, retraced, settled, surely


@dataclass(frozen=True, eq=False)
class Spec:
    """The type of a tensor. An extent is None if it differs from one time to another.

    Those among them that are never 0 are `filled`. Only then does `tokens[-1:]` have a known shape.
    """

    dtype: torch.dtype
    shape: tuple[Int | None, ...] = ()
    filled: frozenset[int] = frozenset()

    @property
    def ragged(self) -> list[int]:
        return [axis for axis, extent in enumerate(self.shape) if extent is None]

    def blank(self) -> Tensor:
        return torch.zeros(self.extents(lambda _, least: least), dtype=self.dtype)

    def extents(self, unknown: Callable[[int, int], Int]) -> list[Int]:
        """`unknown` gives one that differs, for its axis and the least that it may be."""
        pairs = enumerate(self.shape)
        return [unknown(k, int(k in self.filled)) if n is None else retraced(n) for k, n in pairs]

    def columns(self, rows: Int | None = None) -> list["Spec"]:
        """Many such tensors are stacked. If an extent differs, it is kept and they are joined."""
        if len(self.ragged) > 1:
            raise Conflict("the items of a list differ in more than one extent")
        if self.ragged:
            return [Spec(torch.int64, (rows,)), Spec(self.dtype, self.shape)]
        return [Spec(self.dtype, (rows, *self.shape))]


class Run:
    def __init__(
        self,
        count: Int,
        at: Callable[[Int], Any],
        pack: Callable[[], "Table"],
        whole: Callable[[], Sequence[Any]] | None = None,
    ) -> None:
        """`at` takes an index from 0 to `count - 1`. `whole` is Python's own way to the items."""
        self.count, self.at, self.pack, self.whole = settled(count), at, pack, whole
        self.line = users_line()
        # A loop can carry the last items of a list, or the first, apart: `ends[-1]` is the one
        # before what follows the run, even an empty one, so long as `neighbours` are still there.
        self.ends: dict[int, Any] = {}
        self.neighbours: Sequence[Any] = ()
        self.wanted: set[int] = set()
        current().has_runs = True

    def __repr__(self) -> str:
        return "..."

    def __eq__(self, other: object = None) -> NoReturn:
        raise Refusal("a list that a loop has filled reaches code that cannot be followed")

    __bool__ = __eq__
    __hash__ = object.__hash__

    def take(self, start: Int, count: Int, step: int = 1) -> "Run":
        at, pack = self.at, self.pack
        return Run(count, lambda k: at(start + k * step), lambda: pack().take(start, count, step))


@dataclass(frozen=True, eq=False)
class Table:
    """Items of one form, as tensors with a row for each."""

    form: Any
    columns: list[Tensor]

    def run(self, count: Int | None = None) -> Run:
        return Run(self.columns[0].shape[0] if count is None else count, self.at, lambda: self)

    def at(self, index: Int) -> Any:
        columns, tensors = iter(self.columns), []
        for spec in self.form.specs():
            column = next(columns)
            if spec.ragged:
                length = _length(column[index])
                start = _length(column.cumsum(0)[index]) - length
                tensors.append(_narrowed(next(columns), spec.ragged[0], start, length))
            else:
                tensors.append(column[index])
        return self.form.build(Supply(tensors))

    def take(self, start: Int, count: Int, step: int) -> "Table":
        if any(spec.ragged for spec in self.form.specs()):
            raise Conflict("a list whose items differ in shape is sliced or reversed")
        if step < 0:
            start = self.columns[0].shape[0] - 1 - start
        parts = [current().memory.link(x.flip(0), [x]) if step < 0 else x for x in self.columns]
        if abs(step) == 1:
            return Table(self.form, [_narrowed(x, 0, start, count) for x in parts])
        rows = torch.arange(count) * abs(step) + start
        return Table(self.form, [current().memory.link(x[rows], [x]) for x in parts])


class Supply:
    """Hands a form its tensors, in order."""

    index: Int = None  # How many trips have been made.
    condition: Any = None  # Of a branch.
    is_head = False  # Whether they are carried into a trip.
    is_exact = False  # Whether PyTorch may be told the lengths that follow from that.

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors = iter(tensors)

    def take(self, spec: Spec) -> Tensor:
        return next(self.tensors)


def has_runs(x: Any) -> bool:
    return is_listlike(x) and any(type(item) is Run for item in x)


def is_listlike(x: Any) -> bool:
    return isinstance(x, list | tuple | deque)


def length_of(items: Sequence[Any]) -> Int:
    return settled(sum(x.count if type(x) is Run else 1 for x in items))


def nearby(items: Sequence[Any], index: int) -> Any:
    """`items[index]`, if it is known which item or run that is. Otherwise MISSING."""
    backwards = index < 0
    ordered, left = (list(items)[::-1], -index - 1) if backwards else (list(items), index)
    for place, item in enumerate(ordered):
        if type(item) is not Run:
            if left == 0:
                return item
            left -= 1
            continue
        key, beyond = -left - 1 if backwards else left, ordered[place + 1 : place + left + 2]
        if key in item.ends and list(map(id, beyond)) == list(map(id, item.neighbours[: left + 1])):
            return item.ends[key]
        item.wanted.add(key)
        if surely(item.count > left):
            return item.at(item.count - 1 - left if backwards else left)
        if not isinstance(item.count, int):
            break
        left -= item.count
    return MISSING


def _length(x: Tensor) -> Int:
    length = x.item()
    torch._check(length >= 0)
    return length


def _narrowed(x: Tensor, axis: int, start: Int, count: Int) -> Tensor:
    if surely(start == 0) and surely(count == x.shape[axis]):
        return x
    for fact in start >= 0, count >= 0, start + count <= x.shape[axis]:
        torch._check(fact)
    return x.narrow(axis, start, count)
