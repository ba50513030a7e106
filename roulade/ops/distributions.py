"""Samples of the usual distributions, as functions of random bits."""

import math
from collections.abc import Sequence

import numpy as np

from ..ir import Size, Value
from ..ir.sizes import at_most
from .checks import require
from .elementwise import absolute, apply, cast, equal, floor, fmod, log, sqrt, where
from .flow import require_true
from .generator import random_bits
from .lookups import take_along
from .ordering import search_sorted, sort, top_k
from .reductions import arg_reduce, reduce, sum_of
from .sequences import cumulative
from .views import narrow, squeeze, unsqueeze

# Rejection samplers make so many attempts side by side. All of them fail less than once in 1e9.
_GAMMA_ATTEMPTS, _POISSON_ATTEMPTS = 8, 16
_SMALL_RATE, _ARRIVALS = 10, 48  # Below that rate, arrivals are counted, and at most so many.
_FEW_DRAWS = 16  # So many are compared with every class, in vectors. More use binary search.


def uniform(shape: Sequence[Size], dtype: str) -> Value:
    """In [0, 1), with as many bits as the dtype holds exactly."""
    digits = np.finfo(dtype).nmant + 1
    whole = apply("shift_right", random_bits(tuple(shape)), 64 - digits)
    wide, integer = ("float64", "int64") if dtype == "float64" else ("float32", "int32")
    return cast(cast(cast(whole, integer), wide) * 2.0**-digits, dtype)


def between(shape: Sequence[Size], low: Value, high: Value) -> Value:
    """In [low, high). What rounds up to `high` starts again at `low`."""
    sample = low + (high - low) * uniform(shape, low.dtype)
    return where(equal(sample, high), low, sample)


def open_uniform(shape: Sequence[Size], dtype: str) -> Value:
    """In (0, 1), so that its logarithm is neither 0 nor infinite. At least in float32."""
    dtype = "float64" if dtype == "float64" else "float32"
    return apply("maximum", uniform(shape, dtype), float(np.finfo(dtype).epsneg) / 2)


def normal(shape: Sequence[Size], dtype: str) -> Value:
    """By the Box-Muller transform."""
    radius = sqrt(log(open_uniform(shape, dtype)) * -2)
    return cast(radius * apply("cos", uniform(shape, radius.dtype) * math.tau), dtype)


def integers(shape: Sequence[Size], low: Value, high: Value) -> Value:
    """In [low, high), which are int64."""
    require_true(low < high, "random integers need a lower bound below the upper one")
    return cast(fmod(random_bits(tuple(shape)), cast(high - low, "uint64")), "int64") + low


def permutation(count: Size) -> Value:
    return sort(random_bits((count,)), 0)[1]


def bernoulli(shape: Sequence[Size], p: Value) -> Value:
    """As bools."""
    require_true((p >= 0) & (p <= 1), "a probability must be between 0 and 1")
    dtype = "float64" if p.dtype == "float64" else "float32"
    return uniform(shape, dtype) < cast(p, dtype)


def dropout(x: Value, p: Value) -> tuple[Value, Value]:
    """The scaled result, and which elements it keeps."""
    kept = ~bernoulli(x.shape, p)
    return x * cast(where(kept, 1 / (1 - p), 0), x.dtype), kept


def categorical(weights: Value, count: Size, replacement: bool = True) -> Value:
    """`count` indices along the last axis, each with a chance in proportion to its weight."""
    *batch, classes = weights.shape
    weights = cast(weights, "float64")
    total = sum_of(weights, [-1], keep=True)
    require_true(
        (reduce("min", weights, [-1], keep=True) >= 0) & (total > 0) & (total < math.inf),
        "the probabilities to sample from must be finite, not negative and not all 0",
    )
    if replacement or count == 1:
        bounds = cumulative("sum", weights, -1)
        points = uniform((*batch, count), "float64") * narrow(bounds, -1, classes - 1, 1)
        if not at_most(count, _FEW_DRAWS):
            return search_sorted(bounds, points, right=True)
        return sum_of(cast(unsqueeze(bounds, -2) <= unsqueeze(points, -1), "int64"), [-1])
    require(count, classes, f"cannot draw {count} of {classes} without replacement")
    # The classes arrive after exponential times, and the first ones are the sample.
    times = -log(open_uniform(weights.shape, "float64")) / absolute(weights)
    return top_k(times, count, -1, largest=False)[1]


def gamma(concentration: Value) -> Value:
    """In float64, by Marsaglia and Tsang's method (ACM TOMS 26, 2000)."""
    a = cast(concentration, "float64")
    d = unsqueeze(where(a < 1, a + 1, a) - 1 / 3, -1)
    shape = (*a.shape, _GAMMA_ATTEMPTS)
    x = normal(shape, "float64")
    root = 1 + x / sqrt(9 * d)
    v = root * root * root
    accepted = (v > 0) & (log(open_uniform(shape, "float64")) < x * x / 2 + d * (1 - v + log(v)))
    boost = apply("pow", open_uniform(a.shape, "float64"), 1 / a)
    return _first(accepted, d * v) * where(a < 1, boost, 1.0)


def poisson(rate: Value) -> Value:
    """In float64. Large rates go by Hoermann's transformed rejection (PTRS, 1993)."""
    require_true(rate >= 0, "a Poisson rate cannot be negative")
    mean = unsqueeze(cast(rate, "float64"), -1)
    gaps = -log(open_uniform((*rate.shape, _ARRIVALS), "float64"))
    counted = sum_of(cast(cumulative("sum", gaps, -1) < mean, "float64"), [-1])
    shape = (*rate.shape, _POISSON_ATTEMPTS)
    u, v = open_uniform(shape, "float64") - 0.5, open_uniform(shape, "float64")
    b, edge = 0.931 + 2.53 * sqrt(mean), 0.5 - absolute(u)
    a = 0.02483 * b - 0.059
    k = floor((2 * a / edge + b) * u + mean + 0.43)
    hat = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    accepted = (k >= 0) & (log(hat) <= k * log(mean) - mean - apply("lgamma", k + 1))
    return where(rate < _SMALL_RATE, counted, _first(accepted, k))


def _first(accepted: Value, attempts: Value) -> Value:
    place = arg_reduce("max", cast(accepted, "int32"), -1, keep=True)
    return squeeze(take_along(attempts, place, -1), [-1])
