"""Inputs to compare on: made up, or derived from an example so that they stay valid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..frontend.original import Feeds
from ..frontend.source import guess_size

_HUGE = 1e8


def made_up(description: Mapping[str, Any], given: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Seeded inputs for a library. Integers are valid indices, and in a vector valid lengths."""
    sizes, random = description["sizes"], np.random.default_rng(0)

    def value_of(size: Mapping[str, Any]) -> int:
        if size["name"] not in given and size.get("follows") is not None:
            return value_of(sizes[size["follows"]])
        guess = max(size["low"], size.get("typical") or guess_size(size["name"]))
        return given.get(size["name"], min(guess, size["high"] or guess))

    def array(shape: list[int], dtype: str) -> np.ndarray:
        if np.dtype(dtype).kind == "f":
            return random.standard_normal(shape).astype(dtype)
        return random.integers(len(shape) < 2, 2, shape).astype(dtype)

    values = list(map(value_of, sizes))
    try:
        return {x["name"]: array(shape_at(x, values), x["dtype"]) for x in description["inputs"]}
    except (MemoryError, ValueError) as error:
        raise InputError(f"the inputs do not fit in memory: {error}") from error


def typical(description: Mapping[str, Any], example: Feeds | None) -> Feeds:
    """Inputs of a library's typical sizes, which it may write to."""
    feeds = positive(made_up(description, {}))
    if example is None:
        return feeds
    return tamed({name: resized(example[name], x.shape).copy() for name, x in feeds.items()})


def shape_at(spec: Mapping[str, Any], sizes: Sequence[int]) -> list[int]:
    return [
        n if isinstance(n, int) else max(0, n["scale"] * sizes[n["size"]] + n["offset"])
        for n in spec["shape"]
    ]


def resized(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Cut short, or continued with its own elements from the start."""
    if x.size == 0:
        return np.zeros(shape, x.dtype)
    for axis in np.argsort(np.subtract(shape, x.shape)):  # Cuts come first, to keep it small.
        if shape[axis] != x.shape[axis]:
            x = x.take(np.arange(shape[axis]), axis, mode="wrap")
    return x


def tamed(feeds: Feeds) -> Feeds:
    """Without the floats that `torch.empty` may hold, on which no two programs need agree."""
    random = np.random.default_rng(0)

    def tame(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return x
        sizes, limits = abs(x), np.finfo(x.dtype)
        tiny, huge = max(limits.tiny, 1e-20), min(_HUGE, limits.max**0.75)
        wild = ~(sizes < huge) | ((sizes > 0) & (sizes < tiny))
        return np.where(wild, _plain(random, x), x) if wild.any() else x

    with np.errstate(all="ignore"):
        return {name: tame(x) for name, x in feeds.items()}


def varied(feeds: Feeds, seed: int) -> Feeds:
    """Other floats, since an example is often all zeros or ones."""
    random = np.random.default_rng(seed)

    def vary(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f" or x.size < 2:
            return x
        if x.min() == x.max():
            return _plain(random, x)
        return np.roll(x, seed) if x.ndim > 1 or x.size > 8 else x  # A few may be scales or bounds.

    return {name: vary(x) for name, x in feeds.items()}


def positive(feeds: Feeds) -> Feeds:
    """For made-up inputs, of which a model may take logarithms and roots."""
    random = np.random.default_rng(0)
    return {name: _plain(random, x) if x.dtype.kind == "f" else x for name, x in feeds.items()}


def _plain(random: np.random.Generator, like: np.ndarray) -> np.ndarray:
    return np.asarray(random.uniform(0.1, 0.9, like.shape), like.dtype)
