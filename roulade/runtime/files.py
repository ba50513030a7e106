"""Writes files in one step."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import RouladeError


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
