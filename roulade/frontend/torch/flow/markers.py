"""The operators that mark a loop or a branch in PyTorch's graph, which stays flat.

    token = loop(trips, conditional, first)        token = branch(condition)
    ...                                            ...
    token = end_loop(token, next)                  token = otherwise(token, results)
                                                   ...
                                                   token = end_branch(token, results)

`size` and `tensor` read the values that a token stands for: those carried into a trip, or those
that come out. As the graph is flat, PyTorch itself turns writes into new values across them.
It does that by tracing again, so it is the operators' shape rules that make it learn and forget.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .symbols import Facts, expr_of, fake_mode, learn, shape_env

INDEX = -1  # In place of a slot, for `size`.


def _marker(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def define(shape_rule: Callable[..., Any]) -> Any:
        name = shape_rule.__name__
        torch.library.define(f"roulade::{name}", schema)
        torch.library.register_fake(f"roulade::{name}", shape_rule)
        return torch.fx.node.has_side_effect(getattr(torch.ops.roulade, name).default)

    return define


def scopes() -> list[Facts]:
    """What was known at the start of each body that has not ended."""
    return vars(shape_env()).setdefault("roulade_scopes", [])


def _entered() -> Tensor:
    scopes().append(Facts(fake_mode()))
    return torch.empty(0)


@_marker("(SymInt? trips, bool conditional, Tensor[] first) -> Tensor")
def loop(trips: Any, conditional: bool, first: list[Tensor]) -> Tensor:
    """A conditional loop carries first whether to go on."""
    return _entered()


@_marker("(Tensor token, Tensor[] carried) -> Tensor")
def end_loop(token: Tensor, carried: list[Tensor]) -> Tensor:
    return torch.empty(0)


@_marker("(SymBool condition) -> Tensor")
def branch(condition: Any) -> Tensor:
    return _entered()


@_marker("(Tensor token, Tensor[] results) -> Tensor")
def otherwise(token: Tensor, results: list[Tensor]) -> Tensor:
    return _entered()


@_marker("(Tensor token, Tensor[] results) -> Tensor")
def end_branch(token: Tensor, results: list[Tensor]) -> Tensor:
    return torch.empty(0)


@_marker("(Tensor token, int slot, int axis, int least=0) -> SymInt")
def size(token: Tensor, slot: int, axis: int, least: int = 0) -> Any:
    return torch.library.get_ctx().new_dynamic_size(min=least)


@_marker("(Tensor token, int slot, SymInt[] shape, ScalarType dtype) -> Tensor")
def tensor(token: Tensor, slot: int, shape: list[Any], dtype: torch.dtype) -> Tensor:
    return token.new_empty(shape, dtype=dtype)


@_marker("(Tensor token, int slot, SymInt[] shape, ScalarType dtype) -> Tensor")
def contents(token: Tensor, slot: int, shape: list[Any], dtype: torch.dtype) -> Tensor:
    """Like `tensor`, for what is copied over the whole of a tensor that the body writes to."""
    return token.new_empty(shape, dtype=dtype)


@_marker("(Tensor x) -> Tensor")
def saved(x: Tensor) -> Tensor:
    """A copy, to be written back over `x` for the second side of a branch."""
    return torch.empty_like(x)


@_marker("(SymInt size) -> SymInt")
def hidden(size: Any) -> Any:
    """The same size, of which PyTorch knows nothing, and so cannot make guards."""
    return torch.library.get_ctx().new_dynamic_size()


@_marker("(SymBool fact) -> ()")
def assume(fact: Any) -> None:
    """It holds until the next `forget`."""
    learn(shape_env(), expr_of(fact))


@_marker("() -> ()")
def forget() -> None:
    """Comes at the end of each body."""
    scopes().pop().restore()


@_marker("(SymBool condition, str message) -> ()")
def check(condition: Any, message: str) -> None:
    pass


OPENING, CLOSING = (loop, branch), (end_loop, end_branch)
KEPT = (*OPENING, *CLOSING, otherwise, check)  # Even if nothing reads them.
ALL = (*KEPT, size, tensor, contents, saved, hidden, assume, forget)
