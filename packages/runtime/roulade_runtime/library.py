"""A library file, opened: its description, its native functions, and copies of it."""

import ctypes
import json
import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from . import format_1, format_2, native
from .binary import Span
from .checksum import check, seal
from .cmake import cmake_package
from .containers import images
from .description import describe, stored_text
from .destination import MARK, Destination
from .elf import Elf
from .errors import InputError, ModelError, RouladeError
from .files import replacing_all, temporary_folder
from .header import header, verbs
from .methods import EntryPoint
from .vm import Machine, import_tvm

FUNCTIONS: dict[str, tuple[Any, ...]] = {  # The result's type, and then the arguments'.
    "missing_feature": (c_char_p,),
    "create_context": (c_void_p,),
    "reset_context": (None, c_void_p),
    "destroy_context": (None, c_void_p),
    "state_extents": (c_int, c_void_p, c_void_p),
    "save_state": (c_int, c_void_p, c_void_p),
    "load_state": (c_int, c_void_p, c_void_p, c_void_p),
    "copy_state": (c_int, c_void_p, c_void_p),
    "configure_context": (c_int, c_void_p, c_int, c_void_p),
    "results": (None, c_void_p, c_void_p, c_void_p),
    "run_context": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "block": (c_int,),
}
UNKNOWN_CAP = "ROULADE_MAX_LEVEL must be x86-64, x86-64-v2, x86-64-v3 or x86-64-v4"
_OLD_NAMES = {1: format_1.NAMES | format_2.NAMES, 2: format_2.NAMES}

log = logging.getLogger("roulade.runtime")


class Library:
    """It stays whole, and can be copied, after its file is replaced or deleted."""

    level: str | None = None  # If it has several: the one that it has chosen.

    def __init__(self, path: Path, verify: bool = False) -> None:
        self.functions: dict[str, Any] = {}
        self.obstacle: str | None = None  # Why this machine cannot run it.
        with _naming(path, "load"):
            self._file = _open_file(path)
            weakref.finalize(self, self._file.close)
            if verify:
                check(self._file)
            slices = [(describe(image), image.obstacle) for image in images(self._file)]
            own = (x for x in slices if x[0]["architecture"] == native.architecture())
            self.description, unloadable = next(own, slices[0])
            self.obstacle = unloadable or obstacle_to(self.description)
            if not self.obstacle:
                self._bind(native.open_native(self._file, path))

    def _bind(self, loaded: ctypes.CDLL) -> None:
        self.native = loaded
        weakref.finalize(self, native.unload, loaded._handle).atexit = False
        names = _OLD_NAMES.get(self.description["format"], {})
        for name, (result, *arguments) in FUNCTIONS.items():
            if (stored := names.get(name, name)) is None:
                continue
            if not hasattr(loaded, f"roulade_{stored}"):
                raise ModelError(f"it is damaged: it has no function roulade_{stored}")
            function = self.functions[name] = getattr(loaded, f"roulade_{stored}")
            function.restype, function.argtypes = result, arguments
        if missing := self.functions["missing_feature"]():
            self.obstacle = f"it uses {missing.decode()} instructions, which this CPU lacks"
        elif self.description["levels"]:
            loaded.roulade_level.restype = c_char_p
            if chosen := loaded.roulade_level():
                self.level = chosen.decode()
            else:
                self.obstacle = UNKNOWN_CAP

    @cached_property
    def running(self) -> dict[str, Any]:
        """The description, with what the chosen level has of its own."""
        whole = self.description
        if not (own := next((x for x in whole["levels"] if x["name"] == self.level), None)):
            return whole
        pairs = zip(whole["methods"], own["own_sites"], strict=True)
        methods = [method | {"own_sites": sites} for method, sites in pairs]
        return whole | {"threads": own["threads"], "methods": methods}

    @cached_property
    def run_untyped(self) -> Any:
        """`run_context`, spared ctypes' conversions. Its context must come as a `c_void_p`."""
        return ctypes.cast(self.functions["run_context"], ctypes.CFUNCTYPE(c_int))

    @cached_property
    def entry_points(self) -> dict[str, EntryPoint]:
        methods = enumerate(self.description["methods"])
        return {x["name"]: EntryPoint(self.running, number) for number, x in methods}

    @cached_property
    def machine(self) -> Machine | None:
        """The VM, if it was built for that. Without TVM it runs as it does for a C program."""
        if self.description["bytecode"] is None:
            return None
        try:
            import_tvm()
        except RouladeError as error:
            if self.description["format"] == 1:  # It has only the bytecode.
                raise
            log.warning("the library is for TVM's VM, but will run its own loops: %s", error)
            return None
        return Machine(self.description["bytecode"], self.functions["block"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (Span.whole(self._file).read(), self.description)

    def save(self, path: Path, static: bool = False) -> None:
        """Writes a copy of the library, with its files for C if it has any."""
        if static:
            raise InputError(
                "static=True needs the model as `compile` returns it: this one is linked already"
            )
        if (system := self.description["system"]) in ("windows", "macos"):
            raise InputError(
                f"a library for {system} has its name linked in: copy its files as they are, or "
                "export the model as `compile` returns it"
            )
        has_header, to = self.description["standalone"], Destination(path)
        with exporting(path, files_for_c(to, self.description) if has_header else {}) as copy:
            copy.writelines(Span.whole(self._file).chunks())
            check(copy, required=False)  # Or the damage would get a checksum of its own.
            for image in images(copy):
                # A library from the build cache holds the report of an earlier compile.
                stored = stored_text(image)
                was = json.loads(stored.rstrip(b"\0"))
                if was["report"] != (report := self.description["report"]):
                    image.describe(json.dumps(was | {"report": report}).encode().ljust(len(stored)))
                if has_header and isinstance(image, Elf):
                    image.rename(verbs(self.description), to.name)


def files_for_c(to: Destination, description: dict[str, Any]) -> dict[Path, bytes]:
    """The header, and the package for CMake unless the user has written their own."""
    with _writing(to.path):
        files = {to.header: header(to, description).encode()}
        if is_users(to.cmake_package):
            log.warning("%r stays as it is, since Roulade did not write it", str(to.cmake_package))
            return files
        return files | {to.cmake_package: cmake_package(to)}


@contextmanager
def exporting(path: Path, companions: Mapping[Path, bytes]) -> Iterator[BinaryIO]:
    """Gives a file for a library, and then seals it. The `companions` go into the same folder.

    Each file is as it was, or whole, and none is replaced until all have been written.
    """
    with _writing(path):
        for other, content in companions.items():
            if MARK.encode() in content:
                check_ours(other)
        with replacing_all([path, *companions]) as (file, *others):
            yield file
            seal(file)
            for written, content in zip(others, companions.values(), strict=True):
                written.write(content)


def obstacle_to(description: dict[str, Any]) -> str | None:
    """Why this process cannot load such a library, if it cannot."""
    if (wanted := description["system"]) != native.system():
        return f"it is for {wanted}, and this system is {native.system()}"
    if (wanted := description["architecture"]) != native.architecture():
        return f"it is for {wanted}, and this CPU is {native.architecture()}"
    return None


def checksums(path: Path, *, required: bool = True) -> list[str]:
    """Tests a library for any system. It has one checksum for each architecture."""
    with _naming(path, "verify"), _open_file(path) as file:
        return check(file, required=required)


def _open_file(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():  # Opening a pipe would wait.
        raise ModelError("it is not a file")
    return path.open("rb")


@contextmanager
def _naming(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ModelError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ModelError(f"cannot {verb} the library {str(path)!r}: {cause}") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"cannot export the library as {str(path)!r}: {error}") from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no file's path"
        raise RouladeError(f"cannot write {str(path)!r}: {cause}") from error


def _from_bytes(content: bytes, description: dict[str, Any]) -> Library:
    with temporary_folder() as folder:
        (folder / "pickled.so").write_bytes(content)
        library = Library(folder / "pickled.so")
    library.description["report"] = description["report"]  # That of the compile that gave it.
    return library


def is_users(path: Path, mark: str = MARK) -> bool:
    return path.is_file() and bool(text := path.read_bytes()) and mark.encode() not in text


def check_ours(path: Path, mark: str = MARK) -> None:
    """The user has named the library, but may not expect a file of theirs to be replaced."""
    with _writing(path):
        is_theirs = is_users(path, mark)
    if is_theirs:
        kind = "header" if path.suffix == ".h" else "file"
        raise RouladeError(
            f"cannot write {str(path)!r}: a {kind} that Roulade did not write is there. "
            "Remove it, or give the library another name."
        )
