"""The table of what stands in for Python's and PyTorch's own functions, for symbolic arguments.

`iteration`, `numeric` and `stacking` fill it. A replacement gives `OWN` if it has nothing to add,
and the original is then called.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .symbols import (
    settled,
)

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OWN: Any = NotImplemented


def replaces(*originals: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def number_in(x: Any) -> Any:
    return settled(x.item() if isinstance(x, Tensor) else x)
