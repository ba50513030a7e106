"""The library that `compile` gives. It keeps the model's parts, to link them under any name."""

import json
import os
import shutil
import weakref
import zipfile
from pathlib import Path
from typing import Any

from roulade_runtime.binary import Span
from roulade_runtime.containers import Wasm
from roulade_runtime.destination import Destination
from roulade_runtime.elf import Elf
from roulade_runtime.files import temporary_folder
from roulade_runtime.library import Library, check_ours, exporting, files_for_c, obstacle_to

from ..cache import checksum
from ..errors import InputError, RouladeError, UnsupportedError
from .linking import IMPORT_LIBRARY, link_archive, link_dll, link_dylib
from .platforms import WASM, Platform
from .wasm import check_for_wasm, export_wasm

LIBRARY, WEIGHTS, DESCRIPTION = "library.so", "constants.bin", "description.json"
_OWN_THREADS = {"openmp": False}  # The description of all that is linked on export.
_IMPORT_MARK = "__imp_roulade_create_context"  # Only our import libraries have this symbol.


class Compiled(Library):
    """The weights are held once, in one open file: the library on Linux, else their own."""

    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        """`folder` has the parts, and for Linux the library that they were linked to."""
        self.platform = Platform(description["system"], description["architecture"])
        self._code = {x.name: x.read_bytes() for x in folder.glob("*.[co]")}
        if self.platform == WASM:
            check_for_wasm(description)
        self._is_linked = self.platform.system == "linux"
        if self._is_linked:
            super().__init__(folder / LIBRARY)
            # One from the build cache holds the report of an earlier compile.
            self.description["report"] = description["report"]
        else:
            self.description = json.loads(json.dumps(description))
            self.obstacle = Wasm.obstacle if self.platform == WASM else obstacle_to(description)
            self._file = (folder / WEIGHTS).open("rb")
            weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        held = {LIBRARY if self._is_linked else WEIGHTS: Span.whole(self._file).read()}
        return _from_files, (self._code | held, self.description)

    def save(self, path: Path, static: bool = False) -> None:
        if self._is_linked and not static:
            return super().save(path)
        if self.platform == WASM:
            if static:
                raise InputError("static=True is for C programs, and wasm32 is for JavaScript")
            return export_wasm(self._code, self.description, Span.whole(self._file), path)
        if device := self.description["device"]:
            raise UnsupportedError(
                f"static=True is for CPUs: a library for {device} has no C interface"
            )
        to = Destination(path, self.platform.system, static or not self.platform.facts.has_shared)
        companions = files_for_c(to, self.description | _OWN_THREADS)
        with temporary_folder() as folder:
            if has_imports := to.system == "windows" and not to.is_static:
                check_ours(to.import_library, _IMPORT_MARK)
            library = self.link(folder, to)
            if has_imports:
                companions[to.import_library] = (folder / IMPORT_LIBRARY).read_bytes()
            with library.open("rb") as linked, exporting(path, companions) as file:
                shutil.copyfileobj(linked, file)

    def link(self, folder: Path, to: Destination) -> Path:
        """Builds an archive, a DLL or a dylib in an empty folder."""
        self._write_parts(folder, self.description | _OWN_THREADS)
        link = link_archive if to.is_static else link_dll if to.system == "windows" else link_dylib
        return link(folder, self.platform, to)

    def _write_parts(self, folder: Path, description: dict[str, Any]) -> None:
        for name, content in self._code.items():
            (folder / name).write_bytes(content)
        (folder / DESCRIPTION).write_text(json.dumps(description))
        weights, stated = Span.whole(self._file), description["weights"]
        if self._is_linked:  # They come first in their section, after the padding that aligns them.
            section = Elf(weights).section(".lrodata")
            weights = section.part(min(-section.start % 64, section.size), stated["bytes"])
        with (folder / WEIGHTS).open("wb") as file:
            file.writelines(weights.chunks())
        if checksum(folder / WEIGHTS) != stated["digest"]:
            raise RouladeError("the weights are not where the C compiler was told to put them")


def append_code(folder: Path, library: Path) -> None:
    """Makes an entry for the build cache: the library, if there is one, and a zip file of the
    code behind it. The weights are packed anew in any case, to find the entry's key."""
    with zipfile.ZipFile(library, "a") as archive:
        for path in sorted(folder.glob("*.[co]")):
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes())


def take_code(folder: Path, library: Path) -> None:
    """Undoes `append_code`."""
    with zipfile.ZipFile(library) as archive:
        archive.extractall(folder)
        os.truncate(library, archive.infolist()[0].header_offset)


def _from_files(files: dict[str, bytes], description: dict[str, Any]) -> Compiled:
    with temporary_folder() as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return Compiled(folder, description)
