"""The little of a 64-bit Mach-O file that loading, checking and exporting a library need."""

import hashlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .binary import Covered, Image, Span, string_at
from .errors import ModelError

_DESCRIPTION = "__TEXT,__roulade"
_SECTION = struct.Struct("<16s16sQQI12xI12x")
_ZERO_FILLED = 0x1, 0xC, 0x12  # Types of sections.
_LC_LOAD_DYLIB, _LC_SEGMENT_64, _LC_CODE_SIGNATURE = 0xC, 0x19, 0x1D
# The commands that point to dyld's tables of fixups and of exports, and to how many.
_DYLD_TABLES = {0x22: 5, 0x80000022: 5, 0x80000033: 1, 0x80000034: 1}
_CODE_DIRECTORY = 0xFADE0C02
_HASHES = {1: "sha1", 2: "sha256", 3: "sha256", 4: "sha384"}


class Section(NamedTuple):
    name: str
    address: int
    size: int
    flags: int
    content: Span | None  # None if it is all zeros.


class MachO(Image):
    def __init__(self, span: Span) -> None:
        self._span = span
        self._commands: list[tuple[int, Span]] = []
        count, size = span.unpack("<16xII")
        table, place = span.part(32, size), 0
        for _ in range(count):
            kind, length = table.unpack("<II", place)
            self._commands.append((kind, table.part(place, length)))
            place += max(length, 8)
        for segment in self._all(_LC_SEGMENT_64):
            span.part(*segment.unpack("<40xQQ"))  # It may be cut off.
            for section in self._sections(segment):
                if section.name == _DESCRIPTION:
                    self.description = section.content

    def covered(self) -> Iterator[Covered]:
        """Without the install name and the search paths, which users set."""
        yield self._span.unpack("<IIII8xI")
        for kind, command in self._commands:
            if kind == _LC_SEGMENT_64 and (sections := list(self._sections(command))):
                base, room, offset, stored, *rights = command.unpack("<24xQQQQII4xI")
                yield base, offset, *rights  # Tools round its sizes up.
                for section in sections:
                    end, content = section.address + section.size - base, section.content
                    yield *section[:4], end <= room, content is None or end <= stored
                    if content and content != self.description:
                        yield content
            elif kind == _LC_LOAD_DYLIB:
                yield command
            for k in range(_DYLD_TABLES.get(kind, 0)):  # Tools pad these as they like.
                yield (self._span.part(*command.unpack("<II", 8 + 8 * k)).read().rstrip(b"\0"),)

    def describe(self, text: bytes) -> None:
        """An ad hoc signature is a hash of each page. macOS kills a process if one is wrong."""
        assert self.description is not None
        if self.description.head(len(text)) == text:
            return
        super().describe(text)
        start = self.description.start - self._span.start
        for command in self._all(_LC_CODE_SIGNATURE):
            signature = self._span.part(*command.unpack("<8xII"))
            for k in range(signature.unpack(">8xI")[0]):
                (place,) = signature.unpack(">4xI", 12 + 8 * k)
                magic, size = signature.unpack(">II", place)
                if magic == _CODE_DIRECTORY:
                    self._mend(signature.part(place, size), start, start + len(text))

    def _mend(self, directory: Span, start: int, end: int) -> None:
        hashes, limit, width, kind, shift = directory.unpack(">16xI12xIBBxB")
        if kind not in _HASHES:
            raise ModelError("it is damaged: its signature is of no known kind")
        for page in range(start >> shift, ((end - 1) >> shift) + 1):
            content = self._span.part(page << shift, min(1 << shift, limit - (page << shift)))
            digest = hashlib.new(_HASHES[kind], content.read()).digest()
            directory.part(hashes + page * width, width).write(digest[:width])

    def _all(self, kind: int) -> list[Span]:
        return [command for own, command in self._commands if own == kind]

    def _sections(self, segment: Span) -> Iterator[Section]:
        table = segment.part(72, segment.unpack("<64xI")[0] * _SECTION.size).read()
        for name, home, address, size, offset, flags in _SECTION.iter_unpack(table):
            content = None if flags & 0xFF in _ZERO_FILLED else self._span.part(offset, size)
            yield Section(f"{string_at(home)},{string_at(name)}", address, size, flags, content)
