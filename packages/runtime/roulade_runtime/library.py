"""A library file, opened: its description, its native functions, and copies of it."""

import ctypes
import json
import platform
import secrets
import shutil
import threading
import weakref
from contextlib import ExitStack
from ctypes import c_char_p, c_int, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from . import format_1, format_2
from .elf import Elf
from .errors import ModelError, RouladeError
from .files import replacing, temporary_folder
from .header import MARK, c_name, header, header_path, verbs
from .methods import EntryPoint
from .vm import Machine, import_tvm

FORMAT = 3  # Of the description, and of the functions in backend/c/interface.h.
DESCRIPTION = ".roulade"  # Its section.

_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # The result's type, and then the arguments'.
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
_OLD_NAMES = {1: format_1.NAMES | format_2.NAMES, 2: format_2.NAMES}


class Library:
    """It stays whole, and can be copied, after its file is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self._copying = threading.Lock()
        self.functions: dict[str, Any] = {}
        self.obstacle: str | None = None  # Why this machine cannot run it.
        try:
            if path.exists() and not path.is_file():  # Opening a pipe would wait.
                raise ModelError("it is not a file")
            self._file = path.open("rb")
            weakref.finalize(self, self._file.close)
            self.description = _describe(Elf(self._file))
            self._open()
        except (OSError, ModelError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ModelError(f"cannot load the library {str(path)!r}: {cause}") from None

    def _open(self) -> None:
        if (wanted := self.description["architecture"]) != platform.machine():
            self.obstacle = f"it is for {wanted}, and this CPU is {platform.machine()}"
            return
        native = self.native = _open_native(self._file)
        weakref.finalize(self, ctypes.CDLL(None).dlclose, c_void_p(native._handle)).atexit = False
        names = _OLD_NAMES.get(self.description["format"], {})
        for name, (result, *arguments) in _FUNCTIONS.items():
            if (stored := names.get(name, name)) is None:
                continue
            if not hasattr(native, f"roulade_{stored}"):
                raise ModelError(f"it is damaged: it has no function roulade_{stored}")
            function = self.functions[name] = getattr(native, f"roulade_{stored}")
            function.restype, function.argtypes = result, arguments
        if missing := self.functions["missing_feature"]():
            self.obstacle = f"it uses {missing.decode()} instructions, which this CPU lacks"

    @cached_property
    def run_untyped(self) -> Any:
        """`run_context`, spared ctypes' conversions. Its context must come as a `c_void_p`."""
        return ctypes.cast(self.functions["run_context"], ctypes.CFUNCTYPE(c_int))

    @cached_property
    def entry_points(self) -> dict[str, EntryPoint]:
        methods = enumerate(self.description["methods"])
        return {x["name"]: EntryPoint(self.description, number) for number, x in methods}

    @cached_property
    def machine(self) -> Machine | None:
        """The VM, if it was built for that. Without TVM it runs as it does for a C program."""
        if self.description["bytecode"] is None:
            return None
        try:
            import_tvm()
        except RouladeError:
            if self.description["format"] == 1:  # It has only the bytecode.
                raise
            return None
        return Machine(self.description["bytecode"], self.functions["block"])

    def __reduce__(self) -> tuple[Any, ...]:
        with self._copying:
            self._file.seek(0)
            return _from_bytes, (self._file.read(), self.description)

    def save(self, path: Path) -> None:
        """Writes the library, and its C header if it has one. Each is as it was, or whole."""
        try:
            with ExitStack() as files:
                if self.description["standalone"]:
                    _check_ours(header_path(path))
                    text = files.enter_context(replacing(header_path(path)))
                    text.write(header(path, self.description).encode())
                    text.flush()  # A full disk must show before either file is replaced.
                copy = files.enter_context(replacing(path))
                with self._copying:
                    self._file.seek(0)
                    shutil.copyfileobj(self._file, copy)
                copy.flush()
                elf = Elf(copy)
                # A library from the build cache holds the report of an earlier compile.
                stored = elf.section(DESCRIPTION) or b""
                now = json.loads(stored) | {"report": self.description["report"]}
                elf.overwrite(DESCRIPTION, json.dumps(now).encode().ljust(len(stored)))
                if self.description["standalone"]:
                    elf.rename(verbs(self.description), c_name(path))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is no file's path"
            raise RouladeError(f"cannot write {str(path)!r}: {cause}") from error


def _from_bytes(content: bytes, description: dict[str, Any]) -> Library:
    with temporary_folder() as folder:
        (folder / "pickled.so").write_bytes(content)
        library = Library(folder / "pickled.so")
    library.description["report"] = description["report"]  # That of the compile that gave it.
    return library


def _describe(elf: Elf) -> dict[str, Any]:
    """No code of a file runs before this has found it to be ours."""
    if (text := elf.section(DESCRIPTION)) is None:
        raise ModelError("it was not exported by Roulade")
    try:
        description = json.loads(text)
        if description["format"] > FORMAT:
            raise ModelError(f"its format, {description['format']}, needs a newer Roulade")
        if description["format"] == 1:
            format_1.upgrade(description)
        if description["format"] <= 2:
            format_2.upgrade(description)
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError("its description is damaged") from error
    return description


def _check_ours(path: Path) -> None:
    """The user has named the library, but may not expect a header of theirs to be replaced."""
    if path.is_file() and (text := path.read_bytes()) and MARK.encode() not in text:
        raise RouladeError(
            f"cannot write {str(path)!r}: a header that Roulade did not write is there. "
            "Remove it, or give the library another name."
        )


def _open_native(file: BinaryIO) -> ctypes.CDLL:
    """Under a name that it has seen before, the loader would give the library that it saw then."""
    with temporary_folder() as folder:
        alias = folder / f"{secrets.token_hex(8)}.so"
        alias.symlink_to(f"/proc/self/fd/{file.fileno()}")
        try:
            return ctypes.CDLL(str(alias))
        except OSError as error:
            raise ModelError(str(error).replace(f"{alias}: ", "")) from error
