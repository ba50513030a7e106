"""Takes nested arguments and results apart into tensors, and the tree that `Signature` stores."""

import dataclasses
import inspect
from collections import deque, namedtuple
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from itertools import count
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from roulade_runtime.objects import attributes_of, name_of_class, name_of_constant
from roulade_runtime.signature import Signature, Tree

from ...errors import InputError, UnsupportedError
from ..source import Call

NESTING_LIMIT = 100
_LITERALS = (bool, int, float, str, type(None))
_CONSTANTS = (torch.dtype, torch.device, Enum)
_TENSORS = (torch.Tensor, np.ndarray, np.generic, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclasses.dataclass
class Rows:
    """Any number of a list's items. `layout` says how they are cut from the tensors."""

    tensors: list[Any]
    layout: dict[str, Any]


class Leaves:
    """Collects tensors, each under a name that says where it was found."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.names: list[str] = []
        self.classes: dict[str, Any] = {}  # And constants, as a `Signature` has them.
        self.known: dict[int, Tree] = {}  # By `id`: what is not to be described again.
        self._within: list[int] = []

    def describe(self, item: Any, path: str, is_attribute: bool = False) -> Tree:
        """An attribute may be anything. Elsewhere, what cannot be taken apart is refused."""
        if id(item) in self.known:
            return self.known[id(item)]
        if isinstance(item, _TENSORS):
            self.tensors.append(item)
            self.names.append(unused(path, self.names))
            return len(self.tensors) - 1
        if isinstance(item, _LITERALS):
            return {"kind": "literal", "value": item}
        if isinstance(item, Rows):
            places = [self.describe(x, path) for x in item.tensors]
            return {"kind": "rows", "items": places, **item.layout}
        opened = None if id(item) in self._within else _open(item := _with_keywords(item))
        if opened and len(self._within) < NESTING_LIMIT:
            self._within.append(id(item))
            tree = self._container(item, *opened, path, is_attribute)
            self._within.pop()
            return tree
        if not opened and (is_attribute or isinstance(item, _CONSTANTS)):
            return {"kind": "constant", "name": self._remember(name_of_constant(item), item)}
        raise UnsupportedError(
            f"{path} is a {type(item).__name__}, but arguments and results must be tensors, "
            "numbers, strings or None, in tuples, lists, dicts or the attributes of objects, "
            f"at most {NESTING_LIMIT} deep"
        )

    def _container(
        self, item: Any, kind: str, children: dict[Any, Any], path: str, is_attribute: bool
    ) -> Tree:
        first, lenient = len(self.tensors), is_attribute or kind == "object"
        items = [self.describe(x, f"{path}.{key}", lenient) for key, x in children.items()]
        tree: dict[str, Any] = {"kind": kind, "items": items}
        if kind not in ("tuple", "list"):
            tree["keys"] = list(children)
        if type(item) in (tuple, list, dict, torch.Size, MappingProxyType):
            return tree
        rest = attributes_of(item)
        if kind in ("record", "object"):
            rest = {name: x for name, x in rest.items() if name not in children}
        # A mapping may keep its items in an attribute.
        outer = self.known
        self.known = outer | {id(x): k for k, x in enumerate(self.tensors[first:], first)}
        tree["attributes"] = {k: self.describe(x, f"{path}.{k}", True) for k, x in rest.items()}
        self.known = outer
        return tree | {"type": self._remember(name_of_class(type(item)), type(item))}

    def _remember(self, name: str, item: Any) -> str:
        names = (f"{name}#{k}" if k else name for k in count())
        return next(x for x in names if _equal(self.classes.setdefault(x, item), item))

    def describe_result(self, result: Any) -> Tree:
        """Fields and keys name outputs by themselves. Other outputs are `output.0` and so on."""
        tree = self.describe(result, "output")
        if isinstance(tree, dict) and "keys" in tree:
            self.names = [name.removeprefix("output.") for name in self.names]
        return tree


def unused(name: str, taken: Collection[str]) -> str:
    return unused(f"{name}_", taken) if name in taken else name


class Arguments(Leaves):
    """A call, by the names of the model's parameters."""

    def __init__(self, parameters: inspect.Signature, call: Call) -> None:
        super().__init__()
        try:
            self.bound = parameters.bind(*call.args, **call.kwargs).arguments
        except TypeError as error:
            names = list(parameters.parameters)
            raise InputError(f"the arguments do not fit the model's {names}: {error}") from None
        self.positional: list[str] = []
        self.defaults: dict[str, Any] = {}
        for name, parameter in parameters.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                self.positional += [f"{name}_{k}" for k in range(len(self.bound.get(name, ())))]
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                self.positional.append(name)
            if isinstance(parameter.default, _LITERALS):
                self.defaults[name] = parameter.default
        self.by_place = self.positional[: len(call.args)]
        given = dict(zip(self.by_place, call.args, strict=True)) | dict(call.kwargs)
        order = dict.fromkeys([*self.positional, *parameters.parameters, *given])
        self.trees = {name: self.describe(given[name], name) for name in order if name in given}

    def rebuild(self, tensors: Sequence[Any]) -> Call:
        """The same call, on other tensors."""
        signature = self.signature(0, {})
        given = {name: signature.nest(tensors, tree) for name, tree in self.trees.items()}
        return Call(tuple(given.pop(name) for name in self.by_place), given)

    def signature(self, result: Tree, classes: Mapping[str, Any]) -> Signature:
        known = {**self.classes, **classes}
        return Signature(self.trees, self.positional, result, self.defaults, known)


def parameters_of(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except ValueError:  # A function written in C.
        return inspect.signature(lambda *args, **kwargs: None)


def _with_keywords(item: Any) -> Any:
    """The results of `torch.max` and its like have fields, but a class that takes no keywords."""
    if type(item).__module__ != "torch.return_types":
        return item
    return namedtuple(type(item).__name__, type(item).__match_args__)(*item)


def _equal(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, _CONSTANTS) and a == b)


def _open(item: Any) -> tuple[str, dict[Any, Any]] | None:
    if isinstance(item, (*_CONSTANTS, type, ModuleType, torch.nn.Module)):
        return None
    if dataclasses.is_dataclass(item):
        # Hugging Face's outputs are mappings too, and hold only the fields that are set.
        fields = [field.name for field in dataclasses.fields(item) if field.init]
        keys = list(item) if isinstance(item, Mapping) else fields
        return "record", {key: getattr(item, key) for key in keys}
    if isinstance(item, Mapping):
        return ("dict", dict(item)) if all(isinstance(key, _LITERALS) for key in item) else None
    if isinstance(item, tuple) and hasattr(type(item), "_fields"):
        return "namedtuple", dict(zip(item._fields, item, strict=True))  # type: ignore[attr-defined]
    if isinstance(item, tuple | list | deque):
        return "tuple" if isinstance(item, tuple) else "list", dict(enumerate(item))
    # Of a class written in C, attributes are only a part.
    *own, _ = type(item).__mro__
    is_native = not own or any(inspect.isbuiltin(vars(x).get("__new__")) for x in own)
    if isinstance(item, SimpleNamespace) or not (is_native or callable(item)):
        return "object", attributes_of(item)
    return None
