"""Reading and writing the items of a list that holds runs, or by a symbolic index."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..diagnostics.lines import users_line
from .refusals import Conflict, Needless, Refusal
from .regions import require, table_of
from .runs import Run, Table, has_runs, is_listlike, length_of, nearby
from .sequences import backwards, run_of, whole
from .session import current
from .snapshots import MISSING
from .symbols import Int, both, is_open, limits, open_symbols, settled, surely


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
    if has_runs(items) or all(isinstance(x, int | float | None) for x in items):
        return
    bounds = (key.start, key.stop) if isinstance(key, slice) else (key,)
    counts = [limits().get(symbol, symbol) for x in bounds for symbol in open_symbols(x)]
    trips = [int(count) for count in counts if count.is_number]
    if trips or not is_listlike(items) or any(isinstance(x, torch.nn.Module) for x in items):
        kind = Needless if trips and max(trips) <= len(items) else Refusal
        raise kind(f"it indexes a {type(items).__name__} by a number known only at run time")
