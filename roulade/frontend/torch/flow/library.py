"""Python's own loops, written out. These are rewritten when they are called, as a model's are."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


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
