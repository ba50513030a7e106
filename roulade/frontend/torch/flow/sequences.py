"""Turns what a loop can run over into a run, and a run back into its items."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .forms import Array, Fixed, Number, Record
from .loops import SHORT
from .refusals import Refusal
from .regions import table_of
from .runs import Run, Spec, Table, has_runs, length_of
from .session import current, running
from .subscripts import sliced
from .symbols import Int, expr_of, guarded, is_open, settled
from .values import kind_of


class Deferred(Generator[Any, Any, Any]):
    """An iterator that a loop can take whole: as a run, or by having it push each of its items."""

    def __init__(self, pull: Callable[[], Any], run: Run | None = None, push: Any = None) -> None:
        self.pull, self.run, self.push = pull, run, push
        self.born = next(current().memory.clock)
        self.iterator: Any = None
        self.done = 0  # How many items have been taken from the run.

    def taken(self, is_spent: bool = True) -> "Deferred":
        """Itself as it was. Afterwards it is empty, or else it is not known where it stands."""
        self._check_age()
        copy = Deferred(self.pull, self.rest(), self.push)
        self.run = self.push = None
        self.pull = (lambda: iter(())) if is_spent else _resumed
        return copy

    def rest(self) -> Run | None:
        if self.run is None or not self.done:
            return self.run
        count = None if self.run.count is None else self.run.count - self.done
        return self.run.take(self.done, count)

    def send(self, value: Any) -> Any:
        if self.run is None or is_open(self.run.count):
            iterator = self._started()
            return next(iterator) if value is None else iterator.send(value)
        self._check_age()
        if self.run.count is not None and not guarded(self.run.count > self.done):
            fixed(self.run.count, Refusal("its items are taken one by one", self.run.line))
            raise StopIteration
        self.done += 1
        return self.run.at(self.done - 1)

    def throw(self, *error: Any) -> Any:
        iterator = self._started()
        return iterator.throw(*error) if hasattr(iterator, "throw") else super().throw(*error)

    def _started(self) -> Any:
        self._check_age()
        if self.iterator is None:
            self.iterator, self.run, self.push = self.pull(), None, None
        return self.iterator

    def _check_age(self) -> None:
        session = running()
        if session and session.regions and self.born < session.regions[-1].accesses.start:
            raise Refusal("it advances an iterator that was made before it")


def _resumed() -> Any:
    raise Refusal("an iterator is used again after a loop over it was left")


def check_iterator(x: Any) -> None:
    """An iterator cannot be wound back after a probe, nor carried by a loop."""
    session = running()
    if session and isinstance(x, Iterator) and any(x in r.before for r in session.regions):
        raise Refusal("it advances an iterator that was made before it")


def is_long(count: Int) -> bool:
    return not isinstance(count, int) or (count >= SHORT and not current().attempt.unrolls)


def count_of(x: Any) -> Int | None:
    """The length of what `run_of` can take. It makes no run, so it costs nothing."""
    if isinstance(x, Deferred):
        return None if x.run is None or x.run.count is None else settled(x.run.count - x.done)
    if type(x) is range:
        return len(x)
    if isinstance(x, Tensor):
        return settled(x.shape[0]) if x.ndim else None
    return length_of(x) if has_runs(x) or is_numbers(x) else None


def is_endless(x: Any) -> bool:
    return isinstance(x, Deferred) and x.run is not None and x.run.count is None


def is_numbers(x: Any) -> bool:
    """Whether it is a long list of plain numbers, such as a schedule."""
    return type(x) in (list, tuple) and len(x) >= SHORT and set(map(type, x)) in ({int}, {float})


def run_of(x: Any, is_spent: bool = True) -> Run:
    if isinstance(x, Deferred):
        return x.taken(is_spent).run  # type: ignore[return-value]
    if type(x) is range:
        return counting(x.start, len(x), x.step)
    if isinstance(x, Tensor):
        return rows(x, 0)
    if is_numbers(x):
        return _numbers(tuple(x))
    return x[0] if len(x) == 1 and type(x[0]) is Run else table_of(x).run(length_of(x))


def counting(start: Int, count: Int, step: Int) -> Run:
    def pack() -> Table:
        return Table(Number(torch.int64), [torch.arange(count) * step + start])

    return Run(count, lambda k: settled(start + k * step), pack)


def _numbers(values: Sequence[Any]) -> Run:
    def pack() -> Table:
        return Table(Number(dtype := kind_of(values[0])), [torch.tensor(values, dtype=dtype)])

    return Run(len(values), lambda k: values[k] if isinstance(k, int) else pack().at(k), pack)


def repeated(item: Any, count: Int) -> Run:
    run = Run(count, lambda _: item, lambda: Table(Fixed(item), []))
    return run if item is None else table_of([run], item).run(count)


def rows(x: Tensor, axis: int) -> Run:
    def pack() -> Table:
        stacked = x.movedim(axis, 0)
        return Table(Array(Spec(x.dtype, tuple(stacked.shape[1:]))), [stacked])

    return Run(x.shape[axis], lambda k: x.select(axis, k), pack, whole=lambda: x.unbind(axis))


def pieces(x: Tensor, size: Int, axis: int) -> Run:
    extent, axis = x.shape[axis], axis % x.ndim
    count = torch.sym_max((extent + size - 1) // size, 1)

    def pack() -> Table:
        shape = tuple(None if k == axis else n for k, n in enumerate(x.shape))
        lengths = (extent - torch.arange(count) * size).clamp(max=size)
        return Table(Array(Spec(x.dtype, shape)), [lengths, x])

    return Run(count, lambda k: sliced(x, axis, slice(k * size, k * size + size)), pack)


def zipped(runs: Sequence[Run], count: Int) -> Run:
    def pack() -> Table:
        tables = [run.pack().take(0, count, 1) for run in runs]
        form = Record((), [list(range(len(runs)))], [table.form for table in tables])
        return Table(form, [column for table in tables for column in table.columns])

    return Run(count, lambda k: tuple(run.at(k) for run in runs), pack)


def backwards(items: Iterable[Any]) -> list[Any]:
    flipped = (x.take(x.count - 1, x.count, -1) if type(x) is Run else x for x in items)
    return list(flipped)[::-1]


def fixed(count: Int, refusal: Refusal) -> int:
    """The count as a number, so that a loop can be unrolled. That ties it to the example."""
    session, count = current(), settled(count)
    if isinstance(count, int):
        return count
    refusal = Refusal(f"the loop cannot run any number of times, as {refusal.reason}", refusal.line)
    if is_open(count):
        raise refusal
    session.attempt.fixings.append(refusal)
    value, sizes = int(count), expr_of(count).free_symbols
    if not sizes and not session.attempt.may_fix_sizes and count.node._expr.is_polynomial():
        session.attempt.is_hopeless = True
        raise refusal
    return value


def whole(x: Any, why: str = "its items are needed one by one") -> Any:
    """The same sequence, with no runs in it. A list is changed in place."""
    check_iterator(x)
    session = running()
    if not session or not session.has_runs or not has_runs(x):
        return x
    parts = (_unrolled(item, why) if type(item) is Run else [item] for item in x)
    items = list(itertools.chain.from_iterable(parts))
    if isinstance(x, tuple):
        return tuple(items)
    x.clear()
    x.extend(items)
    return x


def _unrolled(run: Run, why: str) -> Sequence[Any]:
    if run.whole and isinstance(run.count, int):
        return run.whole()
    refusal = Refusal(why)
    if refusal.line != run.line:
        refusal = Refusal(f"{why}, at {refusal.line}", run.line)
    if run.whole and not is_open(run.count):
        current().attempt.fixings.append(refusal)
        return run.whole()
    return [run.at(k) for k in range(fixed(run.count, refusal))]


def all_whole(x: Any, why: str, depth: int = 3) -> Any:
    """Likewise for the sequences within it."""
    x = whole(x, why)
    if depth and type(x) in (list, tuple, dict):
        pairs = x.items() if isinstance(x, dict) else enumerate(x)
        changed = {k: new for k, old in pairs if (new := all_whole(old, why, depth - 1)) is not old}
        if changed and isinstance(x, tuple):
            return tuple(changed.get(k, item) for k, item in enumerate(x))
        for key, new in changed.items():
            x[key] = new
    return x
