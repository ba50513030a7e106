"""Arguments that a model writes to. It works on a dense one in place, and else on a copy."""

import sys
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .errors import InputError
from .inputs import address_of, is_torch


def check_written(tensors: Sequence[Any], written: Collection[int], names: Sequence[str]) -> None:
    """A model is compiled for arguments that share no memory with those that it writes to."""
    for k in written:
        if fault := _unwritable(tensors[k]):
            raise InputError(f"the model writes to input {names[k]!r}, but {fault}")
    spans = sorted(
        (*_span(x), k) for k, x in enumerate(tensors) if is_torch(x) or isinstance(x, np.ndarray)
    )
    reaching: list[tuple[int, int]] = []  # The ends and places of those that began earlier.
    for start, end, k in spans:
        reaching = [earlier for earlier in reaching if earlier[0] > start]
        for own, other in ((j, k) if j in written else (k, j) for _, j in reaching):
            if own in written and np.shares_memory(_layout(tensors[own]), _layout(tensors[other])):
                raise InputError(
                    f"the model writes to input {names[own]!r}, which overlaps input "
                    f"{names[other]!r}: pass a copy of one"
                )
        reaching.append((end, k))


def write_back(given: Any, dense: Any) -> Any:
    """Gives the caller's tensor what the call has left in `dense`, and returns it."""
    copied = address_of(given) != address_of(dense)
    if is_torch(given):
        torch = sys.modules["torch"]
        torch.autograd.graph.increment_version(given)  # Autograd may have saved its old value.
        if copied:
            with torch.inference_mode():  # In which any tensor may be written.
                given.copy_(torch.as_tensor(dense))
    elif copied:
        given[...] = dense
    return given


def _unwritable(x: Any) -> str | None:
    if not is_torch(x) and not isinstance(x, np.ndarray):
        return f"got a {type(x).__name__}: pass an array or a tensor"
    if not is_torch(x) and not x.flags.writeable:
        return "that array is read-only"
    if x.is_contiguous() if is_torch(x) else x.flags.c_contiguous:
        return None
    layout = _layout(x)
    reach = layout.itemsize  # Each axis must step over all that the finer ones cover.
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if extent > 1 and stride < reach:
            return "its elements overlap, as an expanded tensor's do: pass a copy"
        reach += stride * (extent - 1)
    return None


def _span(x: Any) -> tuple[int, int]:
    if is_torch(x) and x.is_contiguous():
        return x.data_ptr(), x.data_ptr() + x.nbytes
    layout = _layout(x)
    start = layout.ctypes.data
    if not layout.size:
        return start, start
    reaches = [stride * (n - 1) for stride, n in zip(layout.strides, layout.shape, strict=True)]
    behind, ahead = sum(n for n in reaches if n < 0), sum(n for n in reaches if n > 0)
    return start + behind, start + ahead + layout.itemsize


def _layout(x: Any) -> np.ndarray:
    """An array with a tensor's addresses, on any device. Its elements must not be read."""
    if not is_torch(x):
        return x
    interface = {
        "version": 3,
        "data": (x.data_ptr(), False),
        "typestr": f"|V{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
