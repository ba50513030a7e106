"""How libraries of format 1 differ from those of format 2."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from .faults import Head
from .threads import is_forked

# The names of its functions, where they are others. It has none for its state.
NAMES: dict[str, str | None] = {
    **{f"{verb}_context": f"{verb}_frame" for verb in ("create", "reset", "destroy", "run")},
    **dict.fromkeys(("state_extents", "save_state", "load_state")),
}
_ALIGNMENT = 64


@cache
def lost_threads() -> bool:
    """Such a library would wait for ever for the threads that a fork has left behind."""
    return is_forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lost_threads.cache_clear)


def upgrade(description: dict[str, Any]) -> None:
    """Gives it the later fields."""
    description.setdefault("device", None)
    for size in description["sizes"]:
        size["follows"] = None
    for spec in description["outputs"]:
        spec["writes"] = None
        if description["bytecode"] is not None:  # The VM's results all lay in the context.
            spec["shape"] = None


def copy_state(
    context: int, state: Sequence[np.ndarray], saving: bool, copy: Callable[[int, int, int], Any]
) -> None:
    """The state is one block."""
    address = Head.from_address(context).state
    for x in state:
        to, source = (x.ctypes.data, address) if saving else (address, x.ctypes.data)
        copy(to, source, x.nbytes)
        address += -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT
