"""Decides which functions are rewritten, and makes their rewritten twins."""

import contextlib
import inspect
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..diagnostics.lines import is_users
from . import library
from .expressions import HOOKS
from .rewriting import CONSUMER, rewritten
from .sequences import Deferred
from .sources import definition_of

_TORCH = Path(torch.__file__).parent
# Code of PyTorch's and Python's that tests tensors, or that stands between a model and its own.
_FOLLOWED = _TORCH / "distributions", _TORCH / "utils/_contextlib.py", Path(library.__file__)
_WRAPPERS = {
    (contextlib.__file__, "ContextDecorator.__call__"),
    (str(_TORCH / "amp/autocast_mode.py"), "autocast_decorator"),
    (str(_TORCH / "nn/modules/module.py"), "Module._call_impl"),
}
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# By the original code, and then by its file: two codes are equal wherever they are from.
_twins: WeakKeyDictionary[CodeType, dict[Any, CodeType | None]] = WeakKeyDictionary()
hooks: dict[str, ModuleType] = {}  # The module that rewritten code calls, which imports this one.


def is_followed(code: CodeType) -> bool:
    return _is_followed(code.co_filename, code.co_qualname.partition(".<locals>")[0])


@cache
def _is_followed(file: str, name: str) -> bool:
    return (
        is_users(file)
        or (file, name) in _WRAPPERS
        or any(map(Path(file).is_relative_to, _FOLLOWED))
    )


def twin_of(function: FunctionType) -> Any:
    """The function as it is rewritten, or None if it cannot be."""
    if HOOKS in function.__code__.co_freevars:
        return function
    if (code := _code_of(function)) is None:
        return None
    twin = _with_code(function, code)
    if not code.co_flags & inspect.CO_GENERATOR or not (pushing := _code_of(function, True)):
        return twin

    def deferring(*args: Any, **kwargs: Any) -> Deferred:
        def push(consumer: Any) -> None:
            _with_code(function, pushing, consumer)(*args, **kwargs)

        generator = twin(*args, **kwargs)
        return Deferred(lambda: generator, push=push)

    return deferring


def _code_of(function: FunctionType, pushing: bool = False) -> CodeType | None:
    code = function.__code__
    known, key = _twins.setdefault(code, {}), (code.co_filename, code.co_qualname, pushing)
    if key not in known:
        tree = None if code.co_flags & _ASYNCHRONOUS else definition_of(function)
        known[key] = rewritten(code, tree, pushing) if tree else None
    return known[key]


def _with_code(function: FunctionType, code: CodeType, consumer: Any = None) -> FunctionType:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {HOOKS: CellType(hooks[HOOKS]), CONSUMER: CellType(consumer)}
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def followed(function: Any) -> Any:
    """One of `library`'s functions."""
    return twin_of(function)
