"""The tensor of the state that random numbers come from: a seed, and the draws so far."""

from numbers import Integral

import numpy as np

from .errors import InputError

GENERATOR_STATE = "<random>"


def generator_at(seed: int) -> np.ndarray:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not -(2**63) <= seed < 2**64:
        raise InputError(f"a seed must be an integer of 64 bits, got {seed!r}")
    return np.array([int(seed) % 2**64, 0], np.uint64).view(np.int64)
