"""Which values are older than a loop or a branch, and so are the same all through it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .session import absence
from .snapshots import MISSING, Snapshot
from .symbols import SYMBOLIC, Int, open_symbols
from .values import can_open


@dataclass
class Scope:
    """A loop or a branch, as far as forms need to know it."""

    before: Snapshot
    older_symbols: set[Any]
    index: Int = None  # Of a loop.
    is_branch: bool = False
    is_item: bool = False  # Of a list, in which every tensor and symbolic number has a column.
    promotes: bool = True  # Whether None, or a number, may be kept in a tensor's place.
    opened: set[int] = field(default_factory=set)  # The older containers that forms look into.

    def is_older(self, x: Any) -> bool:
        if self.is_item and isinstance(x, (Tensor, *SYMBOLIC)):
            return False
        if isinstance(x, torch.SymInt) and absence(x) is False:
            return open_symbols(x) <= self.older_symbols
        return x in self.before or x is MISSING or not can_open(x)

    def unrelated(self) -> "Scope":
        """For values that do not follow one another from trip to trip."""
        return replace(self, index=None, is_branch=False)
