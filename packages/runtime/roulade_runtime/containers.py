"""Finds the images in a library of any system, without running any of it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

from .binary import Covered, Image, Span
from .elf import Elf
from .errors import ModelError
from .foreign import recognize
from .macho import MachO
from .pe import Coff

_UNIVERSAL = b"\xca\xfe\xba\xbe\0\0\0"  # And then fewer than 45 slices, or it is Java's.
_COFF_OBJECTS = b"\x64\x86", b"\x64\xaa"  # For x86-64 and AArch64.
_SYMBOL_INDEX = re.compile(rb"/ |/SYM64/|__\.SYMDEF")


class Wasm(Image):
    obstacle = "it is WebAssembly, which JavaScript loads through the .mjs file beside it"

    def __init__(self, span: Span) -> None:
        self._parts: list[Covered] = [span.part(0, 8)]
        place = 8
        while place < span.size:
            (kind,), (size, start) = span.unpack("B", place), _leb128(span, place + 1)
            content, place = span.part(start, size), start + size
            if not kind and content.head(8) == b"\x07roulade":
                self.description = content.part(8, size - 8)
            elif kind or content.head(9)[1:] == b"roulade.":  # Other custom sections are for tools.
                self._parts += (kind,), content

    def covered(self) -> Iterator[Covered]:
        yield from self._parts


class Archive(Image):
    obstacle = "it is a static library, which only a linker takes; export it without static=True"

    def __init__(self, span: Span) -> None:
        self._members, place = [], span.part(0, 8).size
        while place < span.size:
            name, size, end = span.unpack("16s32x10s2s", place)
            # BSD's format puts a long name in front of the content.
            named = name[3:] if name.startswith(b"#1/") else b"0"
            if end != b"`\n" or not size.strip().isdigit() or not named.strip().isdigit():
                raise ModelError("it is damaged: a member of the archive has no header")
            member = span.part(place + 60, int(size))
            place += 60 + member.size + member.size % 2
            if not _SYMBOL_INDEX.match(member.head(int(named)) or name):
                self._members.append(member.around(0, int(named))[1])
        for member in self._members:
            with suppress(ModelError):  # Not every member is an object.
                found = Coff(member) if member.head(2) in _COFF_OBJECTS else _image(member)
                self.description = self.description or found.description

    def covered(self) -> Iterator[Covered]:
        """Whole members, since a linker needs their symbols too. `ranlib` changes only the rest."""
        own = self.description
        for member in self._members:
            if own and 0 <= own.start - member.start < member.size:
                yield from member.around(own.start - member.start, own.size)
            else:
                yield member


_KINDS: dict[bytes, Callable[[Span], Image]] = {
    b"\x7fELF\x02\x01": Elf,
    b"MZ": Coff,
    b"\xcf\xfa\xed\xfe": MachO,
    b"\0asm": Wasm,
    b"!<arch>\n": Archive,
}


def images(file: BinaryIO) -> list[Image]:
    span = Span.whole(file)
    start = span.head(8)
    if len(start) == 8 and start.startswith(_UNIVERSAL) and 0 < start[7] < 45:
        return [_image(span.part(*span.unpack(">8xII", 8 + 20 * k))) for k in range(start[7])]
    return [_image(span)]


def _image(span: Span) -> Image:
    start = span.head(64)
    for mark, kind in _KINDS.items():
        if start and mark.startswith(start[: len(mark)]):
            return kind(span)
    cause = recognize(start)
    raise ModelError(f"it is not a shared library{f': {cause}' if cause else ''}")


def _leb128(span: Span, place: int) -> tuple[int, int]:
    """A number of up to 32 bits, and the place after it."""
    number = 0
    for k in range(5):
        (byte,) = span.unpack("B", place + k)
        number |= (byte & 0x7F) << 7 * k
        if byte < 0x80:
            return number, place + k + 1
    raise ModelError("it is damaged: a section has no size")
