"""The checksum of a library's code, weights and description. It finds damage, not forgery.

It is a field of the description, and so is computed with that field as `UNSEALED`.
"""

import hashlib
import re
from typing import BinaryIO

from .binary import Image, Span
from .containers import images
from .description import describe, stored_text
from .errors import ModelError

UNSEALED = "-" * 64  # What a library has from when it is linked until it is exported.

_FIELD = re.compile(rb'"checksum": ?"([^"]{64})"')  # It comes before any name from the model.


def seal(file: BinaryIO) -> None:
    """Writes the checksum into a library of any kind, if its format has one.

    `file` is open to read and write, and nothing else may change it afterwards.
    """
    for image in images(file):
        if describe(image)["checksum"] is not None:
            image.describe(_with_field(image, _computed(image)))


def check(file: BinaryIO, *, required: bool = True) -> list[str]:
    """Reads all of a library. Gives the checksum of each image, or raises a `ModelError`."""
    return [
        _checked(image)
        for image in images(file)
        if required or describe(image)["checksum"] not in (None, UNSEALED)
    ]


def _checked(image: Image) -> str:
    description = describe(image)
    if (stored := description["checksum"]) is None:
        raise ModelError(
            f"it has no checksum, since it is of format {description['format']}. "
            "Compile the model again to get one."
        )
    if stored == UNSEALED:
        raise ModelError("it has no checksum, since it was not written by `export`")
    if stored != _computed(image):
        raise ModelError("it is damaged: its checksum does not match its contents")
    return str(stored)


def _computed(image: Image) -> str:
    digest = hashlib.sha256(_with_field(image, UNSEALED))
    for part in image.covered():
        if isinstance(part, Span):
            digest.update(part.size.to_bytes(8, "little"))
            for chunk in part.chunks():
                digest.update(chunk)
        else:
            digest.update(ascii(part).encode())
    return digest.hexdigest()


def _with_field(image: Image, checksum: str) -> bytes:
    text = stored_text(image)
    if (field := _FIELD.search(text)) is None:
        raise ModelError("its description is damaged")
    return text[: field.start(1)] + checksum.encode() + text[field.end(1) :]
