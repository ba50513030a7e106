"""PyTorch's dtypes, and its rules for mixing them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...errors import UnsupportedError
from ...ir import DTYPES, Value
from .scalars import Operand, as_tensor, dtype_of

_NAMES = {getattr(torch, name): name for name in DTYPES} | {torch.bfloat16: "float32"}


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


def is_supported(dtype: torch.dtype) -> bool:
    return dtype.to_real() in _NAMES


def held_as(dtype: torch.dtype | np.dtype[Any]) -> str:
    """The graph holds a bfloat16 as a float32."""
    return str(dtype).removeprefix("torch.").replace("bfloat16", "float32")


def name_of(dtype: torch.dtype | np.dtype[Any], owner: str = "a tensor") -> str:
    name = held_as(dtype)
    if name not in DTYPES:
        raise UnsupportedError(f"{owner} is {name}, and the dtypes supported are {list(DTYPES)}")
    return name


def torch_dtype(dtype: torch.dtype | np.dtype[Any], owner: str) -> torch.dtype:
    name = name_of(dtype, owner)
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, name)


def promoted(a: Operand, b: Operand) -> tuple[Value, Value]:
    """Two operands in the dtype in which PyTorch compares them."""
    dtype = name_of(torch.result_type(_stand_in(a), _stand_in(b)))
    return as_tensor(a, dtype), as_tensor(b, dtype)


def working(dtype: str) -> str:
    """The dtype in which a result of `dtype` is computed, and Python numbers are held."""
    return {"float16": "float32", "bool": "int32"}.get(dtype, dtype)


def _stand_in(x: Operand) -> Any:
    """Promotion looks at a dtype, and at whether it is a number's, a scalar's or a tensor's."""
    if isinstance(x, Value):
        return torch.empty((1,) * min(x.rank, 1), dtype=getattr(torch, x.dtype))
    return {"bool": True, "int64": 1, "float64": 1.0}[dtype_of(x)]
