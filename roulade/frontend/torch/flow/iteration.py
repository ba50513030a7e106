"""Python's iterators, and the methods of its lists, on runs."""

import builtins
import functools
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import library
from .forms import Array, Record
from .functions import followed
from .indexing import pop
from .regions import require, table_of
from .replacements import OWN, number_in, replaces
from .runs import Run, Table, has_runs, is_listlike, length_of
from .sequences import (
    Deferred,
    backwards,
    count_of,
    counting,
    is_endless,
    is_long,
    is_numbers,
    run_of,
    whole,
    zipped,
)
from .session import current
from .symbols import (
    Int,
    guarded,
    is_open,
    settled,
    surely,
)
from .values import kind_of, scalar


def _is_lazy(x: Any) -> bool:
    return isinstance(x, Deferred) or ((count := count_of(x)) is not None and is_long(count))


def _walk(run: Run) -> Deferred:
    return Deferred(lambda: iter(whole([run])), run)


@replaces(range)
def range_(*bounds: Any) -> Any:
    bounds = tuple(map(number_in, bounds))
    if not any(isinstance(n, torch.SymInt) for n in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if is_open(step):
        require(step != 0, "ValueError: range() arg 3 must not be zero")
        sign = 1 if surely(step >= 0) else torch.sym_ite(step > 0, 1, -1)
    elif step == 0:
        raise ValueError("range() arg 3 must not be zero")
    else:
        sign = 1 if step > 0 else -1
    span, stride = (stop - start) * sign, torch.sym_max(step * sign, 1)
    span = span if surely(span >= 0) else torch.sym_max(span, 0)
    return (counting(start, (span + stride - 1) // stride, step),)


@replaces(itertools.count)
def count_(start: Any = 0, step: Any = 1) -> Any:
    if not all(isinstance(n, int | torch.SymInt) for n in (start, step)):
        return OWN
    return Deferred(lambda: itertools.count(start, step), counting(start, None, step))


@replaces(len)
def len_(x: Any) -> Any:
    if isinstance(x, Tensor) and x.ndim:
        return x.shape[0]
    return length_of(x) if has_runs(x) else OWN


@replaces(iter)
def iter_(x: Any, *sentinel: Any) -> Any:
    if isinstance(x, Deferred) and not sentinel:
        return x
    return _walk(run_of(x)) if not sentinel and _is_lazy(x) else OWN


@replaces(enumerate)
def enumerate_(iterable: Any, start: Int = 0) -> Any:
    if count_of(iterable) is not None and _is_lazy(iterable):
        run = run_of(iterable)
        return _walk(zipped([counting(start, run.count, 1), run], run.count))
    is_pushed = isinstance(iterable, Deferred) or is_open(start)
    return followed(library.enumerate_)(iterable, start) if is_pushed else OWN


@replaces(zip)
def zip_(*parts: Any, strict: bool = False) -> Any:
    if any(type(part) is Run for part in parts):
        return _unzip(parts)
    counts = [count_of(x) for x in parts if not is_endless(x)]
    if not counts or any(n is None for n in counts):
        return OWN
    if all(isinstance(n, int) for n in counts) and not all(map(is_long, counts)):
        return OWN
    for other in counts[1:] * strict:
        if (equal := settled(other == counts[0])) is False:
            return OWN
        require(equal, "ValueError: the arguments of zip() differ in length")
    count = functools.reduce(_least, counts)
    # An iterator that is longer than the others is not used up.
    runs = [run_of(x, (n := count_of(x)) is not None and surely(n <= count)) for x in parts]
    return _walk(zipped(runs, count))


def _least(a: Int, b: Int) -> Int:
    return a if surely(a <= b) else b if surely(b <= a) else torch.sym_min(a, b)


def _unzip(items: Sequence[Any]) -> Any:
    """`zip(*pairs)`."""
    table = table_of(items)
    if not isinstance(table.form, Record) or not is_listlike(table.form.model):
        return zip(*whole(list(items)), strict=False)
    columns, count, found = iter(table.columns), length_of(items), []
    for part in table.form.parts:
        own = Table(part, [next(columns) for spec in part.specs() for _ in spec.columns()])
        found.append((own.run(count),))
    return iter(found)


@replaces(reversed)
def reversed_(x: Any) -> Any:
    if isinstance(x, Deferred) or not _is_lazy(x):
        return OWN
    return _walk(backwards([run_of(x)])[0])


@replaces(list)
def list_(x: Any = ()) -> Any:
    if isinstance(x, Deferred) and x.push:
        return followed(library.collected)(x)
    if has_runs(x) or is_numbers(x):
        return list(x)
    return [run_of(x)] if count_of(x) is not None and _is_lazy(x) and type(x) is not range else OWN


def with_runs(x: Any) -> Any:
    """As a list that holds runs, if `list` would make it one. Otherwise as it is."""
    return x if (items := list_(x)) is OWN else items


@replaces(tuple)
def tuple_(x: Any = ()) -> Any:
    return OWN if (items := list_(x)) is OWN else tuple(items)


@replaces(sum)
def sum_(items: Any, /, start: Any = 0) -> Any:
    if not _is_lazy(items) or type(items) is range or is_numbers(items):
        return OWN
    items = list_(items) if isinstance(items, Tensor) else items
    if has_runs(items) and guarded(length_of(items) > 0):
        table = table_of(items)
        is_tensor = isinstance(table.form, Array) and not table.form.spec.ragged
        if is_tensor and (column := table.columns[0]).is_floating_point():
            return start + column.sum(0)
    return followed(library.sum_)(items, start)


@replaces(any)
def any_(items: Any) -> Any:
    return OWN if type(items) is range else followed(library.any_)(items)


@replaces(all)
def all_(items: Any) -> Any:
    return OWN if type(items) is range else followed(library.all_)(items)


@replaces(map)
def map_(function: Any, *sequences: Any) -> Any:
    return followed(library.map_)(function, *sequences)


@replaces(functools.reduce)
def reduce_(function: Any, items: Any, *initial: Any) -> Any:
    return followed(library.reduce_)(function, items, *initial) if _is_lazy(items) else OWN


@replaces(itertools.accumulate)
def accumulate_(iterable: Any, *args: Any, **kwargs: Any) -> Any:
    return followed(library.accumulate_)(iterable, *args, **kwargs) if _is_lazy(iterable) else OWN


@replaces(itertools.pairwise)
def pairwise_(iterable: Any) -> Any:
    if count_of(iterable) is None or not _is_lazy(iterable):
        return OWN
    run = run_of(iterable)
    count = torch.sym_max(run.count - 1, 0)
    return _walk(zipped([run, run.take(1, count)], count))


@replaces(itertools.chain)
def chain_(*parts: Any) -> Any:
    return followed(library.chain_)(*parts) if any(map(_is_lazy, parts)) else OWN


@replaces(itertools.product)
def product_(*parts: Any, repeat: int = 1) -> Any:
    if not any(map(_is_lazy, parts)) or repeat < 1:
        return OWN
    lists = [list(with_runs(x)) for x in parts]
    return followed(library.product_)(*lists * repeat)


class _Progress(Deferred):
    """A compiled loop has no progress bar."""

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    close = refresh = set_description = set_postfix = update = write = _ignore


def progress(name: str, *args: Any, **options: Any) -> Any:
    """In place of `tqdm` and `trange`."""
    items = range_(*args) if name == "trange" else args[0] if args else options.get("iterable")
    if isinstance(items, Deferred):
        items = items.taken()
        return _Progress(items.pull, items.run, items.push)
    if not _is_lazy(items):
        return OWN
    run = run_of(items)
    return _Progress(lambda: iter(whole([run])), run)


def extreme(original: Any, *args: Any, **kwargs: Any) -> Any:
    """`min` or `max`, which export replaces by functions of its own."""
    if kwargs or not args:
        return OWN
    items = args if len(args) > 1 else args[0]
    if isinstance(items, Deferred):
        items = list(with_runs(items))
    if not is_listlike(items):
        return OWN
    if not has_runs(items) and not any(isinstance(x, Tensor) or is_open(x) for x in items):
        return original(items) if len(args) == 1 else OWN
    return followed(library.reduce_)(functools.partial(_better, original is builtins.max), items)


def _better(is_max: bool, a: Any, b: Any) -> Any:
    """The first, unless the second beats it."""
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return (torch.sym_max if is_max else torch.sym_min)(a, b)
    like = a if isinstance(a, Tensor) else b
    a, b = (x if isinstance(x, Tensor) else scalar(x, _promoted(like, x)) for x in (a, b))
    return current().memory.link(torch.where(b > a if is_max else b < a, b, a), [a, b])


def _promoted(x: Tensor, number: Any) -> torch.dtype:
    return x.dtype if torch.can_cast(kind_of(number), x.dtype) else kind_of(number)


@replaces(list.extend, deque.extend)
def extend(items: Any, more: Any) -> Any:
    more = with_runs(more)
    return items.extend(whole(more) if getattr(items, "maxlen", None) else more)


@replaces(list.insert)
def insert(items: Any, index: Int, item: Any) -> Any:
    return items.insert(0, item) if index is not None and surely(index == 0) else OWN


@replaces(list.reverse, deque.reverse)
def reverse(items: Any) -> None:
    flipped = backwards(items)
    items.clear()
    items.extend(flipped)


@replaces(list.pop, deque.pop)
def pop_(items: Any, index: Int = -1) -> Any:
    return pop(items, index) if has_runs(items) else OWN


@replaces(deque.popleft)
def popleft(items: Any) -> Any:
    return pop_(items, 0)
