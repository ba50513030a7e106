"""Where tensors lie: constants in one file, and everything else in buffers that are reused."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import BinaryIO, TypeAlias

import numpy as np

from ...ir import Value
from ...schedules import Knobs, Template
from .statements import Address, Buffer, Region, Repacking

Schedule: TypeAlias = tuple[Template, Knobs]

ALIGNMENT = 64
_FEW_ZEROS = 1 << 12  # Bytes. Fewer stay in the file, next to the constants that go with them.


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def packed(schedule: Schedule | None, data: np.ndarray) -> Iterable[np.ndarray]:
    return [data] if schedule is None else schedule[0].pack(schedule[1], data)


class Constants:
    """Writes each constant once, as it comes, so that no second copy of the weights is held."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._addresses: dict[Hashable, Address] = {}
        self.nbytes = 0
        self.zero_bytes = 0  # Of the largest constant that is left out of the file.
        self.repacking = Repacking()

    def begin(self) -> None:
        """Comes before the constants of each level."""

    def place(self, x: Value, schedule: Schedule | None = None) -> Address:
        """Where a constant lies, as it is or as a matmul's schedule packs it."""
        key = x, schedule and schedule[0].layout(schedule[1])
        if key not in self._addresses:
            self._addresses[key] = self._write_packed(x, schedule)
        return self._addresses[key]

    def _write_packed(self, x: Value, schedule: Schedule | None) -> Address:
        assert x.data is not None
        return self.write(packed(schedule, x.data))

    def write(self, pieces: Iterable[np.ndarray]) -> Address:
        start = end = aligned(self.nbytes)
        zero = True  # So far. A seek over what is not written leaves zeros.
        for piece in map(np.ascontiguousarray, pieces):
            if not (zero := zero and is_zero(piece)):
                self._file.seek(end)
                self._file.write(piece.data)
            end += piece.nbytes
        if zero and end - start >= _FEW_ZEROS:
            self.zero_bytes = max(self.zero_bytes, end - start)
            return Address(Region.ZEROS)
        self.nbytes = self._file.truncate(end)
        return Address(Region.CONSTANTS, start)


def is_zero(array: np.ndarray) -> bool:
    """Bit for bit, so -0.0 is not."""
    bits = array.view(f"uint{8 * array.itemsize}")
    return not bits.flat[:ALIGNMENT].any() and not bits.any()


class Pool(Enum):
    """When a buffer gets its memory."""

    ARENA = auto()  # When the given sizes change.
    BRANCH = auto()  # When a branch is entered, since its sizes may be nonsense until then.
    GROWING = auto()  # When it is about to be written: its size depends on data.


class Buffers:
    """Tensors whose lives do not overlap share a buffer, as large as the largest of them.

    Sizes may be symbolic, so buffers are matched by their typical bytes, and measured at run time.
    """

    def __init__(self) -> None:
        self.all: list[Buffer] = []
        self._pools: list[Pool] = []
        self._bytes: list[int] = []
        self._free: dict[Pool, list[tuple[int, int]]] = {pool: [] for pool in Pool}
        self.held: list[Buffer] | None = None  # Released, but not to be used again yet.

    def new(self, pool: Pool) -> Buffer:
        """A buffer that nothing has used, as one must be whose contents outlast a call."""
        self.all.append(Buffer(len(self.all), pool is Pool.ARENA))
        self._pools.append(pool)
        self._bytes.append(0)
        return self.all[-1]

    def take(self, pool: Pool, typical: int) -> Buffer:
        """The smallest free buffer that is large enough, or else the largest, or else a new one."""
        if free := self._free[pool]:
            _, number = free.pop(min(bisect_left(free, (typical,)), len(free) - 1))
        else:
            number = self.new(pool).number
        self._bytes[number] = max(self._bytes[number], typical)
        return self.all[number]

    def retire(self) -> None:
        """No buffer so far is used again."""
        self._free = {pool: [] for pool in Pool}

    @contextmanager
    def unshared(self) -> Iterator[None]:
        """Within this, no two tensors share a buffer, since threads may use them at once."""
        self.held = held = list[Buffer]()
        yield
        self.held = None
        for buffer in held:
            self.release(buffer)

    def release(self, buffer: Buffer) -> None:
        if self.held is not None:
            self.held.append(buffer)
            return
        number = buffer.number
        insort(self._free[self._pools[number]], (self._bytes[number], number))
