"""The little of a 64-bit, little-endian ELF file that loading and exporting a library need."""

import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .binary import DESCRIPTION, Covered, Image, Span, string_at
from .errors import ModelError

NAME_LIMIT = 200  # The room that a library keeps before the suffix of each C function's name.

_SECTION = struct.Struct("<IIQQQQI20x")
_SEGMENT = struct.Struct("<IIQQ8xQQQ")
_SYMBOL = struct.Struct("<IB1xH16x")
_GLOBAL_FUNCTION = 0x12
_SHF_ALLOC, _SHT_NOBITS = 2, 8
_PT_LOAD, _PT_DYNAMIC, _PT_TLS, _PT_GNU_STACK, _PT_GNU_RELRO = 1, 2, 7, 0x6474E551, 0x6474E552
_LOADER_READS = _PT_LOAD, _PT_DYNAMIC, _PT_TLS, _PT_GNU_STACK, _PT_GNU_RELRO


class Section(NamedTuple):
    name: int  # Its place among the sections' names.
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int  # For a table of symbols, the section with their names.


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    stored: int  # How many of its bytes come from the file.
    size: int
    alignment: int


class Elf(Image):
    def __init__(self, span: Span) -> None:
        self._span = span
        table, count, names = span.unpack("<40xQ12xHH")
        # The table lies last. The loader would map a cut-off file, and die on reading it.
        entries = _SECTION.iter_unpack(span.part(table, count * _SECTION.size).read())
        self._sections = [Section(*entry) for entry in entries]
        if names >= count or not self._sections[names].size:
            raise ModelError("it is damaged: it has no table of sections")
        text = self._content(self._sections[names]).read()
        self._named = {string_at(text, section.name): section for section in self._sections}
        if DESCRIPTION in self._named:
            self.description = self._content(self._named[DESCRIPTION])

    def section(self, name: str) -> Span:
        """One that is missing is empty."""
        return self._content(self._named[name]) if name in self._named else self._span.part(0, 0)

    def covered(self) -> Iterator[Covered]:
        """The sections that are loaded, and how. `strip` may move them within the file."""
        *identity, table, entry_size, count = self._span.unpack("<16sHHI8xQ14xHH")
        yield *identity, entry_size
        entries = _SEGMENT.iter_unpack(self._span.part(table, count * _SEGMENT.size).read())
        segments = [Segment(*entry) for entry in entries]
        yield from sorted(tuple(x._replace(offset=0)) for x in segments if x.kind in _LOADER_READS)
        loads = [x for x in segments if x.kind == _PT_LOAD]
        for section in self._sections:
            if section.flags & _SHF_ALLOC and section.size:
                yield section.address, section.size, *_mappings(section, loads)
                if section.kind != _SHT_NOBITS and self._content(section) != self.description:
                    yield self._content(section)

    def rename(self, verbs: Collection[str], prefix: str) -> None:
        """Gives the functions NAME_verb another NAME. No linker is needed.

        The verb stays in place, since a linker lets other names share the tail of a name.
        """
        for table in {".dynsym", ".symtab"} & self._named.keys():  # `strip` takes the second.
            entries = self._content(self._named[table])
            strings = self._content(self._sections[self._named[table].link])
            symbols, text = bytearray(entries.read()), bytearray(strings.read())
            functions = {
                string_at(text, place): (k, place)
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
            entries.write(symbols)
            strings.write(text)
        # A hash table of one bucket, which chains all the few symbols, suits any names.
        count = self._named[".dynsym"].size // _SYMBOL.size
        chain = 1, count, count - 1, 0, *range(count - 1)
        self._content(self._named[".hash"]).write(struct.pack(f"<{len(chain)}I", *chain))

    def _content(self, section: Section) -> Span:
        return self._span.part(section.offset, section.size)


def _mappings(section: Section, loads: list[Segment]) -> Iterator[tuple[int, int]]:
    """The loader goes by segments: each one's rights, and whether it gives the section's bytes."""
    for load in loads:
        start = section.address - load.address
        if -section.size < start < load.size:
            if section.kind == _SHT_NOBITS:
                yield load.flags, load.stored <= start <= load.size - section.size
            else:
                within = 0 <= start <= load.stored - section.size
                yield load.flags, within and load.offset + start == section.offset
