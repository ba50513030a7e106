"""This machine, and its loader of shared libraries."""

import ctypes
import os
import platform
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .binary import Span
from .errors import ModelError, RouladeError
from .files import temporary_folder

_SYSTEMS = {"win32": "windows", "darwin": "macos"}
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_DESCRIPTORS = Path("/proc/self/fd")

_loaded: dict[Path, tuple[int, int]] = {}  # The file that each path has meant to the loader.


def system() -> str:
    """By the name that `system=` has for it."""
    return _SYSTEMS.get(sys.platform, sys.platform)


def architecture() -> str:
    """That of this process, which may be emulated."""
    # On Windows, `platform` gives the CPU's own, and may start a program to find it.
    name = sysconfig.get_platform() if sys.platform == "win32" else platform.machine()
    name = name.lower().removeprefix("win-")
    return _ARCHITECTURES.get(name, name)


def open_native(file: BinaryIO, path: Path) -> ctypes.CDLL:
    """Loads the open `file`, whatever is at `path` by now.

    Under a name that it has seen before, a loader gives the library that it saw then.
    """
    if sys.platform == "linux" and _DESCRIPTORS.is_dir():
        with suppress(_NoAlias):
            return _through_alias(file)
    path, status = path.resolve(), os.fstat(file.fileno())
    identity = status.st_dev, status.st_ino
    is_literal = sys.platform != "win32" or path.suffix  # Windows would load NAME.dll for NAME.
    if is_literal and _loaded.setdefault(path, identity) == identity and _is_at(path, status):
        native = _load(path)
        if _is_at(path, status):
            return native
        unload(native._handle)
        _loaded[path] = 0, 0  # It was replaced meanwhile, and the loader may keep either.
    with temporary_folder() as folder:
        with (folder / "copy.library").open("wb") as copy:
            copy.writelines(Span.whole(file).chunks())
        return _load(Path(copy.name))


def unload(handle: int) -> None:
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").FreeLibrary(ctypes.c_void_p(handle))
    else:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))


class _NoAlias(Exception):
    """There is no temporary folder, or it cannot hold symbolic links."""


def _through_alias(file: BinaryIO) -> ctypes.CDLL:
    try:
        with temporary_folder(clearing=False) as folder:
            (folder / "alias.so").symlink_to(_DESCRIPTORS / str(file.fileno()))
            return _load(folder / "alias.so")
    except ModelError:
        raise
    except RouladeError:
        raise _NoAlias from None


def _is_at(path: Path, status: os.stat_result) -> bool:
    return path.exists() and os.path.samestat(path.stat(), status)


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ModelError(str(error).replace(f"{path}: ", "")) from error
