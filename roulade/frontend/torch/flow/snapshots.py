"""The Python objects that a body can reach, as they were before it ran.

Unlike a `Heap`, a snapshot is taken for every loop and branch. So it leaves out the globals of a
method, or of an imported function, until that is called.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ..diagnostics.lines import is_users
from ..mutation.heap import ATOMS, is_library, is_machinery, names_in, same_contents
from ..mutation.holders import Cell, Elements, Fields, Holder, Items, Name, Slots, holders_of
from ..mutation.iterators import is_iterator
from .refusals import Conflict
from .session import running
from .symbols import SYMBOLIC


class _Missing:
    def __repr__(self) -> str:
        return "no value"


MISSING: Any = _Missing()  # The value of a variable that is unbound, or will not be read.


class Reachable:
    """An object of ours whose attributes belong to the model's state."""


@dataclass(frozen=True)
class Place:
    """Where one value is kept. All the items of a list are one value, since it may grow."""

    holder: Holder
    key: Any = None

    def __str__(self) -> str:
        is_whole = isinstance(self.holder, Elements)
        return repr(self.holder.path if is_whole else self.holder.path_of(self.key))

    def before(self) -> Any:
        return self._within(self.holder.contents)

    def read(self) -> Any:
        return self._within(self.holder.read())

    def write(self, value: Any) -> None:
        if isinstance(self.holder, Elements):
            self.holder.write(dict(enumerate(value)))
        elif value is not MISSING or not isinstance(self.holder, Cell):
            self.holder.write(self.holder.read() | {self.key: value})
        else:
            self.holder.write({})

    def _within(self, contents: dict[Any, Any]) -> Any:
        is_whole = isinstance(self.holder, Elements)
        return tuple(contents.values()) if is_whole else contents.get(self.key, MISSING)


class Snapshot:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.references = Counter[int]()  # By `id`.
        self.holders: dict[int, list[Holder]] = {}
        self.tensors: list[Tensor] = []
        self._kept: list[Any] = []  # So that no `id` is used again.
        self._walk([(root, "") for root in roots])

    def __contains__(self, x: Any) -> bool:
        return id(x) in self.references

    def add_globals(self, function: FunctionType) -> None:
        names = names_in(function.__code__)
        spaces: list[Any] = [function.__globals__]
        for space in spaces:
            table = vars(space) if isinstance(space, type) else space
            fresh = [x for x in names if x in table or space is function.__globals__]
            self._walk(self._named(space, fresh))
            inner = (table.get(name) for name in fresh)
            owners = (vars(x) if isinstance(x, ModuleType) else x for x in inner if _is_space(x))
            spaces += [x for x in owners if not any(x is other for other in spaces)]

    def changes(self) -> list[Place]:
        return [place for holder in self._changed() for place in _places(holder)]

    def restore(self) -> None:
        for holder in self._changed():
            holder.write(holder.contents)

    def _changed(self) -> list[Holder]:
        holders = (x for found in self.holders.values() for x in found if type(x) is not Fields)
        return [x for x in holders if not same_contents(x.contents, x.read())]

    def _named(self, space: Any, names: Iterable[str]) -> list[tuple[Any, str]]:
        known = self.holders.setdefault(-id(space), [])
        fresh = set(names) - {x.name for x in known if isinstance(x, Name)}
        known += (holders := [Name(space, "", name) for name in sorted(fresh)])
        return [(x, name) for holder in holders for name, x in holder.contents.items()]

    def _walk(self, pending: list[tuple[Any, str]]) -> None:
        for x, path in pending:
            if type(x) in ATOMS:
                continue
            self.references[id(x)] += 1
            if self.references[id(x)] == 1:
                self._kept.append(x)
                pending += self._open(x, path)

    def _open(self, x: Any, path: str) -> Iterator[tuple[Any, str]]:
        kind = type(x)
        if isinstance(x, Tensor):
            self.tensors.append(x)
        if not is_transparent(x):
            return
        if kind is CellType and (session := running()) and id(x) in session.flags:
            yield session.flags[id(x)][1], path
        if kind is FunctionType:
            yield from zip(x.__closure__ or (), x.__code__.co_freevars, strict=True)
            if is_users(x.__code__.co_filename):
                self.add_globals(x)
        for base in kind.__mro__:
            if -id(base) not in self.holders and not is_library(base.__module__):
                data = (k for k, v in vars(base).items() if k[:2] != "__" and not callable(v))
                yield from self._named(base, data)
        for holder in holders_of(x, path):
            if holder.owner is not x:  # Two objects may have one `__dict__`.
                if holder.owner in self:
                    continue
                self.references[id(holder.owner)] += 1
            self.holders.setdefault(id(x), []).append(holder)
            paths = ((item, holder.path_of(key)) for key, item in holder.contents.items())
            yield from ((item, inner) for item, inner in paths if inner is not None)


def is_transparent(x: Any) -> bool:
    """Whether the model can keep something in it."""
    kind = type(x)
    if kind in ATOMS or issubclass(kind, (Tensor, *SYMBOLIC, type, ModuleType, torch.Size)):
        return False
    return issubclass(kind, Reachable) or not (is_machinery(kind) or is_iterator(kind))


def _is_space(x: Any) -> bool:
    home = vars(x).get("__name__") if isinstance(x, ModuleType) else None
    return not is_library(x.__module__ if isinstance(x, type) else home)


def _places(holder: Holder) -> list[Place]:
    if isinstance(holder, Elements):
        return [Place(holder)]
    old, new = holder.contents, holder.read()
    if not isinstance(holder, Cell | Items | Name | Slots):
        raise Conflict(f"it changes {holder.path!r}, a {type(holder.owner).__name__}")
    if not isinstance(holder, Cell) and old.keys() != new.keys():
        key = next(iter(old.keys() ^ new.keys()))
        raise Conflict(f"it adds or removes {holder.path_of(key)!r}")
    return [Place(holder, k) for k in old | new if old.get(k, MISSING) is not new.get(k, MISSING)]
