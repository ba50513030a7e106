"""Renames and hides the symbols of an object file in place: 64-bit ELF, COFF or Mach-O.

New names go behind the table of names, so nothing else moves. This is `objcopy --redefine-syms`,
which zig lacks.
"""

import os
import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple


class _Symbol(NamedTuple):
    name: str  # As C spells it.
    place: int  # Of its entry's name, in the file.
    is_defined: bool


class _Object:
    """Each format finds its table of names, `names`, which begins at `start`."""

    names: bytes
    start: int
    underscore = ""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def globals(self) -> Iterator[_Symbol]:
        raise NotImplementedError

    def hide(self, symbols: list[_Symbol]) -> None:
        raise NotImplementedError

    def point(self, symbol: _Symbol, offset: int) -> None:
        self.write("<I", symbol.place, offset)

    def store(self, names: bytes) -> None:
        raise NotImplementedError

    def rename(self, new: Mapping[str, str]) -> None:
        names = bytearray(self.names)
        for symbol in list(self.globals()):
            if symbol.name in new:
                self.point(symbol, len(names))
                names += f"{self.underscore}{new[symbol.name]}\0".encode()
        self.store(bytes(names))

    def name_at(self, offset: int) -> str:
        return self.names[offset : self.names.index(0, offset)].decode("latin-1")

    def read(self, layout: str, place: int) -> tuple:
        return struct.unpack(layout, os.pread(self.file.fileno(), struct.calcsize(layout), place))

    def write(self, layout: str, place: int, *values: int | bytes) -> None:
        os.pwrite(self.file.fileno(), struct.pack(layout, *values), place)


class _Elf(_Object):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        table, count = self.read("<40xQ12xH", 0)
        sections = [self.read("<4xI16xQQI", table + 64 * k) for k in range(count)]
        _, self.symbols, self.size, link = next(x for x in sections if x[0] == 2)  # SHT_SYMTAB
        _, self.start, length, _ = sections[link]
        (self.names,), self.header = self.read(f"{length}s", self.start), table + 64 * link

    def globals(self) -> Iterator[_Symbol]:
        for place in range(self.symbols, self.symbols + self.size, 24):
            name, info, section = self.read("<IBxH", place)
            if info >> 4:  # Not STB_LOCAL
                yield _Symbol(self.name_at(name), place, section != 0)

    def hide(self, symbols: list[_Symbol]) -> None:
        for symbol in symbols:
            (other,) = self.read("B", symbol.place + 5)
            self.write("B", symbol.place + 5, other & ~3 | 2)  # STV_HIDDEN

    def store(self, names: bytes) -> None:
        end = self.file.seek(0, os.SEEK_END)
        self.write(f"{len(names)}s", end, names)
        self.write("<QQ", self.header + 24, end, len(names))


class _Coff(_Object):
    """The table of names ends the file, and begins with its own length."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.symbols, count = self.read("<8xII", 0)
        self.start = self.symbols + 18 * count
        (self.names,) = self.read(f"{self.read('<I', self.start)[0]}s", self.start)

    def globals(self) -> Iterator[_Symbol]:
        place = self.symbols
        while place < self.start:
            short, section, storage, auxiliary = self.read("<8s4xh2xBB", place)
            if storage in (2, 105):  # IMAGE_SYM_CLASS_EXTERNAL, _WEAK_EXTERNAL
                long = None if short[0] else self.name_at(int.from_bytes(short[4:], "little"))
                name = long or short.rstrip(b"\0").decode("latin-1")
                yield _Symbol(name, place, section != 0 or storage == 105)
            place += 18 * (1 + auxiliary)

    def hide(self, symbols: list[_Symbol]) -> None:
        """Blanks the directives to the linker, in which TVM exports every kernel by name."""
        for k in range(*self.read("<H", 2)):
            name, size, start = self.read("<8s8xII", 20 + 40 * k)
            if name == b".drectve":
                self.write(f"{size}s", start, b" " * size)

    def point(self, symbol: _Symbol, offset: int) -> None:
        self.write("<II", symbol.place, 0, offset)

    def store(self, names: bytes) -> None:
        self.write(f"<I{len(names) - 4}s", self.start, len(names), names[4:])


class _MachO(_Object):
    """The table of names ends the file."""

    underscore = "_"

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.command = 32
        while (found := self.read("<II", self.command))[0] != 2:  # LC_SYMTAB
            self.command += found[1]
        self.symbols, self.count, self.start, length = self.read("<4I", self.command + 8)
        (self.names,) = self.read(f"{length}s", self.start)

    def globals(self) -> Iterator[_Symbol]:
        for place in range(self.symbols, self.symbols + 16 * self.count, 16):
            name, kind = self.read("<IB", place)
            if kind & 1 and not kind & 0xE0:  # N_EXT, and no N_STAB
                yield _Symbol(self.name_at(name).removeprefix("_"), place, kind & 0xE != 0)

    def hide(self, symbols: list[_Symbol]) -> None:
        for symbol in (x for x in symbols if x.is_defined):
            self.write("B", symbol.place + 4, self.read("B", symbol.place + 4)[0] | 0x10)  # N_PEXT

    def store(self, names: bytes) -> None:
        length = len(names) + -len(names) % 8
        self.write(f"{length}s", self.start, names)
        self.write("<I", self.command + 20, length)


def defined_symbols(path: Path) -> set[str]:
    """Those that other object files can see."""
    with path.open("rb") as file:
        return {symbol.name for symbol in _open(file).globals() if symbol.is_defined}


def rename_symbols(path: Path, new: Mapping[str, str]) -> None:
    """Both where they are defined and where they are used."""
    with path.open("r+b") as file:
        _open(file).rename(new)


def hide_symbols(path: Path, names: Collection[str]) -> None:
    """Other object files still see them, but no shared library exports them."""
    with path.open("r+b") as file:
        found = _open(file)
        found.hide([symbol for symbol in found.globals() if symbol.name in names])


def _open(file: BinaryIO) -> _Object:
    return {b"\x7fELF": _Elf, b"\xcf\xfa\xed\xfe": _MachO}.get(file.read(4), _Coff)(file)
