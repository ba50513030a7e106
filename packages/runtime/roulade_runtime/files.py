"""Writes files in one step, and gives a full disk a clear error."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import RouladeError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Afterwards `path` is either as it was, or all that was written."""
    temporary = path.parent / f".roulade-{secrets.token_hex(8)}"
    try:
        with temporary.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise RouladeError(f"cannot write {str(path)!r}: {error.strerror}") from error
    finally:
        if temporary.is_file():
            temporary.unlink()


@contextmanager
def temporary_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="roulade-") as folder:
            yield Path(folder)
    except OSError as error:
        raise RouladeError(
            f"cannot write to a temporary folder: {error.strerror or error}. "
            "TMPDIR chooses another place for it."
        ) from error
