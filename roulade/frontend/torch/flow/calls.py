"""Decides what a call in rewritten code really calls."""

import builtins
import dataclasses
import inspect
import random
import sys
import warnings
from collections import deque
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..diagnostics.lines import Line, users_line
from . import (
    iteration,
    numeric,  # noqa: F401
    stacking,  # noqa: F401
)
from .branches import branch
from .forms import Either
from .functions import is_followed, twin_of
from .refusals import Conflict, Refusal
from .regions import require
from .replacements import FUNCTIONS, OWN
from .runs import has_runs, is_listlike
from .sequences import all_whole, check_iterator, whole
from .session import absence, current, running
from .snapshots import Snapshot
from .symbols import is_open, negation, shape_env

# These look at their caller, or only pass a list along.
_HARMLESS = {super, globals, vars, getattr, setattr, hasattr, id, callable, dict, slice, partial}
_HARMLESS |= {list.append, list.copy, list.clear, deque.append, deque.appendleft, deque.clear}
_HARMLESS |= {sys._getframe, inspect.currentframe, inspect.stack, warnings.warn}
_RANDOM = random.Random, np.random.Generator, np.random.RandomState


def callee(f: Any) -> Any:
    """What to call in place of `f`."""
    session, kind = running(), type(f)
    if not session:
        return f
    if kind is Either:
        return partial(_call_either, f)
    if kind is MethodType and type(f.__func__) is FunctionType:
        if f.__func__ in FUNCTIONS:
            return partial(callee(f.__func__), f.__self__)
        if is_followed(f.__func__.__code__):
            return MethodType(callee(f.__func__), f.__self__)
    if f is builtins.min or f is builtins.max:
        return partial(_replaced, partial(iteration.extreme, f), f)
    if kind in (type, FunctionType) and str(f.__module__).partition(".")[0] == "tqdm":
        return partial(_replaced, partial(iteration.progress, f.__name__), f)
    if kind is partial:
        return partial(callee(f.func), *f.args, **f.keywords)
    owner = f.__self__ if kind in (BuiltinMethodType, MethodType) else None
    if kind is BuiltinMethodType and (isinstance(owner, Tensor) or is_listlike(owner)):
        method = getattr(Tensor if isinstance(owner, Tensor) else type(owner), f.__name__, None)
        if method in FUNCTIONS:
            return partial(callee(method), owner)
        if method in _HARMLESS:
            return f
    elif kind.__hash__ is not None and not isinstance(f, nn.Module | MethodType):
        if f in FUNCTIONS:
            return partial(_replaced, FUNCTIONS[f], f)
        if f in _HARMLESS or isinstance(owner, dict):
            return f
    if kind is FunctionType and is_followed(f.__code__):
        for region in session.regions:
            region.before.add_globals(f)
        return twin_of(f) or partial(_unread, f)
    if kind is MethodType and f.__func__ is nn.Module.__call__:
        return f
    if isinstance(f, nn.Module) and not is_models(kind.__call__):
        return f
    if is_models(kind.__call__):
        return MethodType(callee(kind.__call__), f)
    if isinstance(f, type) and kind.__call__ is type.__call__:
        if dataclasses.is_dataclass(f) or hasattr(f, "_fields"):
            return f
        if is_models(f.__init__):  # type: ignore[misc]
            return partial(_construct, f)
    return partial(opaque, f)  # Its arguments are yet to be computed, and may hold a first run.


def _call_either(f: Either, /, *args: Any, **kwargs: Any) -> Any:
    yes, no = f.yes, f.no
    return branch(
        f.condition, lambda: callee(yes)(*args, **kwargs), lambda: callee(no)(*args, **kwargs)
    )


def is_models(f: Any) -> bool:
    return type(f) is FunctionType and is_followed(f.__code__)


def _replaced(substitute: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        original in (len, bool)
        and args
        and (method := special(args[0], f"__{original.__name__}__"))
    ):
        return method()
    try:
        result = OWN if "out" in kwargs else substitute(*args, **kwargs)
    except Conflict as conflict:
        return original(*all_whole(args, conflict.reason), **kwargs)
    if result is not OWN:
        return result
    return (
        original(*args, **kwargs) if original in (len, type) else opaque(original, *args, **kwargs)
    )


def _construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = kind.__new__ is object.__new__
    made = kind.__new__(kind) if is_plain else kind.__new__(kind, *args, **kwargs)
    if isinstance(made, kind):
        callee(type(made).__init__)(made, *args, **kwargs)
    return made


def opaque(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls what cannot be followed, and so must not be given a run, or change unseen."""
    session, owner = current(), getattr(f, "__self__", None)
    if session.regions and isinstance(owner, _RANDOM):
        raise Refusal("it draws random numbers from Python or NumPy")
    for x in (owner, *args, *kwargs.values()) if session.regions or session.optional else ():
        check_iterator(present(x))
    if session.has_runs:
        why = f"a list that it makes is given to {getattr(f, '__name__', type(f).__name__)}()"
        if has_runs(owner):
            f = getattr(whole(owner, why), f.__name__)
        # `zip(*pairs)` keeps its runs, so the arguments may hold some.
        args, kwargs = all_whole(args, why), all_whole(kwargs, why)
    return f(*args, **kwargs)


def _unread(f: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of the model's that has no source."""
    session, code = current(), f.__code__
    why = f"{code.co_qualname}() has no source file to be read from, or looks at its own variables"
    if session.has_runs:
        for holders in list(Snapshot([f, args, kwargs]).holders.values()):
            for holder in (x for x in holders if not isinstance(x.owner, tuple)):
                whole(holder.owner, why)
    guards = len(shape_env().guards)
    try:
        return opaque(f, *args, **kwargs)
    except GuardOnDataDependentSymNode as error:
        raise Refusal(f"Python needs a value here, and {why}", users_line(error)) from error
    finally:
        if any(guard.expr.is_Equality for guard in shape_env().guards[guards:]):
            line = Line(code.co_filename, code.co_firstlineno, "")
            session.attempt.fixings.append(Refusal(f"a symbolic size is fixed, as {why}", line))


def special(x: Any, name: str) -> Any:
    """The method that Python would call by itself, if the model has written it."""
    method = getattr(type(x), name, None)
    return MethodType(callee(method), x) if is_models(method) else None


def present(x: Any) -> Any:
    if is_open(absent := absence(x)):
        require(negation(absent), f"a value is used that is None in this call\n  at {users_line()}")
    return x
