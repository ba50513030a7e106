"""Tells what a file is that was mistaken for a model or a library."""

import re

_STARTS = {
    rb"\Z": "the file is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint or a .pt2 file",
    rb"\x80[\x02-\x05]": "it is a pickle, such as a PyTorch checkpoint",
    rb"....\0\0\0\0\{\"": "it is a safetensors checkpoint, which holds weights but no model",
    rb"\x1f\x8b": "it is compressed with gzip",
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": "it is a web page",
    rb"\x7fELF\x02\x01": "it is native code; `roulade.load` opens an exported library",
    rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]": "it is an ONNX model",
}


def recognize(start: bytes) -> str | None:
    """`start` is the file's first 64 bytes."""
    return next((cause for mark, cause in _STARTS.items() if re.match(mark, start, re.S)), None)
