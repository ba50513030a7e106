"""Why a call can fail, and the error that says so. backend/c/standalone.h uses the same words."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from .errors import InputError, RouladeError

_MISFIT = "which does not fit this call"
_BYTE_LIMIT = 1 << 40  # Of one tensor.


class Fault(IntEnum):
    """The numbers are stored in libraries, so they never change."""

    INDEX = 1
    DIVISION = 2
    SIZES = 3
    MEMORY = 4
    ARGUMENT = 5  # Only from C: a pointer is null, or two tensors overlap that must not.
    DEVICE = 6  # A GPU's driver has refused something.


class Head(ctypes.Structure):
    """How the `context` of backend/c/context.h begins: with the last call's fault."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("code", "value", "limit", "site")),
        ("state", ctypes.c_void_p),
        ("queue", ctypes.c_void_p),
    )


def explain(fault: Head, description: dict[str, Any], sizes: Sequence[int]) -> RouladeError:
    code, value, limit = fault.code, fault.value, fault.limit
    if code == Fault.MEMORY and value > _BYTE_LIMIT:
        return RouladeError("there is not enough memory: a tensor is over the limit of 2^40 bytes")
    if code == Fault.MEMORY:
        return RouladeError(f"there is not enough memory: the call needs {value:,} more bytes")
    if fault.site < 0:
        name = description["state"][-1 - fault.site]["name"]
        site = {"origin": "", "rule": f"the state {name!r} has an extent of {value}, {_MISFIT}"}
    else:
        site = description["sites"][fault.site]
    where = f" (in {site['origin']})" if site["origin"] else ""
    if code == Fault.INDEX:
        return InputError(f"index {value} is out of range for an axis of {limit}{where}")
    if code == Fault.DIVISION:
        return InputError(f"an integer is divided by zero{where}")
    named = zip(description["sizes"], sizes, strict=True)
    given = "".join(f"; {size['name']} is {number}" for size, number in named)
    return InputError(f"{site['rule']}{where}{given}")


def no_memory_for(shape: Sequence[int], dtype: str) -> RouladeError:
    return RouladeError(f"there is not enough memory for a tensor of {dtype} {list(shape)}")
