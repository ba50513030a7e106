"""Python's operations on sequences, for those whose length is symbolic or large."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..lines import users_line
from .forms import Array, Fixed, Number, Record, kind_of
from .loops import SHORT
from .refusals import Conflict, Needless, Refusal
from .regions import require, table_of
from .runs import Run, Spec, Table, has_runs, is_listlike, length_of, nearby
from .session import current, running
from .snapshots import MISSING
from .subscripts import sliced
from .symbols import Int, both, expr_of, guarded, is_open, limits, open_symbols, settled, surely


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

    def throw(self, *error: Any) -> Any:  # type: ignore[override]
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


def check_stream(x: Any) -> None:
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
    check_stream(x)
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


def item_of(items: Sequence[Any], index: Int) -> Any:
    count = length_of(items)
    from_end = settled(index - count)
    is_near_end = isinstance(from_end, int) and from_end < 0 and surely(index >= 0)
    for key in [index] * isinstance(index, int) + [from_end] * is_near_end:
        if (found := nearby(items, key)) is not MISSING:
            return found
    return run_of(items).at(_inside(items, index))


def _inside(items: Sequence[Any], index: Int) -> Int:
    """The index, counted from the front. It is checked at each call."""
    count = length_of(items)
    if (inside := settled(both(settled(index >= -count), settled(index < count)))) is False:
        raise IndexError("list index out of range")
    require(inside, f"IndexError: list index out of range\n  at {users_line()}")
    return _from_front(index, count)


def _with_item(items: Sequence[Any], index: Int, item: Any) -> Run:
    table = table_of(items, item)
    if any(spec.ragged for spec in table.form.specs()):
        raise Conflict("an item is replaced in a list whose items differ in shape")
    pairs = zip(table.columns, table.form.flatten(item), strict=True)
    columns = [current().memory.link(x.select_scatter(y, 0, index), [x, y]) for x, y in pairs]
    return Table(table.form, columns).run(length_of(items))


def slice_of(items: Sequence[Any], part: slice) -> list[Any]:
    items, step = list(items), 1 if part.step is None else int(part.step)
    start, stop = part.start, part.stop
    if step < 0:  # The same items of the reversed list.
        items, step = backwards(items), -step
        start, stop = (None if n is None else -1 - n for n in (start, stop))
    # Items that are not in a run come off the ends as they are, whatever their forms.
    while isinstance(start, int) and start > 0 and items and type(items[0]) is not Run:
        if not (stop is None or (isinstance(stop, int) and stop != 0)):
            break
        items, start, stop = items[1:], start - 1, stop - 1 if stop and stop > 0 else stop
    while isinstance(stop, int) and stop < 0 and items and type(items[-1]) is not Run:
        if not (start is None or surely(start >= 0)):
            break
        items, stop = items[:-1], stop + 1 or None
    if not has_runs(items) and all(isinstance(n, int | None) for n in (start, stop)):
        return items[start:stop:step]
    if step == 1 and stop is None and (start is None or surely(start == 0)):
        return items
    count = length_of(items)
    first, last = (_clamped(n, count, end) for n, end in ((start, 0), (stop, count)))
    length = settled((_at_least(last - first, 0) + step - 1) // step)
    return [run_of(items).take(first, length, step)] if items else []


def _from_front(index: Int, count: Int) -> Int:
    if surely(index >= 0):
        return index
    return index + count if surely(index < 0) else index + count * torch.sym_ite(index < 0, 1, 0)


def _clamped(bound: Int | None, count: Int, default: Int) -> Int:
    if bound is None:
        return default
    bound = _at_least(_from_front(bound, count), 0)
    return bound if surely(bound <= count) else torch.sym_min(bound, count)


def _at_least(n: Int, low: int) -> Int:
    return n if surely(n >= low) else torch.sym_max(n, low)


class Subscripted:
    """Stands for a list or a tuple, while it is indexed."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> Any:
        items, key = self.items, _key(key)
        bounds = (key.start, key.stop) if isinstance(key, slice) else (key,)
        if not has_runs(items):
            if not any(map(is_open, bounds)):
                return items[key]
            _check_varying(items, key)
        if isinstance(key, slice):
            return (tuple if isinstance(items, tuple) else list)(slice_of(items, key))
        return item_of(items, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        key = _key(key)
        if isinstance(key, slice) and key == slice(None):
            self.items[:] = value
        elif isinstance(key, int) and not has_runs(self._up_to(key)):
            self.items[key] = value
        elif isinstance(key, slice) or not (has_runs(self.items) or is_open(key)):
            whole(self.items)[key] = value
        else:
            _check_varying(self.items, key)
            self.items[:] = [_with_item(self.items, _inside(self.items, key), value)]

    def __delitem__(self, key: Any) -> None:
        if isinstance(key, int) and key in (0, -1) and has_runs(self.items):
            pop(self.items, key)
        else:
            del whole(self.items)[key]

    def _up_to(self, index: int) -> list[Any]:
        return list(self.items)[index:] if index < 0 else list(self.items)[: index + 1]


def pop(items: Any, index: Int = -1) -> Any:
    if not isinstance(index, int) or index not in (0, -1):
        return whole(items).pop(index)
    item, rest = item_of(items, index), slice_of(items, slice(1, None) if index == 0 else slice(-1))
    items.clear()
    items.extend(rest)
    return item


def _key(key: Any) -> Any:
    if isinstance(key, slice):
        return slice(*map(_key, (key.start, key.stop, key.step)))
    is_index = isinstance(key, Tensor) and not key.is_floating_point()
    return settled(key.item() if is_index else key)


def _check_varying(items: Any, key: Any) -> None:
    """A loop over layers, or over a list with something for each of them, is better unrolled."""
    if has_runs(items) or all(isinstance(x, int | float) for x in items):
        return
    bounds = (key.start, key.stop) if isinstance(key, slice) else (key,)
    symbols = set().union(*map(open_symbols, bounds))
    is_fixed = any(limits().get(symbol, symbol).is_number for symbol in symbols)
    if is_fixed or not is_listlike(items) or any(isinstance(x, torch.nn.Module) for x in items):
        raise Needless(f"it indexes a {type(items).__name__} by a number known only at run time")
