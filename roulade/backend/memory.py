"""Where tensors lie: constants in one file, and everything else in slots that are reused."""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable
from typing import BinaryIO

import numpy as np

from ..ir import Size

ALIGNMENT = 64


class Constants:
    """Writes each constant once, as it comes, so that no second copy of the weights is held."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.offsets: dict[Hashable, int] = {}
        self.nbytes = 0

    def place(self, key: Hashable, pieces: Iterable[np.ndarray]) -> int:
        if key not in self.offsets:
            self.file.write(bytes(-self.file.tell() % ALIGNMENT))
            self.offsets[key] = self.file.tell()
            for piece in pieces:
                self.file.write(np.ascontiguousarray(piece).data)
            self.nbytes = self.file.tell()
        return self.offsets[key]


class Slots:
    """Tensors whose lives do not overlap share a slot, which is as large as the largest of them.

    Sizes may be symbolic, so slots are matched by their typical size, and measured at run time.
    """

    def __init__(self, typical: Callable[[Size], int]) -> None:
        self.typical = typical
        self.needs: list[dict[Size, None]] = []  # For each slot, the bytes of its tensors.
        self._bytes: list[int] = []
        self._free: list[tuple[int, int]] = []

    def take(self, nbytes: Size) -> int:
        """The smallest free slot that is large enough, or else the largest, or else a new one."""
        wanted = self.typical(nbytes)
        if self._free:
            _, slot = self._free.pop(min(bisect_left(self._free, (wanted,)), len(self._free) - 1))
        else:
            slot = len(self.needs)
            self.needs.append({})
            self._bytes.append(0)
        self.needs[slot][nbytes] = None
        self._bytes[slot] = max(self._bytes[slot], wanted)
        return slot

    def release(self, slot: int) -> None:
        insort(self._free, (self._bytes[slot], slot))
