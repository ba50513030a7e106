"""The ways in which one Python object holds others, each as a dict that is read and written whole.

None runs the user's code: a subclass's own `__setattr__`, `__getitem__` or `clear` is bypassed.
"""

import array
import contextlib
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import WRAPPER_ASSIGNMENTS, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, ClassVar

import numpy as np

from roulade_runtime.objects import base_of, items_of, set_items, slots_of

ARRAY_LIMIT = 1 << 24  # Bytes. A larger NumPy array is taken for a table that does not change.
_REGISTRIES = ("_parameters", "_buffers", "_modules")


@dataclass(eq=False)
class Holder:
    owner: Any
    path: str
    contents: dict[Any, Any] = field(init=False)  # As they were when this was made.

    ordered: ClassVar[bool] = False  # Whether items move from key to key as others come and go.

    def __post_init__(self) -> None:
        self.contents = self.read()

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, contents: dict[Any, Any]) -> None:
        """Does nothing if the owner cannot change."""

    def path_of(self, key: Any) -> str | None:
        """None for what a walk need not follow."""
        return f"{self.path}.{key}" if self.path else str(key)


class Indexed(Holder):
    def path_of(self, key: Any) -> str | None:
        return f"{self.path}[{key!r}]"


class Items(Indexed):
    def read(self) -> dict[Any, Any]:
        return items_of(self.owner)

    def write(self, contents: dict[Any, Any]) -> None:
        set_items(self.owner, contents)


class Attributes(Items):
    """Its owner is an object's `__dict__`, or one of a module's registries."""

    def path_of(self, key: Any) -> str | None:
        is_registry = key in _REGISTRIES and isinstance(self.contents[key], dict)
        return None if is_registry or key in WRAPPER_ASSIGNMENTS else Holder.path_of(self, key)

    def write(self, contents: dict[Any, Any]) -> None:
        """No attribute is missing in between, where another thread could see it."""
        base = base_of(type(self.owner))
        for key in self.owner.keys() - contents.keys():
            base.__delitem__(self.owner, key)
        base.update(self.owner, contents)
        if list(self.owner) != list(contents):
            super().write(contents)


class Elements(Items):
    """Of a list or a deque."""

    ordered = True


class Fields(Indexed):
    """Of a tuple, which gives way to another when one of them is to differ."""

    read = Items.read

    def rebuilt(self, contents: dict[Any, Any]) -> Any:
        kind, items = type(self.owner), tuple(contents.values())
        return (
            kind(items)
            if kind.__module__.partition(".")[0] == "torch" and not hasattr(kind, "_fields")
            else tuple.__new__(kind, items)
        )


class Members(Indexed):
    def read(self) -> dict[Any, Any]:
        return {member: member for member in set.__iter__(self.owner)}

    def write(self, contents: dict[Any, Any]) -> None:
        set.clear(self.owner)
        set.update(self.owner, contents.values())


class Slots(Holder):
    def read(self) -> dict[Any, Any]:
        found = {}
        for name, slot in slots_of(type(self.owner)).items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(self.owner)
        return found

    def write(self, contents: dict[Any, Any]) -> None:
        for name in self.read().keys() - contents.keys():
            slots_of(type(self.owner))[name].__delete__(self.owner)
        for name, value in contents.items():
            slots_of(type(self.owner))[name].__set__(self.owner, value)


class Cell(Holder):
    """A variable of a closure."""

    def read(self) -> dict[Any, Any]:
        try:
            return {"": self.owner.cell_contents}
        except ValueError:
            return {}

    def write(self, contents: dict[Any, Any]) -> None:
        if contents:
            self.owner.cell_contents = contents[""]
        else:
            del self.owner.cell_contents

    def path_of(self, key: Any) -> str:
        return self.path


@dataclass(eq=False)
class Name(Holder):
    """One name in a class, or in a Python module's dict. It need not be bound."""

    name: str

    def read(self) -> dict[Any, Any]:
        table = vars(self.owner) if isinstance(self.owner, type) else self.owner
        return {self.name: table[self.name]} if self.name in table else {}

    def write(self, contents: dict[Any, Any]) -> None:
        base: Any = type if isinstance(self.owner, type) else dict
        if contents:
            store = base.__setattr__ if base is type else base.__setitem__
            store(self.owner, self.name, contents[self.name])
        else:
            (base.__delattr__ if base is type else base.__delitem__)(self.owner, self.name)


@dataclass(eq=False)
class Namespace(Holder):
    """Which of the `names` in code that was reached are bound in a class or a Python module."""

    names: set[str]

    def read(self) -> dict[Any, Any]:
        return dict.fromkeys(self._table())

    def write(self, contents: dict[Any, Any]) -> None:
        """An import that has happened since stays."""
        for name in (self._table().keys() - contents.keys()) & self.names:
            if not isinstance(self._table()[name], type | FunctionType | ModuleType):
                Name(self.owner, self.path, name).write({})

    def _table(self) -> Any:
        return vars(self.owner) if isinstance(self.owner, type) else self.owner


class Defaults(Holder):
    """Of a function, whose `history=[]` lasts from call to call."""

    def read(self) -> dict[Any, Any]:
        return {"defaults": self.owner.__defaults__, "keywords": self.owner.__kwdefaults__}

    def write(self, contents: dict[Any, Any]) -> None:
        self.owner.__defaults__, self.owner.__kwdefaults__ = contents.values()


class Bound(Holder):
    """What a `partial` has bound."""

    def read(self) -> dict[Any, Any]:
        return {name: getattr(self.owner, name) for name in ("func", "args", "keywords")}

    def write(self, contents: dict[Any, Any]) -> None:
        self.owner.__setstate__((*contents.values(), vars(self.owner)))


class Wrapped(Holder):
    """What a method, a property or a weak reference stands for."""

    def read(self) -> dict[Any, Any]:
        if isinstance(self.owner, weakref.ref):
            return {"": self.owner()}
        names = "__self__", "__func__", "fget", "fset"
        return {name: getattr(self.owner, name) for name in names if hasattr(self.owner, name)}

    def path_of(self, key: Any) -> str | None:
        return super().path_of(key) if key else f"{self.path}()"


class Bytes(Holder):
    """The numbers in an array."""

    def read(self) -> dict[Any, Any]:
        return {
            "": self.owner.tobytes() if isinstance(self.owner, np.ndarray) else bytes(self.owner)
        }

    def write(self, contents: dict[Any, Any]) -> None:
        x, data = self.owner, contents[""]
        if isinstance(x, np.ndarray):
            x[...] = np.frombuffer(data, x.dtype).reshape(x.shape)
        else:
            x[:] = array.array(x.typecode, data) if isinstance(x, array.array) else data

    def path_of(self, key: Any) -> str:
        return self.path


_BY_TYPE: list[tuple[Any, type[Holder]]] = [
    (dict, Items),
    (list | deque, Elements),
    (tuple, Fields),
    (set, Members),
    (CellType, Cell),
    (FunctionType, Defaults),
    (partial, Bound),
    (MethodType | property | staticmethod | classmethod | weakref.ref, Wrapped),
    (bytearray | array.array, Bytes),
]


def holders_of(x: Any, path: str) -> Iterator[Holder]:
    kind = type(x)
    yield from (holder(x, path) for types, holder in _BY_TYPE if issubclass(kind, types))
    if kind is np.ndarray and x.flags.writeable and x.dtype != object and x.nbytes <= ARRAY_LIMIT:
        yield Bytes(x, path)
    if slots_of(kind):
        yield Slots(x, path)
    if (table := _table_of(x)) is not None and table is not x:  # As in some dicts of attributes.
        yield from (
            Attributes(table[k], path) for k in _REGISTRIES if isinstance(table.get(k), dict)
        )
        yield Attributes(table, path)


def _table_of(x: Any) -> dict[str, Any] | None:
    kind: Any = type(x)
    try:
        table = kind.__getattribute__(x, "__dict__")
    except AttributeError:
        return None
    return table if isinstance(table, dict) else None
