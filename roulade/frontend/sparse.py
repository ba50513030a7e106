"""Sparse weights enter the graph dense. A schedule finds their zeros again, and picks a format."""

import math

import numpy as np

from ..errors import ModelError, UnsupportedError

ELEMENT_LIMIT = 1 << 30


def filled(shape: tuple[int, ...], coordinates: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`coordinates` is [axis, entry], for the first axes. Entries at one place add up."""
    rank = len(coordinates)
    if min(shape, default=0) < 0 or coordinates.dtype.kind not in "iu":
        raise invalid(shape, "it has a negative extent, or indices that are not integers")
    if math.prod(shape) > ELEMENT_LIMIT:
        raise UnsupportedError(
            f"a sparse tensor may have {ELEMENT_LIMIT:,} elements, its zeros included, "
            f"and one has the shape {list(shape)}"
        )
    if (
        coordinates.ndim != 2
        or rank > len(shape)
        or values.shape != (coordinates.shape[1], *shape[rank:])
    ):
        found = f"indices of shape {list(coordinates.shape)} and values of {list(values.shape)}"
        raise invalid(shape, f"it has {found}")
    for axis, (indices, extent) in enumerate(zip(coordinates, shape, strict=False)):
        if (outside := indices[(indices < 0) | (indices >= extent)]).size:
            raise invalid(shape, f"the index {outside[0]} is out of range for axis {axis}")
    array = np.zeros(shape, values.dtype)
    np.add.at(array[None], (np.zeros(len(values), int), *coordinates), values)
    return array


def invalid(shape: tuple[int, ...], cause: str) -> ModelError:
    return ModelError(f"a sparse tensor of shape {list(shape)} is invalid: {cause}")
