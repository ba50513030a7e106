"""Operators that draw random numbers."""

import math
from collections.abc import Sequence

import numpy as np

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ....ops import distributions
from ....ops.flow import require_true
from ..registry import converts
from ..scalars import Operand, Scalar, as_tensor


@converts("rand")
def rand(shape: Sequence[Size], *, dtype: str) -> Value:
    return distributions.uniform(shape, dtype)


@converts("randn")
def randn(shape: Sequence[Size], *, dtype: str) -> Value:
    return distributions.normal(shape, dtype)


@converts("rand_like", "uniform")
def uniform(x: Value, low: Scalar = 0, high: Scalar = 1, *, dtype: str) -> Value:
    return distributions.between(x.shape, as_tensor(low, dtype), as_tensor(high, dtype))


@converts("randn_like", "normal_functional")
def normal_like(x: Value, mean: Scalar = 0, std: Scalar = 1, *, dtype: str) -> Value:
    return normal(mean, std, x.shape, dtype=dtype)


@converts(*(f"normal.{a}_{b}" for a in ("Tensor", "float") for b in ("Tensor", "float")))
def normal(mean: Operand, std: Operand, shape: Sequence[Size] = (), *, dtype: str) -> Value:
    mean, std = as_tensor(mean, dtype), as_tensor(std, dtype)
    require_true(std >= 0, "a standard deviation cannot be negative")
    shape = ops.broadcast_shapes(tuple(shape), mean.shape, std.shape)
    return mean + std * distributions.normal(shape, dtype)


@converts("randint.low")
def randint(low: Operand, high: Operand, shape: Sequence[Size], *, dtype: str) -> Value:
    bounds = as_tensor(low, "int64"), as_tensor(high, "int64")
    return ops.cast(distributions.integers(shape, *bounds), dtype)


@converts("randint")
def randint_below(high: Operand, shape: Sequence[Size], *, dtype: str) -> Value:
    return randint(0, high, shape, dtype=dtype)


@converts("randint_like.low_dtype", "random.from")
def randint_like(x: Value, low: Operand, high: Operand | None, *, dtype: str) -> Value:
    if high is None:
        raise UnsupportedError("random integers need an upper bound")
    return randint(low, high, x.shape, dtype=dtype)


@converts("randint_like", "random.to")
def randint_like_below(x: Value, high: Operand, *, dtype: str) -> Value:
    return randint(0, high, x.shape, dtype=dtype)


@converts("randperm")
def randperm(count: Size, *, dtype: str) -> Value:
    return ops.cast(distributions.permutation(count), dtype)


@converts("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: Value, p: Operand | None = None) -> Value:
    return ops.cast(distributions.bernoulli(x.shape, x if p is None else as_tensor(p)), x.dtype)


@converts("dropout")
def dropout(x: Value, p: float, train: bool) -> Value:
    return native_dropout(x, p, train)[0]


@converts("native_dropout")
def native_dropout(x: Value, p: float, train: bool | None) -> Sequence[Value]:
    if train is False or not p:
        return x, ops.full(x.shape, True, "bool")
    return distributions.dropout(x, as_tensor(p, "float32"))


@converts("multinomial")
def multinomial(weights: Value, count: Size, replacement: bool) -> Value:
    return distributions.categorical(weights, count, replacement)


@converts("exponential")
def exponential(x: Value, rate: float) -> Value:
    return ops.cast(ops.log(distributions.open_uniform(x.shape, x.dtype)) / -rate, x.dtype)


@converts("cauchy")
def cauchy(x: Value, median: float, scale: float) -> Value:
    angle = (distributions.open_uniform(x.shape, x.dtype) - 0.5) * math.pi
    return ops.cast(median + scale * ops.apply("tan", angle), x.dtype)


@converts("log_normal")
def log_normal(x: Value, mean: float, std: float) -> Value:
    return ops.exp(normal_like(x, mean, std, dtype=x.dtype))


@converts("geometric")
def geometric(x: Value, p: float) -> Value:
    trials = ops.log(distributions.open_uniform(x.shape, "float64")) / math.log1p(-p)
    return ops.cast(ops.apply("ceil", trials), x.dtype)


@converts("poisson")
def poisson(rate: Value) -> Value:
    return ops.cast(distributions.poisson(rate), rate.dtype)


@converts("_standard_gamma")
def standard_gamma(concentration: Value, *, dtype: str) -> Value:
    sample = ops.cast(distributions.gamma(concentration), dtype)
    return ops.maximum(sample, float(np.finfo(dtype).tiny))


@converts("_sample_dirichlet")
def dirichlet(concentration: Value, *, dtype: str) -> Value:
    """As in PyTorch, no share is 0 or 1."""
    parts = ops.maximum(distributions.gamma(concentration), float(np.finfo("float64").tiny))
    shares, limits = ops.cast(parts / ops.sum_of(parts, [-1], keep=True), dtype), np.finfo(dtype)
    return ops.clamp(shares, float(limits.tiny), float(1 - limits.epsneg))
