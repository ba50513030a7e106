"""Python's and PyTorch's own loops, written out. They are rewritten, as a model's are."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def listed(items: Iterable[Any], results: Callable[[Any], Any]) -> list[Any]:
    found: list[Any] = []
    for item in items:
        found.extend(results(item))
    return found


def generated(items: Iterable[Any], results: Callable[[Any], Any]) -> Iterator[Any]:
    for item in items:
        yield from results(item)


def collected(items: Iterable[Any]) -> list[Any]:
    found = []
    for item in items:
        found.append(item)
    return found


def enumerate_(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    for item in iterable:
        yield start, item
        start += 1


def map_(function: Callable[..., Any], *sequences: Any) -> Iterator[Any]:
    for items in zip(*sequences):  # noqa: B905
        yield function(*items)


def sum_(items: Iterable[Any], start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def any_(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def reduce_(function: Callable[[Any, Any], Any], items: Iterable[Any], *initial: Any) -> Any:
    if not initial:
        items = list(items)
        initial, items = (items[0],), items[1:]
    total = initial[0]
    for item in items:
        total = function(total, item)
    return total


def accumulate_(
    iterable: Iterable[Any], func: Callable[[Any, Any], Any] | None = None, *, initial: Any = None
) -> Iterator[Any]:
    if initial is None:
        iterable = list(iterable)
        if not iterable:
            return
        initial, iterable = iterable[0], iterable[1:]
    yield initial
    for item in iterable:
        initial = func(initial, item) if func else initial + item
        yield initial


def chain_(*parts: Iterable[Any]) -> Iterator[Any]:
    for part in parts:
        yield from part


def product_(first: Iterable[Any], *others: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for item in first:
        if not others:
            yield (item,)
        else:
            for rest in product_(*others):
                yield (item, *rest)


def vstack(tensors: list[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_2d(x) for x in tensors])


def hstack(tensors: list[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_1d(x) for x in tensors], int(tensors[0].ndim > 1))


def dstack(tensors: list[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_3d(x) for x in tensors], 2)


def column_stack(tensors: list[Tensor]) -> Tensor:
    return torch.cat([x if x.ndim > 1 else x.reshape(-1, 1) for x in tensors], 1)


def pad_sequence(
    tensors: list[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    longest = max([len(x) for x in tensors])
    out = tensors[0].new_full((len(tensors), longest, *tensors[0].shape[1:]), padding_value)
    for k, x in enumerate(tensors):
        start = 0 if padding_side == "right" else longest - len(x)
        out[k, start : start + len(x)] = x
    return out if batch_first else out.transpose(0, 1)
