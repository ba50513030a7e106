"""`x[...]` and `x[...] = y` with symbolic indices, of which PyTorch's own would need the values."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from . import markers
from .symbols import SYMBOLIC, Int, is_open, surely

_is_peeling = ContextVar("is_peeling", default=False)


@contextmanager
def peeling() -> Iterator[None]:
    """A slice in a peeled trip may be cut short as in any other, without that becoming a guard."""
    token = _is_peeling.set(True)
    try:
        yield
    finally:
        _is_peeling.reset(token)


def _read(x: Tensor, key: Any) -> Any:
    parts = _parts(key)
    if not any(map(_is_symbolic, parts)) and not _may_overrun(x, parts):
        return Tensor.__getitem__(x, key)
    view, rest = _basic(x, parts)
    return view[rest] if rest else view


def _write(x: Tensor, key: Any, value: Any) -> None:
    parts = _parts(key)
    is_plain = not isinstance(value, SYMBOLIC) and not any(map(_is_symbolic, parts))
    if is_plain and not _may_overrun(x, parts):
        return Tensor.__setitem__(x, key, value)
    view, rest = _basic(x, parts)
    if not isinstance(value, Tensor):
        value = torch.scalar_tensor(value, dtype=x.dtype)
    if rest:
        return Tensor.__setitem__(view, rest, value)
    while value.ndim > view.ndim and value.shape[0] == 1:
        value = value[0]
    view.copy_(value)


def _parts(key: Any) -> list[Any]:
    return list(key) if isinstance(key, tuple) else [key]


def _is_symbolic(part: Any) -> bool:
    if isinstance(part, slice):
        return _is_peeling.get() or any(map(_is_symbolic, (part.start, part.stop, part.step)))
    if isinstance(part, list):
        return any(isinstance(x, torch.SymInt) for x in part)
    return isinstance(part, SYMBOLIC) or _is_scalar(part)


def _may_overrun(x: Tensor, parts: list[Any]) -> bool:
    return any(_overruns(part, extent) for part in parts for extent in x.shape)


def _overruns(part: Any, extent: Int) -> bool:
    """Whether it is a fixed index that some calls do not have, in a body that they need not run.

    PyTorch would demand it of every call, as in `while j < len(x) and x[j] > 0` once `j` is 2.
    """
    return (
        type(part) is int
        and isinstance(extent, torch.SymInt)
        and not is_open(extent)
        and bool(markers.scopes())
        and not surely(part < extent)
    )


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 0 and x.dtype not in (torch.bool, torch.uint8)


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


def _basic(x: Tensor, parts: list[Any]) -> tuple[Tensor, tuple[Any, ...]]:
    """Applies the integers and slices, as PyTorch does first. Gives the key for what is left."""
    parts = [torch.tensor(p) if isinstance(p, list) else p for p in parts]
    rest: list[Any] = []
    axis, spare = 0, x.ndim - sum(map(_axes, parts))
    for part in parts:
        if part is Ellipsis:
            rest += [slice(None)] * spare
            axis += spare
        elif part is None or isinstance(part, slice):
            x = x.unsqueeze(axis) if part is None else sliced(x, axis, part)
            rest.append(slice(None))
            axis += 1
        elif _is_scalar(part) or not isinstance(part, Tensor | bool):
            part = markers.hidden(part) if _overruns(part, x.shape[axis]) else _number(part)
            x = x.select(axis, part)
        else:
            rest.append(part)
            axis += _axes(part)
    return x, () if all(isinstance(part, slice) for part in rest) else tuple(rest)


def _axes(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1


def sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    start, stop, step = map(_number, (part.start, part.stop, part.step))
    if start is None and stop is None and step is None:
        return x
    may_be_cut = isinstance(stop, int) and stop > 0 and not surely(stop <= x.shape[axis])
    if _is_peeling.get() and may_be_cut and isinstance(x.shape[axis], torch.SymInt):
        stop = markers.hidden(stop)
        start = markers.hidden(start) if isinstance(start, int) and start > 0 else start
    elif is_open(start) or is_open(stop):
        _tell_order([0, *(n for n in (start, stop) if n is not None), x.shape[axis]])
    return torch.ops.aten.slice(x, axis, start, stop, 1 if step is None else step)


def _tell_order(bounds: list[Int]) -> None:
    """PyTorch cannot see that `t + 1 <= T`, and would not know the length of `x[t : t + 1]`."""
    for k, low in enumerate(bounds):
        for high in bounds[k + 1 :]:
            if is_open(fact := low <= high) and markers.scopes() and surely(fact):
                markers.assume(fact)


SUBSCRIPTS: dict[Any, Any] = {Tensor.__getitem__: _read, Tensor.__setitem__: _write}
