"""The little of a 64-bit Windows DLL, or of a COFF object, that loading and checking it need."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from .binary import DESCRIPTION, Covered, Image, Span, string_at
from .errors import ModelError

_SECTION = struct.Struct("<8sIIII12xI")
_PE32_PLUS = 0x20B
# The data directories that tools change or add.
_RESOURCES, _SIGNATURE, _DEBUGGING = 2, 4, 6
_NOT_RUN = ".buildid", ".rsrc", ".debug", "/"  # The last begins a long name: DWARF's.


class Section(NamedTuple):
    name: bytes
    size: int  # In memory. It is 0 in an object.
    address: int
    stored: int  # In the file, where a DLL pads it.
    offset: int
    flags: int


class Coff(Image):
    def __init__(self, span: Span) -> None:
        self._span, self._header = span, 0
        if span.head(1) == b"M":
            self._header = span.unpack("<60xI")[0] + 4
            if span.unpack("<4s20xH", self._header - 4) != (b"PE\0\0", _PE32_PLUS):
                raise ModelError("it is not a 64-bit Windows DLL")
        count, optional = span.unpack("<2xH12xH", self._header)
        table = span.part(self._header + 20 + optional, count * _SECTION.size).read()
        self._sections = [Section(*entry) for entry in _SECTION.iter_unpack(table)]
        for section in self._sections:
            if section.offset:
                span.part(section.offset, section.stored)  # It may be cut off.
            if string_at(section.name) == DESCRIPTION:
                self.description = self._content(section)

    def covered(self) -> Iterator[Covered]:
        # The machine, the entry point, the base, the alignments, and the DLL's characteristics.
        yield self._span.unpack("<H34xI4xQII30xH", self._header)
        count, *directories = self._span.unpack("<128xI16Q", self._header)
        edited = _RESOURCES, _SIGNATURE, _DEBUGGING
        yield count, *(x for k, x in enumerate(directories) if k not in edited)
        debug_size, debug = divmod(directories[_DEBUGGING], 1 << 32)
        for section in self._sections:
            if string_at(section.name).startswith(_NOT_RUN):
                continue
            yield section.address, section.size, section.flags >> 29  # Its rights.
            content = self._content(section)
            if 0 <= debug - section.address < content.size:  # That table has offsets in the file.
                yield from content.around(debug - section.address, debug_size)
            elif content != self.description:
                yield content

    def _content(self, section: Section) -> Span:
        size = min(section.size, section.stored) if self._header else section.stored
        return self._span.part(section.offset, size)
