"""Reductions, running totals, and the operators that normalise a row by one."""

from collections.abc import Callable, Sequence
from functools import partial

from .... import ops
from ....ir import Value, emit
from ....ir import sizes as sz
from ....ops.elementwise import Cast, Elementwise
from ....ops.reductions import Reduce
from ....ops.views import View, base_of
from ..registry import Int, Ints, converts
from .layout import flatten

# From a tensor, its axes and whether to keep them, to the result.
Reducer = Callable[[Value, list[int], bool], Value]


def _real(function: Reducer) -> Reducer:
    """Computes on integers in float64, and on float16 in float32."""

    def wide(x: Value, axes: list[int], keep: bool) -> Value:
        real = ops.widened(x) if ops.is_float(x.dtype) else ops.cast(x, "float64")
        return ops.cast(function(real, axes, keep), x.dtype)

    return wide


def _mean(x: Value, axes: list[int], keep: bool) -> Value:
    """ONNX leaves the mean of no elements undefined. ONNX Runtime gives 0."""
    total = ops.sum_of(ops.widened(x), axes, keep)
    return ops.cast(total / sz.maximum(sz.product(x.shape[axis] for axis in axes), 1), x.dtype)


_REDUCERS: dict[str, Reducer] = {
    "Sum": ops.sum_of,
    "Max": ops.max_of,
    "Min": ops.min_of,
    "Prod": partial(ops.reduce, "prod"),
    "Mean": _mean,
    "L1": lambda x, axes, keep: ops.sum_of(ops.absolute(x), axes, keep),
    "L2": _real(lambda x, axes, keep: ops.sqrt(ops.sum_of(x * x, axes, keep))),
    "SumSquare": ops.in_float32(lambda x, axes, keep: ops.sum_of(x * x, axes, keep)),
    "LogSum": _real(lambda x, axes, keep: ops.log(ops.sum_of(x, axes, keep))),
    "LogSumExp": _real(ops.log_sum_exp),
}


def _reduction(reducer: Reducer) -> Callable[..., Value]:
    def convert(
        data: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        default = [] if noop_with_empty_axes else list(range(data.rank))
        return reducer(data, axes or default, bool(keepdims))

    return convert


def _arg_reduction(function: str) -> Callable[..., Value]:
    def convert(
        data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        return ops.arg_reduce(function, data, axis, bool(keepdims), bool(select_last_index))

    return convert


def _running(function: str) -> Callable[..., Value]:
    def convert(x: Value, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Value:
        return ops.cumulative(function, x, axis, bool(exclusive), bool(reverse))

    return convert


def _register_row_function(name: str, function: Callable[[Value, int], Value]) -> None:
    @converts(name, since=13)
    def along_axis(x: Value, *, axis: int = -1) -> Value:
        return function(x, axis)

    @converts(name, before=13)
    def from_axis_on(x: Value, *, axis: int = 1) -> Value:
        if ops.axis_of(axis, x.rank) == x.rank - 1:
            return function(x, -1)
        return ops.reshape(function(flatten(x, axis=axis), -1), x.shape)


@converts("Log")
def log(x: Value) -> Value:
    """Exporters spell a log-softmax out, and it should lose no more digits for that."""
    total = _uncast(base_of(x))
    if total.node and isinstance(total.op, Reduce) and total.op.function == "sum":
        (terms,) = total.node.inputs
        if _uncast(base_of(terms)).op == Elementwise("exp"):
            y = ops.cast(_log_of_sum(terms, range(-total.op.depth, 0)), x.dtype)
            return emit(x.op, [y])[0] if isinstance(x.op, View) else y
    return ops.log(x)


def _uncast(x: Value) -> Value:
    """What lies behind a conversion between float16 and the float32 that it is summed in."""
    if x.node and isinstance(x.op, Cast):
        (source,) = x.node.inputs
        if {x.dtype, source.dtype} == {"float16", "float32"}:
            return _uncast(base_of(source)) if x.dtype == "float32" else source
    return x


def _log_of_sum(powers: Value, axes: Sequence[int]) -> Value:
    """Sums a power of 1 apart from the others, which it would swallow. Keeps the axes."""
    is_one = ops.equal(powers, 1)
    ones = ops.sum_of(ops.cast(is_one, powers.dtype), axes, keep=True)
    others = ops.sum_of(ops.where(is_one, 0, powers), axes, keep=True)
    return ops.where(ones > 0, ops.apply("log1p", ones - 1 + others), ops.log(others))


def _softmax(x: Value, axis: int) -> Value:
    """Rounds float16 after each step, as the standard does, but a sum too large for it is kept."""
    if x.dtype != "float16":
        return ops.softmax(x, axis)
    powers = ops.widened(ops.exp(x - ops.max_of(x, axis, keep=True)))
    total = ops.sum_of(powers, axis, keep=True)
    total = ops.where(total < 65504, ops.widened(ops.cast(total, x.dtype)), total)
    return ops.cast(powers / total, x.dtype)


@ops.in_float32
def _log_softmax(x: Value, axis: int) -> Value:
    rows = ops.move_axis(x, axis, -1)
    shifted = rows - ops.max_of(rows, -1, keep=True)
    return ops.move_axis(shifted - _log_of_sum(ops.exp(shifted), [-1]), -1, axis)


def _hardmax(x: Value, axis: int) -> Value:
    best = ops.arg_reduce("max", x, axis, keep=True)
    return ops.cast(ops.equal(best, ops.positions(x.shape, axis)), x.dtype)


for _name, _reducer in _REDUCERS.items():
    converts(f"Reduce{_name}")(_reduction(_reducer))
converts("ArgMax")(_arg_reduction("max"))
converts("ArgMin")(_arg_reduction("min"))
converts("CumSum")(_running("sum"))
converts("CumProd")(_running("prod"))
_register_row_function("Softmax", _softmax)
_register_row_function("LogSoftmax", _log_softmax)
_register_row_function("Hardmax", _hardmax)
