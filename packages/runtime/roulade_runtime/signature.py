"""How a call's nested arguments map to a flat list of tensors, and flat results back.

A tree is JSON, and is stored in the library. It is one of:

    3                                           the tensor at this place in the flat list
    {"kind": "literal", "value": 0.5}           None, a bool, a number or a string, fixed for good
    {"kind": "constant", "name": "..."}         any other object that holds no input, as a dtype
    {"kind": "tuple", "items": [...]}           or "list"
    {"kind": "dict", "keys": [...], "items": [...]}
    {"kind": "namedtuple", "keys": [...], "items": [...]}
    {"kind": "record", "keys": [...], "items": [...]}     read by attributes, such as a dataclass
    {"kind": "object", "keys": [...], "items": [...]}     the same, with no other attributes
    {"kind": "argument", "at": "cache.layers[0]"}         in a result: what the caller passed there
    {"kind": "rows", "items": [...], "ragged": [...], "row": tree}    any number of a list's items

"row" is the tree of one such item, in terms of its own tensors. For each of these, "ragged" has
None if it is a row of the next of "items". Or it has an axis, and the next two of "items" are the
extents along that axis, and the tensors joined along it.

One of the user's own classes also has a "type", as "module:Name", and the trees of its other
"attributes" by name. A record of format 1 has no "attributes", and is built by its constructor.

An update says what the model leaves in one of the caller's containers or objects:

    {"at": "cache", "keys": [...], "items": [...], "attributes": {...}, "removed": [...]}

It has "keys" and "items" only if those change, and the attributes that are set or removed.
"""

import sys
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from . import objects
from .errors import InputError
from .inputs import is_torch

Tree: TypeAlias = int | dict[str, Any]
Found: TypeAlias = dict[str, Any]  # What a call's arguments hold, by path.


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
    classes: dict[str, Any] = field(default_factory=dict)  # And constants, by name. Not stored.
    updates: list[dict[str, Any]] | None = None  # A list, if any tree has an "argument".
    # Inputs that the library overwrites with the tensors that the model puts in their places.
    replaced: list[int] = field(default_factory=list)
    contiguous: bool = False  # Whether the result depends on how the inputs lie in memory.
    # If the original computes in bfloat16, the places of the "inputs" and "outputs" of that dtype.
    bfloat16: dict[str, list[int]] | None = None

    def to_json(self) -> dict[str, Any]:
        left_out = ("classes",) if self.bfloat16 else ("classes", "bfloat16")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def is_flat(self) -> bool:
        """Whether the tensors, in their order, are a whole call by place."""
        by_place = {name: k for k, name in enumerate(self.positional[: len(self.parameters)])}
        return self.parameters == by_place and self.updates is None

    def call(
        self,
        compute: Callable[[list[Any]], Sequence[Any]],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if self.updates is None:
            return self.nest(compute(self.bind(args, kwargs)))
        found: Found = {}
        inputs = self.bind(args, kwargs, found)
        for place in self.replaced:  # The caller may still hold the old one.
            inputs[place] = (
                inputs[place].clone() if is_torch(inputs[place]) else np.array(inputs[place])
            )
        outputs = compute(inputs)
        for update in self.updates:
            self._update(update, outputs, found)
        return self.nest(outputs, None, found)

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], found: Found | None = None
    ) -> list[Any]:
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
            self._match(tree, given.pop(name, self.defaults.get(name)), name, tensors, found)
        for name, value in given.items():
            if name not in self.defaults or not _same(value, self.defaults[name]):
                raise InputError(
                    f"the model was compiled for the arguments {list(self.parameters)}, "
                    f"but got {name!r} too"
                )
        return [tensors[place] for place in range(len(tensors))]

    def check_layout(self, tensors: Sequence[Any], names: Sequence[str]) -> None:
        for x, name in zip(tensors, names, strict=True):
            if not (x.is_contiguous() if is_torch(x) else np.asarray(x).flags.c_contiguous):
                raise InputError(
                    f"input {name!r} must be contiguous, since what the model computes depends on "
                    "strides, as with as_strided or a write through reshape: call .contiguous()"
                )

    def nest(
        self, tensors: Sequence[Any], tree: Tree | None = None, found: Found | None = None
    ) -> Any:
        """The model's result, from the program's outputs."""
        tree = self.result if tree is None else tree
        if isinstance(tree, int):
            return tensors[tree]
        kind = tree["kind"]
        if kind == "literal":
            return tree["value"]
        if kind == "constant":
            return self.classes.get(tree["name"], tree["name"])
        if kind == "argument":
            return (found or {})[tree["at"]]
        items = []
        for item in tree["items"]:
            items += [tensors[item]] if type(item) is int else self._items(tensors, item, found)
        if "type" not in tree and kind != "dict":
            return tuple(items) if kind == "tuple" else items
        named = dict(zip(tree.get("keys", range(len(items))), items, strict=True))
        if "type" not in tree:
            return named
        rest = {k: self.nest(tensors, x, found) for k, x in tree.get("attributes", {}).items()}
        return self._instance(tree, named, rest)

    def _items(self, tensors: Sequence[Any], tree: Tree, found: Found | None) -> list[Any]:
        if isinstance(tree, int) or tree["kind"] != "rows":
            return [self.nest(tensors, tree, found)]
        given, columns = (tensors[place] for place in tree["items"]), []
        for axis in tree["ragged"]:
            x = next(given)
            columns.append(_rows(x) if axis is None else _pieces(x.tolist(), next(given), axis))
        return [self.nest(row, tree["row"]) for row in zip(*columns, strict=True)]

    def _instance(self, tree: dict[str, Any], named: dict[Any, Any], rest: dict[str, Any]) -> Any:
        kind, name = tree["kind"], tree["type"]
        if name not in self.classes:
            module, _, path = name.partition(":")
            found: Any = sys.modules.get(module)
            for attribute in path.split("."):
                found = getattr(found, attribute, None)
            if kind == "namedtuple":
                found = found or namedtuple("Result", tree["keys"])
            self.classes[name] = found
        if (own := self.classes[name]) is None:
            stand_in = {"dict": dict, "record": Record, "object": Record}.get(kind)
            return stand_in(named) if stand_in else {"list": list}.get(kind, tuple)(named.values())
        if kind not in ("record", "object"):
            return objects.assemble(own, named, rest)
        return objects.assemble(own, named, named | rest) if "attributes" in tree else own(**named)

    def _update(self, update: dict[str, Any], outputs: Sequence[Any], found: Found) -> None:
        x, attributes = found[update["at"]], update["attributes"]
        if "items" in update:
            items = (self.nest(outputs, item, found) for item in update["items"])
            objects.set_items(x, dict(zip(update["keys"], items, strict=True)))
        objects.set_attributes(x, {k: self.nest(outputs, t, found) for k, t in attributes.items()})
        for name in update["removed"]:
            object.__delattr__(x, name)

    def _match(
        self, tree: Tree, value: Any, path: str, tensors: dict[int, Any], found: Found | None
    ) -> None:
        if found is not None:
            found[path] = value
        if isinstance(tree, int):
            tensors.setdefault(tree, value)
        elif tree["kind"] in ("literal", "constant"):
            self._match_fixed(tree, value, path)
        else:
            children = _children(tree, value, path)
            for subtree, (step, child) in zip(tree["items"], children.items(), strict=True):
                self._match(subtree, child, path + step, tensors, found)
            if tree.get("attributes"):
                # Another class may stand in for the example's, if only items matter.
                own = objects.attributes_of(value)
                for name, subtree in tree["attributes"].items():
                    if name in own:
                        self._match(subtree, own[name], f"{path}.{name}", tensors, found)
                    elif not _tensors_in(subtree) <= tensors.keys():
                        raise InputError(f"{path} must have the attribute {name!r}")

    def _match_fixed(self, tree: dict[str, Any], value: Any, path: str) -> None:
        if tree["kind"] == "literal":
            was, same = repr(tree["value"]), _same(value, tree["value"])
        elif (was := tree["name"]) in self.classes:
            same = value is self.classes[was] or (value == self.classes[was]) is True
        else:
            same = objects.name_of_constant(value) == was.partition("#")[0]
        if not same:
            plain = isinstance(value, int | float | str | None)
            shown = repr(value) if plain else f"a {type(value).__name__}"
            raise InputError(f"{path} was {was} when compiling, but got {shown}")


def _rows(x: Any) -> Sequence[Any]:
    """NumPy's own rows of a vector are no arrays."""
    return x.unbind() if is_torch(x) else [x[k, ...] for k in range(len(x))]


def _pieces(extents: list[int], x: Any, axis: int) -> Sequence[Any]:
    return x.split(extents, axis) if is_torch(x) else np.split(x, np.cumsum(extents), axis)[:-1]


def _same(value: Any, literal: Any) -> bool:
    plain = isinstance(value, bool | int | float | str | None)
    return plain and isinstance(value, bool) == isinstance(literal, bool) and value == literal


def _tensors_in(tree: Tree) -> set[int]:
    if isinstance(tree, int):
        return {tree}
    parts = *tree.get("items", ()), *tree.get("attributes", {}).values()
    return set().union(*map(_tensors_in, parts))


def _children(tree: dict[str, Any], value: Any, path: str) -> dict[str, Any]:
    """By the step in the path that leads to each."""
    kind, got = tree["kind"], type(value).__name__
    if kind == "dict":
        if not isinstance(value, Mapping) or set(value) != set(tree["keys"]):
            shown = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {got}"
            raise InputError(f"{path} must be a dict with the keys {tree['keys']}, got {shown}")
        return {f"[{key!r}]": value[key] for key in tree["keys"]}
    if kind == "object":
        if (own := objects.attributes_of(value)).keys() != set(tree["keys"]):
            raise InputError(f"{path} must have the attributes {tree['keys']}, got {list(own)}")
        return {f".{key}": own[key] for key in tree["keys"]}
    if kind == "record":
        if not all(hasattr(value, key) for key in tree["keys"]):
            raise InputError(f"{path} must have the attributes {tree['keys']}, got a {got}")
        return {f".{key}": getattr(value, key) for key in tree["keys"]}
    is_sequence = objects.base_of(type(value)) is not object and not isinstance(value, dict)
    if not is_sequence or len(value) != len(tree["items"]):
        shown = f"{len(value)}" if is_sequence else f"a {got}"
        raise InputError(f"{path} must be a {kind} of {len(tree['items'])} items, got {shown}")
    return {f"[{k}]": item for k, item in enumerate(value)}
