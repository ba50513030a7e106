"""A library file, opened: its description, its native functions, and copies of it."""

import ctypes
import json
import os
import secrets
import shutil
import struct
import tempfile
import threading
import weakref
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import ModelError, RouladeError

FORMAT = 1  # Of the description, and of the functions in backend/c/interface.h.

_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # The result's type, and then the arguments'.
    "missing_feature": (c_char_p,),
    "create": (c_void_p,),
    "reset": (None, c_void_p),
    "take_state": (None, c_void_p, c_void_p),
    "destroy": (None, c_void_p),
    "results": (None, c_void_p, c_void_p, c_void_p),
    "run": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "block": (c_int,),
}


class Library:
    """It stays whole, and can be copied, after its file is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise ModelError(f"cannot open the library {str(path)!r}: {error.strerror}") from error
        self._copying = threading.Lock()
        weakref.finalize(self, self._file.close)
        try:
            self._open(path)
        except ModelError as error:
            raise ModelError(f"cannot load the library {str(path)!r}: {error}") from None

    def _open(self, path: Path) -> None:
        _check_whole(self._file)
        native = open_native(path)
        weakref.finalize(self, close_native, native).atexit = False
        if not hasattr(native, "roulade_description"):
            raise ModelError("it was not exported by Roulade")
        native.roulade_description.restype = c_char_p
        self.description: dict[str, Any] = json.loads(native.roulade_description())
        if self.description["format"] > FORMAT:
            raise ModelError(f"its format, {self.description['format']}, needs a newer Roulade")
        self.functions = {name: getattr(native, f"roulade_{name}") for name in _FUNCTIONS}
        for name, function in self.functions.items():
            function.restype, *arguments = _FUNCTIONS[name]
            function.argtypes = arguments
        if missing := self.functions["missing_feature"]():
            raise ModelError(f"it uses {missing.decode()} instructions, which this CPU lacks")

    def save(self, path: Path) -> None:
        """Writes the library in one step: `path` is either as it was, or whole."""
        temporary = path.parent / f".roulade-{secrets.token_hex(8)}"
        try:
            with self._copying, temporary.open("xb") as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)
                copy.flush()
                os.fsync(copy.fileno())
            temporary.replace(path)
        except OSError as error:
            raise RouladeError(f"cannot write {str(path)!r}: {error.strerror}") from error
        finally:
            if temporary.is_file():
                temporary.unlink()


def open_native(path: Path) -> ctypes.CDLL:
    """Opens the file that is at `path` now. By its own name, one opened earlier would be reused."""
    with tempfile.TemporaryDirectory(prefix="roulade-") as folder:
        alias = Path(folder, f"{secrets.token_hex(8)}.so")
        alias.symlink_to(path.absolute())
        try:
            native = ctypes.CDLL(str(alias))
        except OSError as error:
            raise ModelError(str(error).replace(f"{alias}: ", "")) from error
    _keep_loaded(getattr(native, "omp_get_num_threads", None))
    return native


def close_native(native: ctypes.CDLL) -> None:
    ctypes.CDLL(None).dlclose(c_void_p(native._handle))


def _keep_loaded(function: Any) -> None:
    """OpenMP's threads outlive a call, so their code must outlive the library that brought it."""
    place = (c_char_p * 4)()  # A Dl_info, which starts with the file's name.
    if function and ctypes.CDLL(None).dladdr(function, place) and (name := place[0]):
        ctypes.CDLL(os.fsdecode(name), os.RTLD_NODELETE)


def _check_whole(file: BinaryIO) -> None:
    """The loader maps a cut-off file without complaint, and the process dies on reading it."""
    header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        raise ModelError("it is not a shared library" if header else "it is empty")
    table, entry_bytes, entries = struct.unpack_from("<Q10xHH", header, 40)
    size, needed = os.fstat(file.fileno()).st_size, table + entry_bytes * entries
    if size < needed:
        raise ModelError(f"it is cut off after {size:,} of {needed:,} bytes")
