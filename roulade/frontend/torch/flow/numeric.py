"""Python's functions of one value, on numbers that only a call knows."""

import math
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._sympy.functions import IntTrueDiv

from .branches import tensor_truth
from .forms import Either
from .refusals import Refusal
from .replacements import FUNCTIONS, OWN, number_in, replaces
from .runs import has_runs, length_of
from .sequences import (
    Deferred,
)
from .session import absence, current
from .symbols import (
    SYMBOLIC,
    Bool,
    expr_of,
    is_open,
    negation,
    number_of,
    surely,
)

_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@replaces(int)
def int_(x: Any = 0, *base: Any) -> Any:
    x = number_in(x)
    if isinstance(x, torch.SymBool):
        return torch.sym_ite(x, 1, 0)
    return torch.sym_int(x) if isinstance(x, SYMBOLIC) else int(x, *base)


@replaces(float)
def float_(x: Any = 0.0) -> Any:
    x = number_in(x)
    x = int_(x) if isinstance(x, torch.SymBool) else x
    return torch.sym_float(x) if isinstance(x, SYMBOLIC) else float(x)


def truth(x: Any) -> Bool:
    if isinstance(x, bool | torch.SymBool):
        return x
    if isinstance(x, SYMBOLIC):
        return x != 0
    if isinstance(x, Tensor):
        return tensor_truth(x)
    return length_of(x) > 0 if has_runs(x) else bool(x)


@replaces(bool)
def bool_(x: Any = False) -> Any:
    return answer if is_open(answer := truth(x)) else bool(answer)


@replaces(isinstance)
def isinstance_(x: Any, kinds: Any) -> Any:
    if type(x) is Deferred and kinds is GeneratorType:
        return x.push is not None
    if type(x) is Either:
        raise Refusal("which function or module this is depends on data")
    answer = isinstance(x, kinds) or (type(x) in _PLAIN and issubclass(_PLAIN[type(x)], kinds))
    if not is_open(absent := absence(x)) or answer == isinstance(None, kinds):
        return answer
    return negation(absent) if answer else absent


@replaces(type)
def type_(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], FakeTensor):
        return torch.nn.Parameter if isinstance(args[0], torch.nn.Parameter) else Tensor
    return _PLAIN[type(args[0])] if len(args) == 1 and is_open(args[0]) else OWN


@replaces(math.ceil)
def ceil(x: Any) -> Any:
    """`math.ceil(a / b)` counts chunks, and less can be proven about it than about `//`."""
    if not isinstance(x, torch.SymFloat) or not isinstance(expr_of(x), IntTrueDiv):
        return OWN
    a, b = map(number_of, expr_of(x).args)
    return (a + b - 1) // b if surely(b > 0) else OWN


@replaces(torch.allclose, Tensor.allclose)
def allclose(*args: Any, **kwargs: Any) -> Any:
    return tensor_truth(torch.isclose(*args, **kwargs).all())


@replaces(torch.equal, Tensor.equal)
def equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and tensor_truth((input == other).all())


def _real_function(name: str, x: Any, *more: Any) -> Any:
    if more or not is_open(x := number_in(x)):
        return getattr(math, name)(x, *more)
    result = getattr(torch, name)(torch.scalar_tensor(x, dtype=torch.float64))
    return tensor_truth(result) if result.dtype == torch.bool else result.item()


for _name in "sqrt exp log log2 log10 log1p sin cos tan tanh isnan isinf isfinite".split():  # noqa: SIM905
    FUNCTIONS[getattr(math, _name)] = partial(_real_function, _name)


@replaces(print)
def print_(*args: Any, **kwargs: Any) -> None:
    if not current().probes:
        with current().describing():
            print(*args, **kwargs)
