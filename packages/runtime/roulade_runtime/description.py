"""Reads the description that a library holds, and brings that of an older format up to date."""

import json
from typing import Any

from . import format_1, format_2
from .binary import Image
from .errors import ModelError

FORMAT = 4  # Of the description, and of the functions in backend/c/interface.h.
_NEW_IN_4: dict[str, Any] = {"checksum": None, "system": "linux", "levels": []}


def stored_text(image: Image) -> bytes:
    if image.description is None:
        raise ModelError("it was not exported by Roulade")
    return image.description.read()


def describe(image: Image) -> dict[str, Any]:
    """No code of a file runs before this has found it to be ours."""
    try:
        description = json.loads(stored_text(image).rstrip(b"\0"))
        if description["format"] > FORMAT:
            raise ModelError(f"its format, {description['format']}, needs a newer Roulade")
        if description["format"] == 1:
            format_1.upgrade(description)
        if description["format"] <= 2:
            format_2.upgrade(description)
        if description["format"] <= 3:
            description = _NEW_IN_4 | description
        if not {*_NEW_IN_4, "architecture", "methods"} <= description.keys():
            raise ModelError("its description is damaged")
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError("its description is damaged") from error
    return description
