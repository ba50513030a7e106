"""The cache folder, and the libraries that are kept in it so that they need not be built again."""

import logging
import os
import secrets
import shutil
import time
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple, TypeAlias

import platformdirs
from xxhash import xxh3_128

from .errors import InputError, RouladeError

Folder: TypeAlias = str | os.PathLike[str] | None

_MEGABYTES = 4000  # Unless $ROULADE_CACHE_LIMIT says otherwise.
_ENTRY_LIMIT = 1000
_ABANDONED_SECONDS = 3600  # After which a half-written entry has no writer.

log = logging.getLogger("roulade.cache")


class Build(NamedTuple):
    path: Path
    nbytes: int
    used: float  # When it was last built or found, in seconds since 1970.


def cache_root(cache_dir: Folder = None) -> Path:
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise InputError(f"cache_dir must be a folder's path, got {cache_dir!r}")
    root = cache_dir or os.getenv("ROULADE_CACHE") or platformdirs.user_cache_dir("roulade")
    return Path(root).expanduser()


def list_builds(cache_dir: Folder = None) -> list[Build]:
    """The one that was last used comes first."""
    return _entries(cache_root(cache_dir) / "builds", "*-*.so")


def clear_builds(cache_dir: Folder = None) -> list[Build]:
    """Removes the libraries, and returns them. Records stay."""
    builds = list_builds(cache_dir)
    for build in builds + _entries(cache_root(cache_dir) / "builds", "*.part"):
        try:
            build.path.unlink(missing_ok=True)
        except OSError as error:
            raise RouladeError(f"cannot remove {str(build.path)!r}: {error.strerror}") from error
    return builds


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()


class Builds:
    """Entries are named KEY-CHECKSUM.so. They appear whole and never change, so need no lock.

    A model runs on a copy, so that nothing that happens to the cache later can harm it.
    """

    def __init__(self, cache_dir: Folder) -> None:
        self.folder = cache_root(cache_dir) / "builds"
        limit = os.getenv("ROULADE_CACHE_LIMIT") or str(_MEGABYTES)
        if not limit.isdecimal():
            raise InputError(f"ROULADE_CACHE_LIMIT must be a number of megabytes, got {limit!r}")
        self.limit = int(limit) * 10**6

    def fetch(self, key: str, destination: Path) -> bool:
        """Whether there was a sound library to copy to `destination`."""
        for entry, _, _ in _entries(self.folder, f"{key}-*.so") if self.limit else ():
            with suppress(OSError):  # Another process may evict it at any moment.
                if entry.stat().st_uid != os.getuid():  # A library is code.
                    continue
                shutil.copyfile(entry, destination)
                if entry.name == f"{key}-{checksum(destination)}.so":
                    with suppress(OSError):  # A cache that is read-only still serves.
                        os.utime(entry)
                    return True
                log.warning("the cached library %r is damaged: building it again", str(entry))
                entry.unlink()
        return False

    def keep(self, key: str, library: Path) -> None:
        """A cache that cannot be written costs only a warning."""
        if (nbytes := library.stat().st_size) > self.limit:
            return
        part = self.folder / f"{secrets.token_hex(8)}.part"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._make_room(nbytes)
            part.touch(0o600)  # It holds the model's weights.
            shutil.copyfile(library, part)
            part.replace(self.folder / f"{key}-{checksum(library)}.so")
        except OSError as error:
            log.warning("cannot keep the library in %r: %s", str(self.folder), error.strerror)
        finally:
            with suppress(OSError):
                part.unlink()

    def _make_room(self, nbytes: int) -> None:
        parts = _entries(self.folder, "*.part")
        doomed = [part for part in parts if part.used < time.time() - _ABANDONED_SECONDS]
        for count, build in enumerate(_entries(self.folder, "*-*.so"), 2):
            nbytes += build.nbytes
            if nbytes > self.limit or count > _ENTRY_LIMIT:
                doomed.append(build)
        for build in doomed:
            with suppress(OSError):
                build.path.unlink()


def _entries(folder: Path, pattern: str) -> list[Build]:
    found = []
    with suppress(OSError):
        for path in folder.glob(pattern):
            with suppress(OSError):
                status = path.stat()
                found.append(Build(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda build: -build.used)
