"""Calls a model so that its control flow is captured, and falls back where that fails."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ....errors import RouladeError, RouladeWarning, UnsupportedError
from ...source import Call
from ..exporting.tracing import replacing
from . import calls, hooks, sharing
from .expressions import HOOKS
from .functions import twin_of
from .memory import STALE, Memory
from .refusals import Refusal
from .results import finished
from .session import Attempt, Session, running, unrolled, within
from .snapshots import Snapshot
from .symbols import SYMBOLIC, is_open

T = TypeVar("T")

_attempt: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


def with_fallbacks(convert: Callable[[], T], may_fix_sizes: bool) -> tuple[T, list[str]]:
    """Converts a model whose calls go through `follow`, with less and less of it captured.

    Also gives notes on the loops that were unrolled.
    """
    attempt, notes = Attempt(may_fix_sizes), list[str]()
    try:
        return _attempted(convert, attempt, notes)
    except RouladeWarning:
        raise
    except Exception as error:
        is_fixed = attempt.fixings and "the model fixes it" in str(error)
        failure = _refused(attempt.fixings[0]) if is_fixed else error
    reason = str(failure).partition("\n")[0]
    notes = [unrolled(line, f"capturing it failed: {reason}") for line in attempt.fixed_loops]
    if attempt.is_hopeless or (getattr(failure, "operators", None) and not notes):
        raise failure
    for fallback in [Attempt(may_fix_sizes, unrolls=True)] * bool(notes) + [None]:
        with suppress(RouladeError):
            return _attempted(convert, fallback, notes or [f"no loop was captured: {failure}"])
    raise failure


def _attempted(
    convert: Callable[[], T], attempt: Attempt | None, notes: list[str]
) -> tuple[T, list[str]]:
    token = _attempt.set(attempt)
    try:
        return convert(), [*notes, *(attempt.notes.values() if attempt else ())]
    finally:
        _attempt.reset(token)


@contextmanager
def answering_as(method: Hashable) -> Iterator[None]:
    """The results of each of a model's methods have an outline of their own."""
    attempt = _attempt.get() or Attempt(False)
    attempt.result = attempt.results.get(method)
    try:
        yield
    finally:
        attempt.results[method] = attempt.result


def _refused(refusal: Refusal) -> UnsupportedError:
    return UnsupportedError(f"{refusal}\nWrite this step with tensors, or fix the loop's length.")


def follow(model: Callable[..., Any], call: Call, weights: Mapping[Tensor, Tensor]) -> Any:
    """Calls the model, while it is being exported. `weights` has the constants' fakes."""
    args, kwargs = call
    if (attempt := _attempt.get()) is None:
        return model(*args, **kwargs)
    mode: Any = get_proxy_mode()
    session = Session(attempt, Memory(weights), mode.tracer)
    _follow_modules(mode.tracer)
    try:
        with within(session), _no_open_numbers_in_text():
            result = hooks.callee(model)(*args, **kwargs)
            sharing.check()
            result = finished(result, [args, kwargs], model)
            if stale := session.memory.stale:
                session.memory.check_fresh(Snapshot([model, args, kwargs, result]).tensors)
                if any(not storage.born for storage in stale):
                    raise Refusal(STALE)
    except Refusal as refusal:
        raise _refused(refusal) from None
    return result


def _follow_modules(tracer: Any) -> None:
    """Every call of a module passes by export's tracer, so its `forward` and hooks are followed
    even where code that is not followed calls it.
    """
    original, thread = tracer.call_module, threading.get_ident()
    twin = twin_of(nn.Module._call_impl)  # type: ignore[arg-type]

    def call_module(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread and not torch.compiler.is_dynamo_compiling()
        if is_ours and running() and module._compiled_call_impl is None:
            forward = partial(twin, module)
        return original(module, forward, args, kwargs)

    tracer.call_module = call_module


@contextmanager
def _no_open_numbers_in_text() -> Iterator[None]:
    """`f"layer{t}"` would be "layeru0"."""

    def guarded(original: Callable[[Any], str]) -> Callable[[Any], str]:
        def text(number: Any) -> str:
            session, caller = running(), sys._getframe(1).f_code
            if session and is_open(number):
                if session.describes:
                    return "?"
                if HOOKS in caller.co_freevars or caller is calls.opaque.__code__:
                    raise Refusal("a number that is known only at run time is turned into text")
            return original(number)

        return text

    first, second, third = (replacing(x, "__repr__", guarded(x.__repr__)) for x in SYMBOLIC)
    with first, second, third:
        yield
