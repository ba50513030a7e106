"""Inputs and results in NumPy's files."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from roulade_runtime.files import replacing
from roulade_runtime.report import table

from ..errors import InputError
from ..frontend.source import Call


def read_call(path: Path) -> Call:
    """Arrays that were saved without names are the inputs in order."""
    try:
        with path.open("rb") as file:
            if file.read(2) not in (b"PK", np.lib.format.MAGIC_PREFIX[:2]):
                raise ValueError("it was not written by numpy.savez or numpy.save")
            file.seek(0)
            stored = np.load(file, allow_pickle=False)
            arrays = {"arr_0": stored} if isinstance(stored, np.ndarray) else dict(stored)
        if not all(isinstance(x, np.ndarray) for x in arrays.values()):
            raise ValueError("it is a zip archive, but not of arrays")
    except Exception as error:  # Those of zipfile, zlib, NumPy and the system.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read inputs from {str(path)!r}: {cause}") from error
    args: list[np.ndarray] = []
    while (name := f"arr_{len(args)}") in arrays:
        args.append(arrays.pop(name))
    return Call(tuple(args), arrays)


def feeds_of(call: Call, names: Sequence[str]) -> dict[str, Any]:
    feeds = dict(zip(names, call.args, strict=False)) | dict(call.kwargs)
    if len(feeds) != len(call.args) + len(call.kwargs) or feeds.keys() != set(names):
        got = [*(f"arr_{k}" for k in range(len(call.args))), *call.kwargs]
        raise InputError(f"expected the inputs {list(names)}, but --inputs holds {got}")
    return {name: feeds[name] for name in names}


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """`np.savez` would take a result named "file" for its own argument."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def specs_of(arrays: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    return [spec(name, x.dtype.name, x.shape) for name, x in arrays.items()]


def spec(name: str, dtype: str, shape: Sequence[Any] | None) -> dict[str, Any]:
    """A tensor, for JSON. A shape of None has an unknown rank."""
    extents = shape if shape is None else [n if isinstance(n, int) else str(n) for n in shape]
    return {"name": name, "dtype": dtype, "shape": extents}


def type_of(spec: Mapping[str, Any]) -> str:
    extents = "..." if spec["shape"] is None else ", ".join(map(str, spec["shape"]))
    return f"{spec['dtype']}[{extents}]"


def listed(head: str, specs: Sequence[Mapping[str, Any]]) -> str:
    return table((head, "Type"), ((x["name"], type_of(x)) for x in specs))
