"""What rewritten code calls. For values that are not symbolic, each does just what Python does."""

import builtins
import dataclasses
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..lines import Line, users_line
from . import library, standard
from .branches import Arm, branch, fail_if
from .expressions import HOOKS
from .forms import Either
from .frames import Frame as Frame
from .functions import followed, hooks, is_followed, twin_of
from .refusals import Conflict, Refusal
from .regions import require
from .runs import Run, has_runs, is_listlike
from .sequences import Subscripted, all_whole, check_stream, repeated
from .sequences import whole as whole
from .session import absence, current, running
from .snapshots import Snapshot
from .symbols import NUMBERS, Bool, both, either, is_open, negation, shape_env

hooks[HOOKS] = sys.modules[__name__]

# These look at their caller, or only pass a list along.
_HARMLESS = {super, globals, vars, getattr, setattr, hasattr, id, callable, dict, slice, partial}
_HARMLESS |= {list.append, list.copy, list.clear, deque.append, deque.appendleft, deque.clear}
_RANDOM = random.Random, np.random.Generator, np.random.RandomState
_EXPECTED = AttributeError, LookupError, ImportError, StopIteration


def callee(f: Any) -> Any:
    """What to call in place of `f`."""
    session, kind = running(), type(f)
    if not session:
        return f
    if kind is Either:
        return partial(_call_either, f)
    if kind is MethodType and type(f.__func__) is FunctionType:
        if f.__func__ in standard.FUNCTIONS:
            return partial(callee(f.__func__), f.__self__)
        if is_followed(f.__func__.__code__):
            return MethodType(callee(f.__func__), f.__self__)
    if f is builtins.min or f is builtins.max:
        return partial(_replaced, partial(standard.extreme, f), f)
    if kind is partial:
        return partial(callee(f.func), *f.args, **f.keywords)
    owner = f.__self__ if kind in (BuiltinMethodType, MethodType) else None
    if kind is BuiltinMethodType and (isinstance(owner, Tensor) or is_listlike(owner)):
        method = getattr(Tensor if isinstance(owner, Tensor) else type(owner), f.__name__, None)
        if method in standard.FUNCTIONS:
            return partial(callee(method), owner)
        if method in _HARMLESS:
            return f
    elif kind.__hash__ is not None and not isinstance(f, nn.Module | MethodType):
        if f in standard.FUNCTIONS:
            return partial(_replaced, standard.FUNCTIONS[f], f)
        if f in _HARMLESS or isinstance(owner, dict):
            return f
    if kind is FunctionType and is_followed(f.__code__):
        for region in session.regions:
            region.before.add_globals(f)
        return twin_of(f) or partial(_unread, f)
    if kind is MethodType and f.__func__ is nn.Module.__call__:
        return f
    if isinstance(f, nn.Module) and not _is_models(kind.__call__):
        return f
    if _is_models(kind.__call__):
        return MethodType(callee(kind.__call__), f)
    if isinstance(f, type) and kind.__call__ is type.__call__:
        if dataclasses.is_dataclass(f) or hasattr(f, "_fields"):
            return f
        if _is_models(f.__init__):  # type: ignore[misc]
            return partial(_construct, f)
    return partial(_opaque, f) if session.has_runs or session.regions or session.optional else f


def _call_either(f: Either, /, *args: Any, **kwargs: Any) -> Any:
    yes, no = f.yes, f.no
    return branch(
        f.condition, lambda: callee(yes)(*args, **kwargs), lambda: callee(no)(*args, **kwargs)
    )


def _is_models(f: Any) -> bool:
    return type(f) is FunctionType and is_followed(f.__code__)


def _replaced(substitute: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        original in (len, bool)
        and args
        and (method := _special(args[0], f"__{original.__name__}__"))
    ):
        return method()
    try:
        result = NotImplemented if "out" in kwargs else substitute(*args, **kwargs)
    except Conflict as conflict:
        return original(*all_whole(args, conflict.reason), **kwargs)
    if result is not NotImplemented:
        return result
    return (
        original(*args, **kwargs) if original in (len, type) else _opaque(original, *args, **kwargs)
    )


def _construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = (
        kind.__new__(kind)
        if kind.__new__ is object.__new__
        else kind.__new__(kind, *args, **kwargs)
    )
    if isinstance(made, kind):
        callee(type(made).__init__)(made, *args, **kwargs)
    return made


def _opaque(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls what cannot be followed, and so must not be given a run, or change unseen."""
    session, owner = current(), getattr(f, "__self__", None)
    if session.regions and isinstance(owner, _RANDOM):
        raise Refusal("it draws random numbers from Python or NumPy")
    for x in (owner, *args, *kwargs.values()) if session.regions or session.optional else ():
        check_stream(present(x))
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
        return _opaque(f, *args, **kwargs)
    except GuardOnDataDependentSymNode as error:
        raise Refusal(f"Python needs a value here, and {why}", users_line(error)) from error
    finally:
        if any(guard.expr.is_Equality for guard in shape_env().guards[guards:]):
            line = Line(code.co_filename, code.co_firstlineno, "")
            session.attempt.fixings.append(Refusal(f"a symbolic size is fixed, as {why}", line))


def _special(x: Any, name: str) -> Any:
    """The method that Python would call by itself, if the model has written it."""
    method = getattr(type(x), name, None)
    return MethodType(callee(method), x) if _is_models(method) else None


def attribute(x: Any, name: str) -> Any:
    found = getattr(type(present(x)), name, None)
    if type(found) is property and _is_models(found.fget) and running():
        try:
            return callee(found.fget)(x)
        except AttributeError:
            if not hasattr(type(x), "__getattr__"):
                raise
            return x.__getattr__(name)
    return getattr(x, name)


class _Indexed:
    def __init__(self, x: Any) -> None:
        self.x = x

    def __getitem__(self, key: Any) -> Any:
        return _special(self.x, "__getitem__")(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        (_special(self.x, "__setitem__") or self.x.__setitem__)(key, value)

    def __delitem__(self, key: Any) -> None:
        del self.x[key]


def subscripted(x: Any) -> Any:
    if not running():
        return x
    if _is_models(getattr(type(x), "__getitem__", None)):
        return _Indexed(x)
    is_layers = isinstance(x, nn.ModuleList | nn.Sequential | nn.ParameterList)
    return Subscripted(x) if is_layers or is_listlike(x) else x


def unpacked(x: Any, depth: int) -> Any:
    session = running()
    return all_whole(x, "its items are unpacked", depth - 1) if session and session.has_runs else x


def spread(x: Any) -> Any:
    """For `*x`, which leaves a run as it is."""
    items = standard.list_(x) if running() else NotImplemented
    return x if items is NotImplemented else items


def present(x: Any) -> Any:
    if is_open(absent := absence(x)):
        require(negation(absent), f"a value is used that is None in this call\n  at {users_line()}")
    return x


def operand(x: Any) -> Any:
    present(x)
    is_needed = is_listlike(x) and (session := running()) and not session.describes
    return whole(x, "a list that it makes is compared or printed") if is_needed else x


def times(items: list[Any], count: Any) -> Any:
    if len(items) != 1 or not isinstance(count, torch.SymInt) or type(items[0]) is Run:
        return items * count
    return [repeated(items[0], torch.sym_max(count, 0))]


def iterable(x: Any) -> Any:
    return method() if (method := _special(x, "__iter__")) else x


def context(manager: Any) -> Any:
    """In inference mode, PyTorch does not count the writes to a tensor."""
    if isinstance(manager, torch.inference_mode) and manager.mode and running():
        return torch.no_grad()
    return manager


def matched(x: Any) -> Any:
    if is_open(x):
        raise Refusal("`match` needs a number that is known only at run time")
    return operand(x)


def listed(items: Any, results: Any) -> Any:
    return followed(library.listed)(items, results)


def generated(items: Any, results: Any) -> Any:
    return followed(library.generated)(items, results)


def truth(x: Any) -> Bool:
    if x is True or x is False:
        return x
    method = _special(x, "__bool__") or (
        not hasattr(type(x), "__bool__") and _special(x, "__len__")
    )
    answer = standard.truth(method() if method else x)
    return both(negation(absent), answer) if is_open(absent := absence(x)) else answer


def not_(condition: Bool) -> Bool:
    return negation(condition) if is_open(condition) else not condition


def choose(condition: Bool, yes: Arm, no: Arm) -> Any:
    return branch(condition, yes, no)


def and_(x: Any, rest: Arm) -> Any:
    return branch(truth(x), rest, lambda: False if isinstance(x, torch.SymBool) else x)


def or_(x: Any, rest: Arm) -> Any:
    return branch(truth(x), lambda: True if isinstance(x, torch.SymBool) else x, rest)


def is_(a: Any, b: Any) -> Bool:
    for x, other in (a, b), (b, a):
        if other is None:
            return absence(x)
        if isinstance(x, torch.SymBool) and isinstance(other, bool) and is_open(x):
            return x if other else negation(x)
    session = isinstance(a, Tensor) and isinstance(b, Tensor) and running()
    if session and session.memory.may_be_one(a, b):
        raise Refusal("whether these two tensors are one is known only at run time")
    return a is b


def is_not(a: Any, b: Any) -> Bool:
    return negation(is_(a, b))


def in_(x: Any, container: Any) -> Bool:
    if method := _special(container, "__contains__"):
        return truth(method(x))
    is_scalar = is_open(x) or isinstance(x, Tensor)
    if isinstance(container, Tensor):
        return truth((container == x).any())
    if has_runs(container) or (is_scalar and isinstance(container, range)):
        return standard.any_(generated(container, lambda item: (item == x,)))
    is_sequence = isinstance(container, list | tuple)
    is_by_value = is_sequence and (is_scalar or any(map(is_open, container)))
    if is_by_value and all(isinstance(item, NUMBERS) for item in container):
        return reduce(either, (truth(x == item) for item in container), False)
    if is_open(x) and (is_sequence or isinstance(container, set | frozenset | dict)):
        tests = (x == item for item in container if isinstance(item, (*NUMBERS, Tensor)))
        return reduce(either, map(truth, tests), False)
    return x in container


def not_in(x: Any, container: Any) -> Bool:
    return negation(in_(x, container))


def raised(make: Arm) -> Any:
    if not (session := running()):
        return make()
    with session.describing():
        error = make()
    session.raised = error() if isinstance(error, type) else error
    return session.raised


def assert_(condition: Bool, make_error: Arm) -> None:
    if is_open(condition):
        fail_if(negation(condition), make_error())
    elif not condition:
        raise make_error()


@contextmanager
def catching(kinds: Arm) -> Iterator[None]:
    handlers = session.handlers if (session := running()) else []
    handlers.append(kinds)
    try:
        yield
    finally:
        handlers.pop()


def handling() -> None:
    """An error that only a symbolic value has caused must not steer the model."""
    error, session = sys.exception(), running()
    if not session or error is session.raised:
        return
    is_doubtful = session.regions and not isinstance(error, _EXPECTED)
    if is_doubtful or isinstance(error, GuardOnDataDependentSymNode):
        raise Refusal(f"it catches a {type(error).__name__} that tracing may have caused")
