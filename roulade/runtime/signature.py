"""How a call's nested arguments map to a flat list of tensors, and flat results back.

A tree is JSON, and is stored in the library. It is one of:

    3                                           the tensor at this place in the flat list
    {"kind": "literal", "value": 0.5}           None, a bool, a number or a string, fixed for good
    {"kind": "tuple", "items": [...]}           or "list"
    {"kind": "dict", "keys": [...], "items": [...]}
    {"kind": "namedtuple", "type": "module:Name", "keys": [...], "items": [...]}
    {"kind": "record", "type": "module:Name", "keys": [...], "items": [...]}

A record is anything built from keywords and read by attributes, such as a dataclass.
"""

import sys
from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..errors import InputError

Tree: TypeAlias = int | dict[str, Any]


class Record(dict[str, Any]):
    """Stands in for a result whose class is not imported. Reads by name, attribute or place."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass
class Signature:
    parameters: dict[str, Tree]  # Those that the model was compiled for.
    positional: list[str]  # The names that positional arguments take, in order.
    result: Tree
    defaults: dict[str, Any] = field(default_factory=dict)  # Only those that are literals.
    classes: dict[str, type] = field(default_factory=dict)  # By "type". Not stored.

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "classes"}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The call's tensors, in the order of the program's inputs."""
        if len(args) > len(self.positional):
            raise InputError(f"expected the arguments {self.positional}, got {len(args)} arguments")
        given = dict(zip(self.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise InputError(f"the argument {name!r} was given twice")
            given[name] = value
        tensors: dict[int, Any] = {}
        for name, tree in self.parameters.items():
            if name not in given and (name not in self.defaults or isinstance(tree, int)):
                raise InputError(f"the argument {name!r} is missing")
            _match(tree, given.pop(name, self.defaults.get(name)), name, tensors)
        for name, value in given.items():
            if name not in self.defaults or not _same(value, self.defaults[name]):
                raise InputError(
                    f"the model was compiled for the arguments {list(self.parameters)}, "
                    f"but got {name!r} too"
                )
        return [tensors[place] for place in range(len(tensors))]

    def nest(self, tensors: Sequence[Any], tree: Tree | None = None) -> Any:
        """The model's result, from the program's outputs."""
        tree = self.result if tree is None else tree
        if isinstance(tree, int):
            return tensors[tree]
        kind = tree["kind"]
        if kind == "literal":
            return tree["value"]
        items = [self.nest(tensors, item) for item in tree["items"]]
        if kind in ("tuple", "list"):
            return tuple(items) if kind == "tuple" else items
        named = dict(zip(tree["keys"], items, strict=True))
        return named if kind == "dict" else self._class(tree)(**named)

    def _class(self, tree: dict[str, Any]) -> type:
        name = tree["type"]
        if name not in self.classes:
            module, _, path = name.partition(":")
            found: Any = sys.modules.get(module)
            for attribute in path.split("."):
                found = getattr(found, attribute, None)
            plain = Record if tree["kind"] == "record" else namedtuple("Result", tree["keys"])
            self.classes[name] = found or plain
        return self.classes[name]


def _same(value: Any, literal: Any) -> bool:
    plain = isinstance(value, bool | int | float | str | None)
    return plain and isinstance(value, bool) == isinstance(literal, bool) and value == literal


def _match(tree: Tree, value: Any, path: str, tensors: dict[int, Any]) -> None:
    if isinstance(tree, int):
        tensors[tree] = value
        return
    kind, got = tree["kind"], type(value).__name__
    if kind == "literal":
        if not _same(value, tree["value"]):
            shown = repr(value) if isinstance(value, int | float | str | None) else f"a {got}"
            raise InputError(f"{path} was {tree['value']!r} when compiling, but got {shown}")
        return
    if kind == "dict":
        if not isinstance(value, Mapping) or set(value) != set(tree["keys"]):
            shown = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {got}"
            raise InputError(f"{path} must be a dict with the keys {tree['keys']}, got {shown}")
        children = {f"[{key!r}]": value[key] for key in tree["keys"]}
    elif kind == "record":
        if not all(hasattr(value, key) for key in tree["keys"]):
            raise InputError(f"{path} must have the attributes {tree['keys']}, got a {got}")
        children = {f".{key}": getattr(value, key) for key in tree["keys"]}
    else:
        if not isinstance(value, tuple | list) or len(value) != len(tree["items"]):
            shown = f"{len(value)}" if isinstance(value, tuple | list) else f"a {got}"
            raise InputError(f"{path} must be a {kind} of {len(tree['items'])} items, got {shown}")
        children = {f"[{k}]": item for k, item in enumerate(value)}
    for subtree, (step, child) in zip(tree["items"], children.items(), strict=True):
        _match(subtree, child, path + step, tensors)
