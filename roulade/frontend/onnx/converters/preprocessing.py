"""What scikit-learn's pipelines put in front of a network, of the domain ai.onnx.ml."""

import math
from collections.abc import Sequence

from .... import ops
from ....errors import ModelError
from ....ir import Value
from ..registry import converts, one_of


def _by_feature(numbers: Sequence[float], x: Value, dtype: str) -> Value:
    """One number for all features, or one for each. They lie along axis 1, or the only one."""
    if len(numbers) == 1:
        return ops.constant(numbers[0], dtype)
    if not numbers or not x.rank:
        raise ModelError(f"{len(numbers)} numbers do not fit the features of {x.type}")
    features = x.shape[min(1, x.rank - 1)]
    ops.require_equal(features, len(numbers), f"{len(numbers)} numbers do not fit {x.type}")
    if x.rank > 2:  # ONNX Runtime repeats them through the elements, in their order in memory.
        every = ops.view(ops.constant(numbers, dtype), (x.count,), lambda i: (i % len(numbers),))
        return ops.reshape(every, x.shape)
    return ops.constant(numbers, dtype)


@converts("ai.onnx.ml::Scaler")
def scaler(x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    dtype = "float64" if x.dtype == "float64" else "float32"
    y = (ops.cast(x, dtype) - _by_feature(offset, x, dtype)) * _by_feature(scale, x, dtype)
    return ops.cast(y, "float32")


@converts("ai.onnx.ml::Normalizer")
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    """A row whose norm is 0 stays as it is. The maximum is that of the values, with their signs."""
    if x.rank not in (1, 2):
        raise ModelError(f"it takes one row or a matrix, got {x.type}")
    x = ops.cast(x, "float32")
    size = one_of(
        "norm",
        norm,
        MAX=lambda: ops.max_of(x, -1, keep=True),
        L1=lambda: ops.sum_of(ops.absolute(x), -1, keep=True),
        L2=lambda: ops.sqrt(ops.sum_of(x * x, -1, keep=True)),
    )()
    return x / ops.where(ops.equal(size, 0), 1, size)


@converts("ai.onnx.ml::Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if not ops.is_float(x.dtype):
        return ops.where(
            ops.equal(x, replaced_value_int64), _by_feature(imputed_value_int64s, x, x.dtype), x
        )
    missing = (
        ops.is_nan(x) if math.isnan(replaced_value_float) else ops.equal(x, replaced_value_float)
    )
    return ops.where(missing, _by_feature(imputed_value_floats, x, x.dtype), x)
