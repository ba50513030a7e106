"""What rewritten code calls. For values that are not symbolic, each does just what Python does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from . import iteration, library, numeric
from .bindings import bound as bound
from .bindings import rebound as rebound
from .branches import Arm, branch, fail_if, is_false
from .calls import callee, is_models, present, special
from .expressions import HOOKS
from .frames import Frame as Frame
from .functions import followed, hooks
from .indexing import Subscripted
from .refusals import Refusal
from .runs import Run, has_runs, is_listlike
from .sequences import all_whole, repeated
from .sequences import whole as whole
from .session import absence, running
from .symbols import NUMBERS, Bool, both, either, is_open, negation, settled
from .values import scalar, truth_of

hooks[HOOKS] = sys.modules[__name__]

_EXPECTED = AttributeError, LookupError, ImportError, StopIteration


def attribute(x: Any, name: str) -> Any:
    found = getattr(type(present(x)), name, None)
    if type(found) is property and is_models(found.fget) and running():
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
        return special(self.x, "__getitem__")(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        (special(self.x, "__setitem__") or self.x.__setitem__)(key, value)

    def __delitem__(self, key: Any) -> None:
        del self.x[key]


def subscripted(x: Any) -> Any:
    if not running():
        return x
    if is_models(getattr(type(x), "__getitem__", None)):
        return _Indexed(x)
    is_layers = isinstance(x, nn.ModuleList | nn.Sequential | nn.ParameterList)
    return Subscripted(x) if is_layers or is_listlike(x) else x


def unpacked(x: Any, depth: int) -> Any:
    session = running()
    return all_whole(x, "its items are unpacked", depth - 1) if session and session.has_runs else x


def spread(x: Any) -> Any:
    """For `*x`, which leaves a run as it is."""
    return iteration.with_runs(x) if running() else x


def operand(x: Any) -> Any:
    present(x)
    is_needed = is_listlike(x) and (session := running()) and not session.describes
    return whole(x, "a list that it makes is compared or printed") if is_needed else x


def times(items: list[Any], count: Any) -> Any:
    if len(items) != 1 or not isinstance(count, torch.SymInt) or type(items[0]) is Run:
        return items * count
    return [repeated(items[0], torch.sym_max(count, 0))]


def iterable(x: Any) -> Any:
    return method() if (method := special(x, "__iter__")) else x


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
    method = special(x, "__bool__") or (not hasattr(type(x), "__bool__") and special(x, "__len__"))
    answer = numeric.truth(method() if method else x)
    return both(negation(absent), answer) if is_open(absent := absence(x)) else answer


def not_(condition: Bool) -> Bool:
    return negation(condition) if is_open(condition) else not condition


def choose(condition: Bool, yes: Arm, no: Arm) -> Any:
    return branch(condition, yes, no)


def and_(x: Any, rest: Arm) -> Any:
    is_truth = isinstance(x, torch.SymBool)
    result = branch(truth(x), rest, lambda: False if is_truth else x)
    # Said once more, so that what the result guards knows that `x` holds.
    return (
        both(x, result) if is_truth and is_open(x) and isinstance(result, torch.SymBool) else result
    )


def and_flags(x: Any, flags: Arm) -> Any:
    """`length > 1 and is_causal` does not set a length of 1 apart if the flag is False.

    That would take another trace of the whole model.
    """
    if isinstance(x, torch.SymBool) and not is_open(x) and running() and is_false(flags):
        return False
    return and_(x, flags)


def unguarded(condition: Bool) -> Bool:
    """A part of a loop's test, as in `while ids.shape[1] < most and not done`.

    Decided by the example, it would set apart the sizes that end the loop at each probed trip.
    """
    if (session := running()) and session.regions and isinstance(condition, torch.SymBool):
        condition = settled(condition)
        if isinstance(condition, torch.SymBool) and not is_open(condition):
            return truth_of(scalar(condition, torch.bool))
    return condition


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
    if method := special(container, "__contains__"):
        return truth(method(x))
    is_scalar = is_open(x) or isinstance(x, Tensor)
    if isinstance(container, Tensor):
        return truth((container == x).any())
    if has_runs(container) or (is_scalar and isinstance(container, range)):
        return iteration.any_(generated(container, lambda item: (item == x,)))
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
