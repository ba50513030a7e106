"""Operators that draw random numbers. The model has one generator, so `seed` is unused."""

from .... import ops
from ....errors import ModelError
from ....ir import Value
from ....ops import distributions
from ..partial_evaluation import array_of
from ..registry import converts
from ..tensors import dtype_of

_FLOAT, _INT32 = 1, 6


@converts("RandomUniform")
def random_uniform(
    *, shape: list[int], low: float = 0.0, high: float = 1.0, dtype: int = _FLOAT, seed: float = 0
) -> Value:
    return random_uniform_like(_empty(shape), low=low, high=high, dtype=dtype)


@converts("RandomUniformLike")
def random_uniform_like(
    x: Value, *, low: float = 0.0, high: float = 1.0, dtype: int | None = None, seed: float = 0
) -> Value:
    name = _float_type(x, dtype)
    return distributions.between(x.shape, ops.constant(low, name), ops.constant(high, name))


@converts("RandomNormal")
def random_normal(
    *, shape: list[int], mean: float = 0.0, scale: float = 1.0, dtype: int = _FLOAT, seed: float = 0
) -> Value:
    return random_normal_like(_empty(shape), mean=mean, scale=scale, dtype=dtype)


@converts("RandomNormalLike")
def random_normal_like(
    x: Value, *, mean: float = 0.0, scale: float = 1.0, dtype: int | None = None, seed: float = 0
) -> Value:
    return mean + scale * distributions.normal(x.shape, _float_type(x, dtype))


@converts("Bernoulli")
def bernoulli(x: Value, *, dtype: int | None = None, seed: float = 0) -> Value:
    sample = distributions.bernoulli(x.shape, x)
    return ops.cast(sample, x.dtype if dtype is None else dtype_of(dtype))


@converts("Multinomial")
def multinomial(x: Value, *, sample_size: int = 1, dtype: int = _INT32, seed: float = 0) -> Value:
    return ops.cast(distributions.categorical(ops.softmax(x, -1), sample_size), dtype_of(dtype))


@converts("Dropout", since=10)
def dropout(
    data: Value,
    ratio: Value | float = 0.5,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
) -> tuple[Value, Value]:
    is_training = training_mode is not None and array_of(training_mode).any()
    if is_training and array_of(share := ops.as_value(ratio, "float32")).any():
        return distributions.dropout(data, share)
    return data, ops.full(data.shape, True, "bool")


def _empty(shape: list[int]) -> Value:
    if min(shape, default=0) < 0:
        raise ModelError(f"{shape} is not a shape")
    return ops.full(shape, 0, "float32")


def _float_type(x: Value, dtype: int | None) -> str:
    if not ops.is_float(name := x.dtype if dtype is None else dtype_of(dtype)):
        raise ModelError(f"it cannot draw numbers of {name}")
    return name
