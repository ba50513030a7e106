"""Takes a user's objects apart and puts them together, and runs no code of their classes."""

import contextlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from types import MemberDescriptorType
from typing import Any

_BUILT_IN = (OrderedDict, defaultdict, dict, deque, list, tuple, object)
_SETTINGS = {defaultdict: "default_factory", deque: "maxlen"}  # Attributes that no dict holds.
OWN_KEYS = "__dict__"  # Stands for the attributes of a dict that is its own `__dict__`.


def base_of(kind: type) -> Any:
    """The built-in type that holds an instance's items."""
    return next(base for base in _BUILT_IN if issubclass(kind, base))


def items_of(x: Any) -> dict[Any, Any]:
    base = base_of(type(x))
    if issubclass(base, dict):
        return dict(base.items(x))
    return {} if base is object else dict(enumerate(base.__iter__(x)))


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    tables = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {k: x for t in tables for k, x in t.items() if isinstance(x, MemberDescriptorType)}


def attributes_of(x: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        table = object.__getattribute__(x, "__dict__")
        found |= {OWN_KEYS: True} if table is x else table
    for name, slot in slots_of(type(x)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(x)
    if setting := _SETTINGS.get(base_of(type(x))):
        found[setting] = object.__getattribute__(x, setting)
    return found


def assemble(kind: type, items: Mapping[Any, Any], attributes: Mapping[str, Any]) -> Any:
    base, attributes = base_of(kind), dict(attributes)
    x = tuple.__new__(kind, items.values()) if base is tuple else base.__new__(kind)
    if base is deque:
        deque.__init__(x, (), attributes.pop("maxlen"))
    if base not in (tuple, object):
        set_items(x, items)
    set_attributes(x, attributes)
    return x


def set_items(x: Any, items: Mapping[Any, Any]) -> None:
    base = base_of(type(x))
    base = type(x) if base is object else base
    base.clear(x)
    if isinstance(x, Mapping):
        for key, value in items.items():
            base.__setitem__(x, key, value)
    else:
        base.extend(x, items.values())


def set_attributes(x: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if name == OWN_KEYS:
            object.__setattr__(x, name, x)
        elif name in slots_of(type(x)) or name == _SETTINGS.get(base_of(type(x))):
            object.__setattr__(x, name, value)
        else:
            object.__getattribute__(x, "__dict__")[name] = value


def name_of_class(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def name_of_constant(x: Any) -> str:
    """What another process can tell a dtype, a function or any other object by."""
    if isinstance(x, Enum | bytes | complex | range) or type(x).__name__ in ("dtype", "device"):
        return repr(x)
    return name_of_class(x) if hasattr(x, "__qualname__") else f"a {name_of_class(type(x))}"
