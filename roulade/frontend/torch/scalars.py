"""The Python numbers of an exported graph: sizes, what is computed from them, and `.item()`.

Arithmetic on sizes stays symbolic wherever that is exact, so that shapes follow from the inputs'
shapes. Anything else is computed by the program, and becomes a size only if it is used as one.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ... import ops
from ...ir import Expr, Size, Value
from ...ir import sizes as sz
from ...ops.flow import require_true


@dataclass(frozen=True)
class Truth:
    """A condition on sizes: `guard >= 0`."""

    guard: Size


@dataclass(frozen=True)
class Ratio:
    """A float that is a size over a positive size."""

    top: Size
    bottom: Size


@dataclass
class Number:
    """A number that the program computes: a scalar of bool, int64 or float64."""

    value: Value
    signed: bool = True
    derive: Callable[[], Size] | None = None  # Gives it as a size, from the sizes it is made of.
    size: Size | None = None


Scalar: TypeAlias = int | float | Expr | Truth | Ratio | Number
Operand: TypeAlias = Value | Scalar

_GUARDS: dict[str, Callable[[Size], Size]] = {
    "ge": lambda gap: gap,
    "gt": lambda gap: gap - 1,
    "le": lambda gap: -gap,
    "lt": lambda gap: -gap - 1,
    "eq": lambda gap: sz.minimum(gap, -gap),
    "ne": lambda gap: sz.maximum(gap, -gap) - 1,
}
_ON_SIZES: dict[str, Callable[..., Size]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pos")},
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda a: a),
    "max": sz.maximum,
    "min": sz.minimum,
    "abs": lambda a: sz.maximum(a, -a),
}
_ROUNDINGS: dict[str, Callable[[Size, Size], Size]] = {
    "floor": operator.floordiv,
    "ceil": sz.ceildiv,
    "trunc": lambda a, b: sz.maximum(a, 0) // b - sz.maximum(-a, 0) // b,
}
_ON_VALUES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "truediv")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "and_", "or_", "xor")},
    "pos": lambda a: a,
    "float": lambda a: a,
    "eq": ops.equal,
    "ne": lambda a, b: ~ops.equal(a, b),
    "not_": lambda a: ops.equal(a, 0),
    "floordiv": ops.floor_divide,
    "mod": ops.remainder,
    "pow": ops.power,
    "max": ops.maximum,
    "min": ops.minimum,
    "abs": ops.absolute,
    "ite": lambda test, a, b: ops.where(ops.cast(test, "bool"), a, b),
}
REAL_FUNCTIONS = (
    "sqrt",
    "log2",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "asin",
    "acos",
    "atan",
)
FUNCTIONS = (*_ON_VALUES, *_ROUNDINGS, "round", *REAL_FUNCTIONS)


def calculate(function: str, *operands: Scalar) -> Scalar:
    """One of `FUNCTIONS`, by Python's rules."""
    exact = _symbolic(function, *operands)
    if exact is not None:
        return exact
    result = Number(_computed(function, operands))
    if function in _ON_SIZES and all(dtype_of(x) == "int64" for x in operands):
        result.derive = lambda: _ON_SIZES[function](*map(as_size, operands))
    return result


def dtype_of(x: Operand) -> str:
    if isinstance(x, Value | Number):
        return x.dtype if isinstance(x, Value) else x.value.dtype
    if isinstance(x, bool | Truth):
        return "bool"
    return "float64" if isinstance(x, float | Ratio) else "int64"


def as_tensor(x: Operand, dtype: str | None = None) -> Value:
    """A tensor or any kind of number, as a tensor."""
    if isinstance(x, Truth):
        x = ops.as_value(x.guard, "int64") >= 0
    elif isinstance(x, Ratio):
        x = ops.as_value(x.top, "float64") / x.bottom
    elif isinstance(x, Number):
        x = x.value
    elif not isinstance(x, Value):
        x = ops.as_value(x, dtype_of(x))
    return ops.cast(x, dtype or x.dtype)


def as_size(x: Scalar) -> Size:
    """An integer as a size. One that the program computes is measured at run time."""
    if isinstance(x, Truth):
        return sz.minimum(sz.maximum(x.guard + 1, 0), 1)
    if not isinstance(x, Number):
        assert isinstance(x, int | Expr)
        return x
    if x.size is None:
        value = ops.cast(x.value, "int64")
        if x.derive:
            x.size = x.derive()
        elif x.signed:
            x.size = ops.data_dim(ops.relu(value)) - ops.data_dim(ops.relu(-value))
        else:
            x.size = ops.data_dim(value)
    return x.size


def check(condition: Operand, message: str) -> None:
    """Ends the call with `message` unless `condition` holds."""
    if isinstance(condition, Truth | bool):
        ops.require(0, _guard(condition), message)
    else:
        require_true(as_tensor(condition), message)


def _symbolic(function: str, *operands: Any) -> Scalar | None:
    if all(isinstance(x, Truth | bool) for x in operands):
        guards = list(map(_guard, operands))
        if function in ("and_", "or_"):
            return Truth((sz.minimum if function == "and_" else sz.maximum)(*guards))
        if function == "not_":
            return Truth(-guards[0] - 1)
    if function == "ite" and isinstance(operands[0], Truth | bool):
        if all(dtype_of(x) == "int64" and isinstance(x, int | Expr) for x in operands[1:]):
            return operands[2] + as_size(operands[0]) * (operands[1] - operands[2])
        return None
    if all(isinstance(x, int | Expr) for x in operands):
        a, b = operands[0], operands[-1]
        if function in _ON_SIZES:
            return _ON_SIZES[function](*operands)
        if function in ("floordiv", "mod", "truediv") and not sz.at_most(b, -1):
            ops.require(1, b, f"the size {a} is divided by {b}, which must be positive")
            return Ratio(a, b) if function == "truediv" else getattr(operator, function)(a, b)
        if function in ("floordiv", "mod") and isinstance(b, int):
            return getattr(operator, function)(a, b)
        if function == "pow" and isinstance(b, int) and b >= 0:
            return sz.product([a] * b)
    ratios = [ratio for ratio in map(_ratio, operands) if ratio]
    return _on_ratios(function, ratios[0], ratios[-1]) if len(ratios) == len(operands) else None


def _on_ratios(function: str, a: Ratio, b: Ratio) -> Scalar | None:
    if function == "float":
        return a
    if function in _ROUNDINGS:
        return _ROUNDINGS[function](a.top, a.bottom)
    if function in _GUARDS:
        return Truth(_GUARDS[function](a.top * b.bottom - b.top * a.bottom))
    # Python rounds after each step, so only steps on exact floats can be done on fractions.
    if not all(isinstance(x.bottom, int) and x.bottom.bit_count() == 1 for x in (a, b)):
        return None
    if function in ("add", "sub"):
        top = getattr(operator, function)(a.top * b.bottom, b.top * a.bottom)
        return Ratio(top, a.bottom * b.bottom)
    if function == "mul":
        return Ratio(a.top * b.top, a.bottom * b.bottom)
    if function == "truediv" and sz.at_most(1, b.top):
        return Ratio(a.top * b.bottom, a.bottom * b.top)
    return None


def _computed(function: str, operands: tuple[Scalar, ...]) -> Value:
    dtypes = set(map(dtype_of, operands))
    if "float64" in dtypes or function in ("truediv", "float", *REAL_FUNCTIONS):
        dtype = "float64"
    else:
        logical = dtypes == {"bool"} and function in ("and_", "or_", "xor")
        dtype = "bool" if logical else "int64"
    values = [as_tensor(x, dtype) for x in operands]
    if function in _ON_VALUES:
        return _ON_VALUES[function](*values)
    if function in REAL_FUNCTIONS:
        return ops.apply(function, *values)
    return ops.cast(ops.apply(function, *values), "int64") if dtype == "float64" else values[0]


def _guard(condition: Truth | bool) -> Size:
    return condition.guard if isinstance(condition, Truth) else condition - 1


def _ratio(x: Scalar) -> Ratio | None:
    if isinstance(x, float):
        short = math.isfinite(x) and abs(x) < 2**20 and (x * 1024).is_integer()
        return Ratio(*x.as_integer_ratio()) if short else None
    return Ratio(x, 1) if isinstance(x, int | Expr) else x if isinstance(x, Ratio) else None
