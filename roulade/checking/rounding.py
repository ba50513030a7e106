"""Tells a fault from rounding.

No fixed tolerance can: a difference of nearly equal sums, a chaotic recurrence or a tie in `argmax`
makes anything of the last bit. So where results are not plainly close, the original runs again with
its floats jittered by a few times their rounding error, as in Monte Carlo arithmetic. A library is
wrong only if it is much further from the original than the original then is from itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..frontend.original import Jitter

UNLIKE = 2.0  # The distance of results that have nothing in common.
_SAMPLE = 1 << 12
_CHUNK = 1 << 18
_EXACT_BELOW = 1 << 16  # Smaller whole numbers are counts, masks or indices.


@dataclass(frozen=True)
class Precision:
    close: float  # A distance that needs no second look.
    jitter: float  # Relative to each element.
    weight_jitter: float = 0  # Relative to the largest element of a matrix.

    def jitters(self) -> Iterator[Jitter]:
        """In pairs of opposite sign, so that one of the two tips any tie."""
        for seed in range(2):
            yield from (self._jitter(np.random.default_rng(seed), sign) for sign in (1, -1))

    def _jitter(self, random: np.random.Generator, sign: int) -> Jitter:
        def jitter(x: np.ndarray) -> np.ndarray:
            if x.dtype.kind != "f":
                return x
            with np.errstate(all="ignore"):
                sizes = np.where(np.isfinite(x), abs(x), 0).astype("float64")
                inexact = (x != np.rint(x)) | (sizes >= _EXACT_BELOW)
                step = self.jitter * sizes * inexact
                if x.ndim > 1:
                    step = step + self.weight_jitter * sizes.max(initial=0) * inexact.any()
                return np.asarray(x + sign * step * random.uniform(-1, 1, x.shape), x.dtype)

        return jitter


BRAIN = Precision(close=4e-2, jitter=2e-2)  # Of an original that rounds to bfloat16.
SINGLE = Precision(close=2e-4, jitter=1e-5)
HALF = Precision(close=1e-2, jitter=4e-3)
# By how the weights are stored.
SMALLER = {
    "float16": Precision(5e-3, 2e-3),
    "bfloat16": Precision(3e-2, 8e-3),
    "int8": Precision(5e-2, 4e-3, 1 / 127),
    "int4": Precision(0.25, 4e-3, 1 / 16),
}


def distance(got: Any, expected: Any) -> float:
    """The largest difference, relative to the element and to a typical one. At most `UNLIKE`."""
    if got is expected:
        return 0
    if unlike(got, expected):
        return UNLIKE
    if not isinstance(expected, np.ndarray | int | float):
        return 0
    a, b = np.ravel(got), np.ravel(expected)
    if b.dtype.kind != "f":
        return 0 if np.array_equal(a, b) else UNLIKE
    typical, parts = _typical(b), (slice(k, k + _CHUNK) for k in range(0, b.size, _CHUNK))
    return max((_distances(a[k], b[k], typical).max() for k in parts), default=0)


def unlike(got: Any, expected: Any) -> bool:
    """Whether they differ in more than their numbers. A Python number may come as a tensor."""
    if isinstance(expected, np.ndarray):
        return type_of(got) != type_of(expected)
    if isinstance(expected, int | float):
        return not isinstance(got, np.ndarray | int | float) or np.ndim(got) > 0
    return isinstance(got, np.ndarray) or got != expected


def type_of(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else repr(x)


def worst_element(got: Any, expected: Any) -> tuple[int, ...]:
    a, b = np.asarray(got), np.asarray(expected)
    apart = _distances(a, b, _typical(b.ravel())) if b.dtype.kind == "f" else a != b
    return tuple(map(int, np.unravel_index(np.argmax(apart), b.shape)))


def _typical(x: np.ndarray) -> float:
    """The median, since one element of -1e9 that masks something must not hide all the others."""
    sizes = abs(x[:: max(1, x.size // _SAMPLE) | 1].astype("float64"))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0) & (sizes < 1e9)]
    return max(float(np.median(sizes)) if sizes.size else 0, float(np.finfo(x.dtype).tiny) * 16)


def _distances(got: np.ndarray, expected: np.ndarray, typical: float) -> np.ndarray:
    """Where the original has NaN anything goes, since zeros that are skipped keep it out."""
    with np.errstate(all="ignore"):
        limit = np.finfo(expected.dtype).max / 2
        a, b = (np.clip(x.astype("float64"), -limit, limit) for x in (got, expected))
        apart = np.nan_to_num(abs(a - b) / (np.maximum(abs(a), abs(b)) + typical), nan=UNLIKE)
    return np.where(np.isnan(expected) | (np.isinf(expected) & np.isnan(got)), 0, apart)
