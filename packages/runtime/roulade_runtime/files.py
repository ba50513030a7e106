"""Writes files in one step, gives a full disk a clear error, and clears up after killed processes.

All unfinished work lies in a scratch folder, where its process holds a lock on a file. The system
releases that however the process ends, so a folder whose lock can be taken has been abandoned.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import RouladeError

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_SCRATCH = re.compile(r"\.roulade-[0-9a-f]{16}\.part")
_LOCK = ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Afterwards `path` is either as it was, or all that was written."""
    with replacing_all([path]) as (file,):
        yield file


@contextmanager
def replacing_all(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """For files in one folder. None is replaced until all are on the disk, and then in order."""
    path = paths[0]
    try:
        clear_abandoned(path.parent)
        clear_abandoned()
        with _scratch(path.parent, 0o777) as folder:
            with ExitStack() as stack:
                files: list[BinaryIO] = [
                    stack.enter_context((folder / str(k)).open("x+b")) for k in range(len(paths))
                ]
                yield files
                for file in files:
                    file.flush()
                    os.fsync(file.fileno())
            for path in paths:
                if path.is_dir():
                    raise IsADirectoryError(0, "Is a directory")
            for k, path in enumerate(paths):
                (folder / str(k)).replace(path)
    except OSError as error:
        raise RouladeError(f"cannot write {str(path)!r}: {error.strerror}") from error


@contextmanager
def temporary_folder(*, clearing: bool = True) -> Iterator[Path]:
    if clearing:
        clear_abandoned()
    try:
        with _scratch(Path(tempfile.gettempdir()), 0o700) as folder:
            yield folder
    except OSError as error:
        raise RouladeError(
            f"cannot write to a temporary folder: {error.strerror or error}. "
            "TMPDIR chooses another place for it."
        ) from error


def clear_abandoned(parent: Path | None = None) -> None:
    """Removes this user's scratch folders that no process uses, by default the temporary ones."""
    with suppress(OSError), os.scandir(parent or tempfile.gettempdir()) as entries:
        for entry in (x for x in entries if _SCRATCH.fullmatch(x.name)):
            with suppress(OSError):  # Among them: it cannot be told whether it is in use.
                if _is_own_folder(entry) and (lock := _lock(Path(entry))):
                    _remove(Path(entry), lock)


def _is_own_folder(entry: os.DirEntry[str]) -> bool:
    owned = sys.platform == "win32" or entry.stat(follow_symlinks=False).st_uid == os.geteuid()
    return owned and entry.is_dir(follow_symlinks=False)


@contextmanager
def _scratch(parent: Path, mode: int) -> Iterator[Path]:
    while True:
        folder = parent.absolute() / f".roulade-{os.urandom(8).hex()}.part"
        folder.mkdir(mode)
        try:
            if lock := _lock(folder):  # If not, another process has just taken it for abandoned.
                break
        except OSError:  # This file system has no locks, and so no other process will clear it.
            lock = None
            break
    process = os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == process:
            _remove(folder, lock)


def _lock(folder: Path) -> BinaryIO | None:
    """None if another has the lock, or has removed the folder."""
    with ExitStack() as stack, suppress(FileNotFoundError):
        file = stack.enter_context((folder / _LOCK).open("ab"))
        with suppress(BlockingIOError, PermissionError):
            if sys.platform == "win32":
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), (folder / _LOCK).stat()):
                stack.pop_all()
                return file
    return None


def _remove(folder: Path, lock: BinaryIO | None) -> None:
    """The lock goes last. What cannot be removed, such as a loaded DLL, waits for a later try."""
    with suppress(OSError):
        for path in [x for x in folder.iterdir() if x.name != _LOCK]:
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    with lock or ExitStack(), suppress(OSError):
        if lock and sys.platform == "win32":  # It removes no file that anyone has open.
            lock.close()
        (folder / _LOCK).unlink()
    with suppress(OSError):
        folder.rmdir()
