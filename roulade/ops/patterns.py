"""Where a weight's zeros are. That decides what a schedule costs, so it is part of a task."""

import hashlib
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..ir import Value

DENSEST = 0.875  # No format gains on a weight with fewer zeros, so it keeps sharing its task.
SPARSE = 0.3  # Below this, a matmul of many rows is expected to skip the zeros.
SMALLEST = 256  # Elements.


class Pattern(NamedTuple):
    digest: str
    density: float


_patterns = WeakKeyDictionary[Value, Pattern | None]()  # Many call sites may share a weight.


def pattern_of(weight: Value) -> Pattern | None:
    if weight not in _patterns:
        assert weight.data is not None
        kept = weight.data != 0
        density, _patterns[weight] = int(np.count_nonzero(kept)) / max(1, kept.size), None
        if density <= DENSEST and kept.size >= SMALLEST:
            _patterns[weight] = Pattern(hashlib.sha256(np.packbits(kept).data).hexdigest(), density)
    return _patterns[weight]


def is_sparse(x: Value) -> bool:
    pattern = None if x.data is None else pattern_of(x)
    return pattern is not None and pattern.density < SPARSE
