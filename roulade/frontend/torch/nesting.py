"""Takes nested arguments and results apart into tensors, and the tree that `Signature` stores."""

import dataclasses
import inspect
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...errors import InputError, UnsupportedError
from ...runtime.signature import Signature, Tree
from ..source import Call

_LITERALS = (bool, int, float, str, type(None))
_TENSORS = (torch.Tensor, np.ndarray, np.generic, torch.SymInt, torch.SymFloat, torch.SymBool)


class Leaves:
    """Collects tensors, each under a name that says where it was found."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.names: list[str] = []
        self.classes: dict[str, type] = {}

    def describe(self, item: Any, path: str) -> Tree:
        if isinstance(item, _TENSORS):
            self.tensors.append(item)
            self.names.append(self._unused(path))
            return len(self.tensors) - 1
        if isinstance(item, _LITERALS):
            return {"kind": "literal", "value": item}
        kind, children = _open(item := _with_keywords(item), path)
        items = [self.describe(child, f"{path}.{key}") for key, child in children.items()]
        tree: dict[str, Any] = {"kind": kind, "items": items}
        if kind not in ("tuple", "list"):
            tree["keys"] = list(children)
        if kind in ("namedtuple", "record"):
            tree["type"] = f"{type(item).__module__}:{type(item).__qualname__}"
            self.classes[tree["type"]] = type(item)
        return tree

    def describe_result(self, result: Any) -> Tree:
        """Fields and keys name outputs by themselves. Other outputs are `output.0` and so on."""
        tree = self.describe(result, "output")
        if isinstance(tree, dict) and "keys" in tree:
            self.names = [name.removeprefix("output.") for name in self.names]
        return tree

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in self.names else name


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

    def signature(self, result: Tree, classes: Mapping[str, type]) -> Signature:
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


def _open(item: Any, path: str) -> tuple[str, dict[Any, Any]]:
    if dataclasses.is_dataclass(item):
        # Hugging Face's outputs are mappings too, and hold only the fields that are set.
        fields = [field.name for field in dataclasses.fields(item) if field.init]
        keys = list(item) if isinstance(item, Mapping) else fields
        return "record", {key: getattr(item, key) for key in keys}
    if isinstance(item, Mapping) and all(isinstance(key, _LITERALS) for key in item):
        return "dict", dict(item)
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return "namedtuple", dict(zip(item._fields, item, strict=True))
    if isinstance(item, tuple | list):
        return "tuple" if isinstance(item, tuple) else "list", dict(enumerate(item))
    hint = "; pass use_cache=False" if type(item).__name__.endswith("Cache") else ""
    raise UnsupportedError(
        f"{path} is a {type(item).__name__}, but arguments and results must be tensors, numbers, "
        f"strings or None, in tuples, lists, dicts or dataclasses{hint}"
    )
