"""What the values that one variable may have are like, as a way to turn them into tensors and back.

Both sides of a branch, or all trips of a loop, must agree on a form. `join` widens a form until it
covers one more value, and gives the form itself if it already does.
"""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..mutation.holders import Fields, Holder, holders_of
from . import markers, sharing
from .columns import column_specs, columns_of
from .refusals import Conflict, Refusal
from .runs import Run, Spec, Supply, Table, has_runs, length_of, nearby
from .scope import Scope
from .session import absence, current
from .snapshots import MISSING
from .symbols import (
    NUMBERS,
    Int,
    is_open,
    open_symbols,
    retraced,
    same_number,
    settled,
    surely,
)
from .values import can_open, described, is_int, kind_of, same, scalar, truth_of, unknown

_KINDS = (torch.bool, torch.int64, torch.float64)  # Of Python's numbers. Each holds those before.
_SEQUENCES = (list, tuple, deque)


class Form:
    def join(self, value: Any, scope: Scope) -> "Form":
        if value is MISSING:
            return self
        is_optional = is_open(absence(value)) or (value is None and scope.promotes)
        if is_optional and not isinstance(self, Maybe | Fixed):
            return Maybe(self).join(value, scope)
        return self._join(settled(value), scope)

    def flatten(self, value: Any) -> list[Tensor]:
        if value is MISSING:
            return [spec.blank() for spec in self.specs()]
        return self._flatten(settled(value))

    def specs(self) -> list[Spec]:
        return []

    def build(self, supply: Supply) -> Any:
        raise NotImplementedError

    def _join(self, value: Any, scope: Scope) -> "Form":
        raise NotImplementedError

    def _flatten(self, value: Any) -> list[Tensor]:
        return []

    def _conflict(self, value: Any) -> Conflict:
        mine = described(self.build(Samples()))
        return Conflict(f"is {mine} at one time and {described(value)} at another")


@dataclass(frozen=True, eq=False)
class Fixed(Form):
    """Always the same object, or the same constant."""

    value: Any

    def build(self, supply: Supply) -> Any:
        return retraced(self.value) if is_int(self.value) else self.value

    def _join(self, value: Any, scope: Scope) -> Form:
        if same(self.value, value):
            return self
        if self.value is MISSING:
            return outline(value, scope)
        if self.value is None and (scope.promotes or is_open(absence(value))):
            return Maybe(_contents(value, scope.unrelated()))
        if scope.is_branch and callable(self.value) and callable(value):
            return Callee([self.value, value])
        may_count = scope.index is not None and is_int(self.value) and is_int(value)
        if may_count and scope.is_older(step := settled(value - self.value)):
            return Counter(self.value, step)
        if not can_open(self.value) and not isinstance(self.value, NUMBERS):
            raise self._conflict(value)
        return _opened(self.value, scope, as_before=True).join(value, scope)

    def _flatten(self, value: Any) -> list[Tensor]:
        if not same(self.value, value):
            raise Conflict("a variable differs each time that the same code is traced")
        return []


@dataclass(frozen=True, eq=False)
class Counter(Form):
    """An integer that each trip adds the same to. A guess, until the next probe bears it out."""

    start: Int
    step: Int

    def build(self, supply: Supply) -> Any:
        return settled(retraced(self.start) + retraced(self.step) * supply.index)

    def _join(self, value: Any, scope: Scope) -> Form:
        if is_int(value) and same_number(value, self.start + self.step * (scope.index + 1)):
            return self
        return Number(torch.int64).join(value, scope)


@dataclass(frozen=True, eq=False)
class Number(Form):
    dtype: torch.dtype

    def specs(self) -> list[Spec]:
        return [Spec(self.dtype)]

    def build(self, supply: Supply) -> Any:
        x = supply.take(Spec(self.dtype))
        return truth_of(x) if self.dtype == torch.bool else x.item()

    def _join(self, value: Any, scope: Scope) -> Form:
        if isinstance(value, Tensor):
            return _opened(value, scope).join(self.build(Samples()), scope)
        if not isinstance(value, NUMBERS):
            raise self._conflict(value)
        wider = _KINDS.index(dtype := kind_of(value)) > _KINDS.index(self.dtype)
        return Number(dtype) if wider else self

    def _flatten(self, value: Any) -> list[Tensor]:
        return [scalar(value, self.dtype)]


@dataclass(frozen=True, eq=False)
class Array(Form):
    spec: Spec

    def specs(self) -> list[Spec]:
        return [self.spec]

    def build(self, supply: Supply) -> Any:
        return supply.take(self.spec)

    def _join(self, value: Any, scope: Scope) -> Form:
        dtype, shape = self.spec.dtype, self.spec.shape
        takes_numbers = not shape and (scope.promotes or dtype == torch.bool)
        if takes_numbers and isinstance(value, NUMBERS) and torch.can_cast(kind_of(value), dtype):
            return self
        if not isinstance(value, Tensor) or (value.dtype, value.ndim) != (dtype, len(shape)):
            raise self._conflict(value)
        pairs = zip(shape, value.shape, strict=True)
        common = tuple(a if a is not None and same_number(a, b) else None for a, b in pairs)
        filled = (self.spec.filled | _filled(shape, common)) & _filled(value.shape, common)
        wider = Spec(dtype, common, filled)
        return (
            self if (wider.ragged, filled) == (self.spec.ragged, self.spec.filled) else Array(wider)
        )

    def _flatten(self, value: Any) -> list[Tensor]:
        return [value if isinstance(value, Tensor) else scalar(value, self.spec.dtype)]


@dataclass(frozen=True, eq=False)
class Maybe(Form):
    """None, or a value. It is built as such a value, which `absence` knows about."""

    present: Form

    def specs(self) -> list[Spec]:
        return [Spec(torch.bool), *self.present.specs()]

    def build(self, supply: Supply) -> Any:
        absent, value = Number(torch.bool).build(supply), self.present.build(supply)
        current().optional[id(value)] = value, absent
        return value

    def _join(self, value: Any, scope: Scope) -> Form:
        present = self.present if value is None else self.present._join(value, scope.unrelated())
        return self if present is self.present else Maybe(present)

    def _flatten(self, value: Any) -> list[Tensor]:
        present = self.present.flatten(MISSING if value is None else value)
        return [scalar(absence(value), torch.bool), *present]


@dataclass(frozen=True, eq=False)
class Either:
    """One of two functions or modules. Calling it is a branch."""

    condition: Any
    yes: Any
    no: Any

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal("which function or module this is depends on data, so it can only be called")


@dataclass(frozen=True, eq=False)
class Callee(Form):
    """Something to call, which each side of a branch chooses."""

    chosen: list[Any]  # By the two probes, and then by the two sides as they are recorded.

    def build(self, supply: Supply) -> Any:
        return Either(supply.condition, *self.chosen[-2:])

    def _flatten(self, value: Any) -> list[Tensor]:
        if not current().probes:
            self.chosen.append(value)
        return []


@dataclass(frozen=True, eq=False)
class Record(Form):
    """A container or an object that is made anew, with the same keys or the same length."""

    model: Any
    keys: list[list[Any]]  # For each of its holders.
    parts: list[Form]

    def specs(self) -> list[Spec]:
        return [spec for part in self.parts for spec in part.specs()]

    def build(self, supply: Supply) -> Any:
        values = iter([part.build(supply) for part in self.parts])
        if isinstance(self.model, tuple):
            return Fields(self.model, "").rebuilt(dict(enumerate(values)))
        made = copy.copy(self.model)
        for holder, keys in zip(holders_of(made, ""), self.keys, strict=True):
            holder.write({key: next(values) for key in keys})
        return sharing.rebuilt(self, made)

    def _join(self, value: Any, scope: Scope) -> Form:
        if type(value) is not type(self.model):
            raise self._conflict(value)
        contents = [holder.contents for holder in holders_of(value, "")]
        if list(map(list, contents)) != self.keys or (
            has_runs(value) and not self._has_same_runs(value)
        ):
            if type(value) not in _SEQUENCES:
                raise Conflict(f"is {described(value)} whose keys change")
            return _stretch(self.build(Samples(scope.index)), value, scope)
        if value in scope.before:
            scope.opened.add(id(value))
        values = [x for table in contents for x in table.values()]
        parts = [part.join(x, scope) for part, x in zip(self.parts, values, strict=True)]
        return self if parts == self.parts else replace(self, parts=parts)

    def _has_same_runs(self, items: Sequence[Any]) -> bool:
        """Whether the runs among the items are the same as ever."""
        pairs = zip(self.parts, items, strict=True)
        return all(isinstance(p, Fixed) and p.value is x for p, x in pairs if type(x) is Run)

    def _flatten(self, value: Any) -> list[Tensor]:
        sharing.taken_apart(self, value)
        values = [x for holder in holders_of(value, "") for x in holder.contents.values()]
        return [x for part, v in zip(self.parts, values, strict=True) for x in part.flatten(v)]


@dataclass(frozen=True, eq=False)
class Stretch(Form):
    """A sequence in which some number of items of one form lie between items that stay."""

    kind: Any
    first: list[Any]
    last: list[Any]
    item: Form
    count: Form
    ends: dict[int, Form] = field(default_factory=dict)  # See `Run.ends`.

    def specs(self) -> list[Spec]:
        ends = (spec for end in self.ends.values() for spec in end.specs())
        return [*column_specs(self.item), *ends]

    def build(self, supply: Supply) -> Any:
        count = None if isinstance(self.count, Number) else self.count.build(supply)
        rows = count if supply.is_exact or isinstance(self.count, Fixed) else None
        columns = list(map(supply.take, column_specs(self.item, rows)))
        run = Table(self.item, columns).run(count if supply.is_head else rows)
        run.ends = {key: end.build(supply) for key, end in self.ends.items()}
        run.neighbours = self.last or self.first[::-1]
        return sharing.rebuilt(self, self.kind([*self.first, run, *self.last]))

    def _join(self, value: Any, scope: Scope) -> Form:
        if type(value) is not self.kind:
            raise self._conflict(value)
        if (middle := self._middle(value)) is None:
            return _stretch(self.build(Samples(scope.index)), value, scope)
        item, count = covering(middle, scope, self.item), self.count.join(length_of(middle), scope)
        ends = self._ends(value, scope) if isinstance(count, Counter) else {}
        if (item, count, ends) == (self.item, self.count, self.ends):
            return self
        return replace(self, item=item, count=count, ends=ends)

    def _ends(self, items: Sequence[Any], scope: Scope) -> dict[int, Form]:
        ends = {key: end.join(nearby(items, key), scope) for key, end in self.ends.items()}
        wanted = {key for run in items if type(run) is Run for key in run.wanted}
        stay = [*self.first, *self.last]
        if not (self.first and self.last) and not has_runs(stay):
            keys = range(-len(self.first), len(self.last))
            needed = (k for k in keys if any(w <= k < 0 or 0 <= k <= w for w in wanted & {*keys}))
            ends |= {key: Fixed(stay[key]) for key in needed if key not in ends}
        return ends

    def _middle(self, value: Iterable[Any]) -> list[Any] | None:
        items, stay = list(value), [*self.first, *self.last]
        start, stop = len(self.first), len(items) - len(self.last)
        fits = start <= stop and all(map(same, stay, [*items[:start], *items[stop:]]))
        return items[start:stop] if fits else None

    def _flatten(self, value: Any) -> list[Tensor]:
        sharing.taken_apart(self, value)
        middle, ends = self._middle(value), [nearby(value, key) for key in self.ends]
        if middle is None or any(end is MISSING for end in ends):
            raise Conflict("a list changes at the end that it is read from")
        flat = (
            x for form, v in zip(self.ends.values(), ends, strict=True) for x in form.flatten(v)
        )
        return [*columns_of(middle, self.item), *flat]


class Samples(Supply):
    """Makes up tensors, so that one form can be joined with a value that stands for another."""

    def __init__(self, index: Int = None) -> None:
        self.index = unknown() if index is None else index

    def take(self, spec: Spec) -> Tensor:
        shape = spec.extents(lambda _, least: unknown(least))
        return markers.tensor(torch.empty(0), 0, shape, spec.dtype)


def outline(value: Any, scope: Scope) -> Form:
    """The narrowest form of a value that holds nothing which was made in the scope."""
    value = settled(value)
    is_cleared = id(value) in current().optional and absence(value) is False
    return Fixed(value) if scope.is_older(value) and not is_cleared else _opened(value, scope)


def _opened(value: Any, scope: Scope, as_before: bool = False) -> Form:
    form = _contents(value, scope, as_before)
    return Maybe(form) if is_open(absence(value)) else form


def _contents(value: Any, scope: Scope, as_before: bool = False) -> Form:
    if isinstance(value, NUMBERS):
        return Number(kind_of(value))
    if isinstance(value, Tensor):
        shape = tuple(
            settled(n) if open_symbols(n) <= scope.older_symbols else None for n in value.shape
        )
        return Array(Spec(value.dtype, shape, _filled(value.shape, shape)))
    if type(value) is Run or not can_open(value):
        raise Conflict(f"is {described(value)}, which cannot be kept in tensors")
    holders: list[Holder] = list(holders_of(value, ""))
    if value in scope.before:
        scope.opened.add(id(value))
        holders = scope.before.holders.get(id(value), holders) if as_before else holders
    items = [x for holder in holders for x in holder.contents.values()]
    if any(type(x) is Run and not scope.is_older(x) for x in items):
        return _stretch(value, value, scope.unrelated())
    model = value if isinstance(value, tuple) else copy.copy(value)
    return Record(model, [list(h.contents) for h in holders], [outline(x, scope) for x in items])


def _filled(shape: Sequence[Int | None], common: Sequence[Int | None]) -> frozenset[int]:
    """Of the axes that differ, those along which a tensor of this shape is sure not to be empty."""
    differing = ((k, n) for k, n in enumerate(shape) if common[k] is None)
    return frozenset(k for k, n in differing if n is not None and surely(n >= 1))


def _stretch(old: Any, new: Any, scope: Scope) -> Form:
    if type(old) not in _SEQUENCES or getattr(old, "maxlen", None) is not None:
        raise Conflict(f"is {described(old)} whose length changes")
    a, b, shared = list(old), list(new), []
    for _ in "front", "back":
        count = 0
        while count < min(len(a), len(b)) and same(a[count], b[count]) and scope.is_older(a[count]):
            count += 1
        shared.append(a[:count])
        a, b = a[count:][::-1], b[count:][::-1]
    item = covering([*a, *b], scope)
    length = outline(length_of(a), scope).join(length_of(b), scope)
    return Stretch(type(old), shared[0], shared[1][::-1], item, length)


def covering(items: Sequence[Any], scope: Scope, form: Form | None = None) -> Form:
    """A form for each of the items, and for each item of the runs among them."""
    distinct = {id(x): x for x in items}.values()
    samples = [x.pack().form.build(Samples()) if type(x) is Run else x for x in distinct]
    for x in sorted(samples, key=lambda x: x is None):
        inner = replace(scope.unrelated(), is_item=True, promotes=scope.promotes or x is None)
        form = form.join(x, inner) if form else _opened(x, inner)
    if not form or not form.specs():
        raise Conflict("is a list that holds no tensors or numbers")
    return form
