"""Tells what a file is that was mistaken for a model or a library."""

import re

LFS_POINTER = b"version https://git-lfs"
ORT_MODEL = (
    "it is in ONNX Runtime's own .ort format, which Roulade does not read; "
    "compile the .onnx file that it was converted from"
)

# How each kind begins, and what to say of it.
_KINDS = {
    "empty": (rb"\Z", "the file is empty"),
    "pointer": (LFS_POINTER, "it is a Git LFS pointer; run `git lfs pull`"),
    "ort": (rb"....ORTM", ORT_MODEL),
    "zip": (rb"PK\x03\x04", "it is a zip archive, such as a PyTorch checkpoint or a .pt2 file"),
    "pickle": (rb"\x80[\x02-\x05]", "it is a pickle, such as a PyTorch checkpoint"),
    "safetensors": (rb'....\0\0\0\0\{"', "it is a safetensors checkpoint, which has only weights"),
    "gzip": (rb"\x1f\x8b", "it is compressed with gzip"),
    "page": (rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]", "it is a web page"),
    "elf": (rb"\x7fELF\x02\x01", "it is native code; `roulade.load` opens an exported library"),
    "onnx": (rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]", "it is an ONNX model"),
}


def recognize(start: bytes, expected: str = "") -> str | None:
    """What a file is, from its first 64 bytes, if that is known and not the `expected` kind."""
    for kind, (mark, cause) in _KINDS.items():
        if re.match(mark, start, re.DOTALL):
            return None if kind == expected else cause
    return None
