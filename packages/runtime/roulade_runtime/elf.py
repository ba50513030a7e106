"""The little of a 64-bit, little-endian ELF file that loading and exporting a library need."""

import os
import struct
from collections.abc import Collection
from typing import BinaryIO, NamedTuple

from .errors import ModelError
from .foreign import recognize

NAME_LIMIT = 200  # The room that a library keeps before the suffix of each C function's name.

_SECTION = struct.Struct("<I20xQQI20x")
_SYMBOL = struct.Struct("<IB1xH16x")
_GLOBAL_FUNCTION = 0x12


class Section(NamedTuple):
    name: int  # Its place among the sections' names.
    offset: int
    size: int
    link: int  # For a table of symbols, the section with their names.


class Elf:
    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._size = os.fstat(self._descriptor).st_size
        start = os.pread(self._descriptor, 64, 0)
        if not start or not b"\x7fELF\x02\x01".startswith(start[:6]):
            cause = recognize(start)
            raise ModelError(f"it is not a shared library{f': {cause}' if cause else ''}")
        table, count, names = struct.unpack("<40xQ12xHH", self._read(0, 64))
        # The table lies last. The loader would map a cut-off file, and die on reading it.
        entries = _SECTION.iter_unpack(self._read(table, count * _SECTION.size))
        self._sections = [Section(*entry) for entry in entries]
        if names >= count or not self._sections[names].size:
            raise ModelError("it is damaged: it has no table of sections")
        text = self._content(self._sections[names])
        self._named = {_string(text, section.name): section for section in self._sections}

    def section(self, name: str) -> bytes | None:
        return self._content(self._named[name]) if name in self._named else None

    def overwrite(self, name: str, data: bytes) -> None:
        assert len(data) <= self._named[name].size
        os.pwrite(self._descriptor, data, self._named[name].offset)

    def rename(self, verbs: Collection[str], prefix: str) -> None:
        """Gives the functions NAME_verb another NAME. No linker is needed.

        The verb stays in place, since a linker lets other names share the tail of a name.
        """
        for table in {".dynsym", ".symtab"} & self._named.keys():  # `strip` takes the second.
            symbols = bytearray(self._content(self._named[table]))
            strings = self._sections[self._named[table].link]
            text = bytearray(self._content(strings))
            functions = {
                _string(text, place): (k, place)
                for k, (place, kind, home) in enumerate(_SYMBOL.iter_unpack(bytes(symbols)))
                if kind == _GLOBAL_FUNCTION and home
            }
            stems = (
                name.removesuffix("_destroy") for name in functions if name.endswith("_destroy")
            )
            old = min(stems, key=len, default="")
            for k, place in filter(None, (functions.get(f"{old}_{verb}") for verb in verbs)):
                end = place + len(old)
                text[end - NAME_LIMIT : end] = prefix.encode().rjust(NAME_LIMIT, b"\0")
                struct.pack_into("<I", symbols, k * _SYMBOL.size, end - len(prefix))
            self.overwrite(table, bytes(symbols))
            os.pwrite(self._descriptor, text, strings.offset)
        # A hash table of one bucket, which chains all the few symbols, suits any names.
        count = self._named[".dynsym"].size // _SYMBOL.size
        chain = 1, count, count - 1, 0, *range(count - 1)
        self.overwrite(".hash", struct.pack(f"<{len(chain)}I", *chain))

    def _content(self, section: Section) -> bytes:
        return self._read(section.offset, section.size)

    def _read(self, offset: int, size: int) -> bytes:
        if offset + size > self._size:
            raise ModelError(f"it is cut off after {self._size:,} of {offset + size:,} bytes")
        return os.pread(self._descriptor, size, offset)


def _string(text: bytes | bytearray, place: int) -> str:
    return text[place : text.find(0, place)].decode("latin-1")
