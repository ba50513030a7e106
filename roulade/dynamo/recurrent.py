"""Lets Dynamo trace recurrent layers, in one step each, while a function of our backend runs.

By itself Dynamo skips these layers. Told not to, it finds their shapes by running every step, which
fixes the length. Other backends, and other threads, keep both habits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch._dynamo.config
from torch._C import DispatchKey
from torch._dynamo.repro.after_dynamo import WrapBackendDebug

from ..frontend.torch.substitutes.recurrent_layers import DECOMPOSITIONS

_ours = ContextVar("ours", default=False)
# With `dynamic=True`, Dynamo would make a tensor of each float, such as a layer's dropout.
_allow = torch._dynamo.config._make_closure_patcher(allow_rnn=True, specialize_float=True)


@contextmanager
def whole_layers() -> Iterator[None]:
    token, revert = _ours.set(True), _allow()
    try:
        yield
    finally:
        revert()
        _ours.reset(token)


def install(backend: Any) -> None:
    """Dynamo enters a backend's `backend_ctx_ctor` at each call, but `torch.compile` hides it."""

    def unhide(wrapper: Any, name: str) -> Any:
        if name == "backend_ctx_ctor" and vars(wrapper).get("compiler_fn") is backend:
            return whole_layers
        raise AttributeError(name)

    WrapBackendDebug.__getattr__ = unhide  # type: ignore[attr-defined]
    # Only tracing uses these kernels.
    for operator, whole in DECOMPOSITIONS.items():
        for key in DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd:
            operator.py_kernels[key] = partial(_either, whole, operator.py_kernels[key])
        operator._dispatch_cache.clear()


def _either(whole: Callable[..., Any], stepwise: Callable[..., Any], *args: Any) -> Any:
    return (whole if _ours.get() else stepwise)(*args)
