"""Calls a model so that its control flow is captured, and falls back where that fails."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ....errors import RouladeError, UnsupportedError
from ...source import Call
from ..tracing import replacing
from . import hooks, sharing
from .expressions import HOOKS
from .functions import twin_of
from .memory import STALE, Memory
from .refusals import Refusal
from .results import finished
from .session import Attempt, Session, running, within
from .snapshots import Snapshot
from .symbols import SYMBOLIC, is_open

T = TypeVar("T")

_attempt: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


def with_fallbacks(convert: Callable[[], T], may_fix_sizes: bool) -> tuple[T, list[str]]:
    """Converts a model whose calls go through `follow`, with less and less of it captured.

    Also gives notes on the loops that were unrolled.
    """
    attempt: Attempt | None = Attempt(may_fix_sizes)
    first: RouladeError | None = None
    notes: list[str] = []
    while True:
        token = _attempt.set(attempt)
        try:
            result = convert()
        except RouladeError as error:
            first = first or _explained(error, attempt)
            if attempt is None or attempt.is_hopeless:
                raise first from first.__cause__
            attempt, notes = _next_attempt(attempt, first, notes)
            if attempt is None and not notes and getattr(first, "operators", None):
                raise
            continue
        finally:
            _attempt.reset(token)
        return result, [*notes, *(attempt.notes.values() if attempt else ())]


def _explained(error: RouladeError, attempt: Attempt | None) -> RouladeError:
    if attempt and attempt.fixings and "the model fixes it" in str(error):
        return UnsupportedError(str(attempt.fixings[0]))
    return error


def _next_attempt(
    attempt: Attempt, error: RouladeError, notes: list[str]
) -> tuple[Attempt | None, list[str]]:
    reason = str(error).partition("\n")[0]
    notes = notes or [
        f"{line}: the loop was left unrolled, as capturing it failed: {reason}"
        for line in attempt.fixed_loops
    ]
    if attempt.fixed_loops and not attempt.unrolls:
        return Attempt(attempt.may_fix_sizes, unrolls=True), notes
    return None, notes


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
                lasting = (x for x, _ in Snapshot([model, args, kwargs, result]).tensors)
                session.memory.check_fresh(lasting)
                if any(not storage.born for storage in stale):
                    raise Refusal(STALE)
    except Refusal as refusal:
        raise UnsupportedError(str(refusal)) from None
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
                if HOOKS in caller.co_freevars or caller is hooks._opaque.__code__:
                    raise Refusal("a number that is known only at run time is turned into text")
            return original(number)

        return text

    first, second, third = (replacing(x, "__repr__", guarded(x.__repr__)) for x in SYMBOLIC)
    with first, second, third:
        yield
