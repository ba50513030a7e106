"""Questions about one Python value, and numbers as tensors."""

from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..mutation.heap import ATOMS
from ..mutation.holders import Elements, Fields, Items, Slots, holders_of
from .runs import Run
from .session import absence
from .snapshots import is_transparent
from .symbols import (
    NUMBERS,
    SYMBOLIC,
    Int,
    same_number,
    settled,
    shape_env,
)


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if is_int(a) and is_int(b):
        return same_number(a, b)
    is_plain = type(a) is type(b) and (type(a) in ATOMS or type(a) is MethodType)
    return is_plain and a == b and repr(a) == repr(b)


def kind_of(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


def truth_of(x: Tensor) -> Any:
    """By way of an integer, since PyTorch cannot trace a bool again from its expression."""
    return settled((x if x.dtype == torch.bool else x != 0).long().item() != 0)


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.ndim}"
    if isinstance(value, NUMBERS):
        return "a number"
    return repr(value) if type(value) in ATOMS else f"a {type(value).__name__}"


def is_int(x: Any) -> bool:
    return type(x) in (int, torch.SymInt) and absence(x) is False


def scalar(number: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(number, torch.SymBool):
        number = torch.sym_ite(number, 1, 0)
    return torch.scalar_tensor(number, dtype=dtype)


def unknown(least: int = 0) -> Int:
    with shape_env().ignore_fresh_unbacked_symbols():
        symbol = shape_env().create_unbacked_symint()
    torch._check(symbol >= least)
    return symbol


def can_open(x: Any) -> bool:
    if isinstance(x, (Tensor, Run, torch.Size, *SYMBOLIC)):
        return True
    if not is_transparent(x) or isinstance(x, nn.Module | FunctionType):
        return False
    holders = list(holders_of(x, ""))
    return bool(holders) and all(isinstance(h, Elements | Fields | Items | Slots) for h in holders)
