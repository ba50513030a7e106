"""What the readers of ELF, PE, Mach-O, WebAssembly and archives have in common."""

import os
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeAlias

from .errors import ModelError

DESCRIPTION = ".roulade"  # Its section, in ELF and PE.

_CHUNK = 1 << 20
_seeking = threading.Lock()


@dataclass(frozen=True)
class Span:
    """A range of a file's bytes, which are read only when they are asked for."""

    file: BinaryIO
    start: int
    size: int

    @classmethod
    def whole(cls, file: BinaryIO) -> "Span":
        file.flush()
        return cls(file, 0, os.fstat(file.fileno()).st_size)

    def part(self, offset: int, size: int) -> "Span":
        if offset >= 0 and 0 <= size <= self.size - offset:
            return Span(self.file, self.start + offset, size)
        if min(offset, size) >= 0 and self == Span.whole(self.file):
            raise ModelError(f"it is cut off after {self.size:,} of {offset + size:,} bytes")
        raise ModelError("it is damaged: its headers contradict each other")

    def around(self, offset: int, size: int) -> tuple["Span", "Span"]:
        """What lies before a part, and after it."""
        return self.part(0, offset), self.part(offset + size, self.size - offset - size)

    def head(self, size: int) -> bytes:
        return self.part(0, min(size, self.size)).read()

    def unpack(self, layout: str, offset: int = 0) -> tuple[Any, ...]:
        return struct.unpack(layout, self.part(offset, struct.calcsize(layout)).read())

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        place, end = self.start, self.start + self.size
        while place < end:
            if not (chunk := _read_at(self.file, place, min(_CHUNK, end - place))):
                raise ModelError("it was cut off while it was open")
            place += len(chunk)
            yield chunk

    def write(self, data: bytes | bytearray) -> None:
        self.file.seek(self.part(0, len(data)).start)
        self.file.write(data)
        self.file.flush()


Covered: TypeAlias = Span | tuple[Any, ...]  # Contents, or facts from headers.


class Image(ABC):
    """The code for one CPU. A file has one, unless it is a universal file for Apple's systems."""

    description: Span | None = None
    obstacle: str | None = None  # Why no system's loader opens it.

    @abstractmethod
    def covered(self) -> Iterator[Covered]:
        """What the checksum covers besides the description.

        That is all that decides how the code behaves, but nothing that `strip` or signing changes.
        """

    def describe(self, text: bytes) -> None:
        """Overwrites the description."""
        assert self.description is not None
        self.description.write(text)


def string_at(text: bytes | bytearray, place: int = 0) -> str:
    end = text.find(0, place)
    return text[place : None if end < 0 else end].decode("latin-1")


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    if hasattr(os, "pread"):  # Forked processes share a file's position, and no lock helps there.
        return os.pread(file.fileno(), size, offset)
    with _seeking:
        file.seek(offset)
        return file.read(size)
