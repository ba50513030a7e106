"""Iterators and random generators, which a call moves on and nothing can wind back."""

import copy
import io
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....errors import UnsupportedError

_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)


class _Spare:
    """An iterator, copied when it is first used. It may run over a whole data set."""

    def __init__(self, original: Any, path: str, taken: int = 0) -> None:
        self.original, self.path, self.taken, self.is_own = original, path, taken, False

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        if not self.is_own:
            try:
                self.original, self.is_own = copy.deepcopy(self.original), True
            except TypeError:
                raise UnsupportedError(
                    f"the model keeps state in the generator {self.path!r}, which cannot be "
                    "carried from call to call: keep tensors in attributes instead"
                ) from None
        self.taken += 1
        return next(self.original)


def is_iterator(kind: type) -> bool:
    if issubclass(kind, (*_RANDOM, _Spare)):
        return True
    native = kind.__module__ in ("builtins", "itertools") and not issubclass(kind, io.IOBase)
    return native and issubclass(kind, Iterator)


def spare(x: Any, path: str) -> Any:
    """One that goes on from the same place."""
    if isinstance(x, _RANDOM):
        return x if isinstance(x, random.SystemRandom) else copy.deepcopy(x)
    return _Spare(x.original, path, x.taken) if isinstance(x, _Spare) else _Spare(x, path)


def position(x: Any) -> Any:
    if isinstance(x, np.random.Generator):
        return str(x.bit_generator.state)
    if isinstance(x, np.random.RandomState):
        _, words, *rest = x.get_state()
        return np.asarray(words).tobytes(), rest
    if isinstance(x, random.Random):
        return random.Random.getstate(x)
    return x.taken if isinstance(x, _Spare) else 0
