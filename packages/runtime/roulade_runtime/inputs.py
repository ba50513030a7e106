"""Checks a call's tensors against what a library was compiled for, and finds its sizes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import InputError
from .faults import no_memory_for
from .header import shape_text


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


def address_of(x: Any) -> int:
    return x.data_ptr() if is_torch(x) else x.ctypes.data


def as_array(value: Any, spec: dict[str, Any], role: str = "input") -> np.ndarray:
    """A dense, aligned array of the right dtype. It is a copy only if it has to be."""
    if type(value) is np.ndarray and value.dtype == spec["dtype"] and value.flags.carray:
        return value
    if is_torch(value):
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype == spec["dtype"]:
            if not value.is_cpu or value.is_nested or str(value.layout) != "torch.strided":
                kind = f"{value.layout} on {value.device}"
                raise InputError(
                    f"{role} {spec['name']!r} must be dense and on the CPU, got {kind}"
                )
            value = value.numpy(force=True)
    elif isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype.name
    elif isinstance(value, bool | int | float) and not spec["shape"]:
        fits = np.result_type(value, spec["dtype"]) == spec["dtype"]
        dtype = spec["dtype"] if fits else f"a Python {type(value).__name__}"
    else:
        dtype = f"a {type(value).__name__}"
    if dtype != spec["dtype"]:
        raise InputError(
            f"{role} {spec['name']!r} must be a tensor of {spec['dtype']}, got {dtype}"
        )
    try:
        array = np.asarray(value, dtype, order="C")
    except OverflowError as error:
        raise InputError(f"{role} {spec['name']!r} must fit in {dtype}, got {value}") from error
    except MemoryError:  # For the copy of an expanded tensor.
        raise no_memory_for(value.shape, dtype) from None
    return array if array.flags.aligned else array.copy()


def solve_sizes(description: dict[str, Any], shapes: Sequence[tuple[int, ...]]) -> list[int]:
    """The value of each symbolic size."""
    sizes, found = description["sizes"], dict[int, tuple[int, str]]()
    for spec, shape in zip(description["inputs"], shapes, strict=True):
        wanted = shape_text(spec)
        wrong = f"input {spec['name']!r} must have the shape [{wanted}], got {list(shape)}"
        if len(shape) != len(spec["shape"]):
            raise InputError(wrong)
        for extent, expected in zip(shape, spec["shape"], strict=True):
            if isinstance(expected, int):
                if extent != expected:
                    raise InputError(wrong)
                continue
            size = sizes[expected["size"]]
            value, rest = divmod(extent - expected["offset"], expected["scale"])
            first, source = found.setdefault(expected["size"], (value, spec["name"]))
            if rest:
                raise InputError(wrong)
            if value != first:
                raise InputError(f"{wrong}, where {size['name']} is {first} in {source!r}")
            if value < size["low"]:
                raise InputError(f"{wrong}, where {size['name']} is at least {size['low']}")
            if size["high"] is not None and value > size["high"]:
                raise InputError(f"{wrong}, where {size['name']} is at most {size['high']}")
    return [found[k][0] if k in found else size["low"] for k, size in enumerate(sizes)]
