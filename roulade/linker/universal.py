"""One file for both of macOS's architectures, as `lipo` would make it."""

import shutil
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from roulade_runtime.destination import Destination
from roulade_runtime.files import temporary_folder
from roulade_runtime.library import Library, exporting, files_for_c

from ..errors import UnsupportedError
from .compiled import Compiled

_CPUS = {"aarch64": (0x0100000C, 0), "x86_64": (0x01000007, 3)}  # Mach-O's type and subtype.
_ALIGNMENT = 14  # A power of two: a page of Apple's.


class Universal(Library):
    """Each slice is a whole library, with the weights packed in its own way."""

    def __init__(self, slices: Sequence[Compiled]) -> None:
        self._slices = slices
        self.description, self.obstacle = slices[0].description, slices[0].obstacle

    def __reduce__(self) -> tuple[Any, ...]:
        return Universal, (self._slices,)

    def save(self, path: Path, static: bool = False) -> None:
        to, names = (
            Destination(path, "macos", static),
            [x.platform.architecture for x in self._slices],
        )
        both = {"architecture": " CPUs, and ".join(names), "openmp": False}
        with ExitStack() as stack:
            companions = files_for_c(to, self._slices[-1].description | both)
            linked = [x.link(stack.enter_context(temporary_folder()), to) for x in self._slices]
            file = stack.enter_context(exporting(path, companions))
            table, end = struct.pack(">II", 0xCAFEBABE, len(linked)), 1
            for name, library in zip(names, linked, strict=True):
                start = file.seek(end + -end % (1 << _ALIGNMENT))
                with library.open("rb") as content:
                    shutil.copyfileobj(content, file)
                if (end := file.tell()) >= 1 << 32:
                    raise UnsupportedError(
                        "a universal file holds at most 4 GiB: compile for each architecture alone"
                    )
                table += struct.pack(">5I", *_CPUS[name], start, end - start, _ALIGNMENT)
            file.seek(0)
            file.write(table)
