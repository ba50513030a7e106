"""Functions of scalars that take more than one instruction.

The float32 `exp`, `tanh`, `erf` and `erfc` are fits with relative errors below 5e-7. Every
function passes NaN on, so each clamp is a select whose condition is false for NaN.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from roulade_runtime.faults import Fault

from .terms import Term, bits, is_float, is_signed, literal

# Ascending coefficients. The last two are x * P(x^2) / Q(x^2) up to a limit, and +-1 beyond it.
_EXP = (1.0, 1.0, 0.500000001, 0.166665769, 0.0416664648, 0.00836319204, 0.00139336652)
_TANH = (
    9.0,
    (0.999999979, 0.133810246, 0.00349558686, 2.06090618e-05, 1.3354634e-08),
    (1.0, 0.467143402, 0.0258769774, 0.000328563276, 7.77654685e-07),
)
_ERF = (
    3.9,
    (1.12837915, 0.189665804, 0.0526679594, 0.00373830639, 0.000285061983, 2.06648919e-06),
    (1.0, 0.501419724, 0.113818547, 0.0149141959, 0.00115736789, 3.82701767e-05),
)
# erfc(x) = t * P(t) * exp(-x^2) for x >= 0, with t = 1 / (1 + x / 2).
_ERFC = (
    *(0.282082131, 0.282458017, 0.242447569, 0.205491744, -0.0337214999),
    *(0.288999573, -0.497266081, 0.289662658, -0.0601541615),
)


def libm(name: str) -> Callable[..., Term]:
    def call(x: Term, *others: Term) -> Term:
        return x.scope.call(name + "f" * (x.dtype == "float32"), x.dtype, x, *others)

    return call


def fail(like: Term, fault: Fault, value: Term, limit: Term) -> Term:
    """Records a fault, which ends the call once the kernel returns. Yields 0 to go on with."""
    code = literal(like.scope, fault, "int64")
    return like.scope.call("roulade_fail", "int64", code, value, limit).to(like.dtype)


def is_nan(x: Term) -> Term:
    return ~x.equals(x)


def maximum(a: Term, b: Term) -> Term:
    if a.dtype == "bool":
        return a | b
    larger = (a > b).pick(a, b)
    return is_nan(a).pick(a, larger) if is_float(a.dtype) else larger


def minimum(a: Term, b: Term) -> Term:
    if a.dtype == "bool":
        return a & b
    smaller = (a < b).pick(a, b)
    return is_nan(a).pick(a, smaller) if is_float(a.dtype) else smaller


def absolute(x: Term) -> Term:
    return x.intrinsic("fabs") if is_float(x.dtype) else (x < 0).pick(-x, x)


def exp(x: Term, lift: Term | int = 0) -> Term:
    """In float32, times 2 to the power of an int32 `lift`, with no rounding in between."""
    if x.dtype != "float32":
        return libm("exp")(x)
    # Masked scores are common, and multiplying down to 0 takes a hundred cycles.
    vanishes = x < -104.0
    x = vanishes.pick(0.0, (x > 89.0).pick(89.0, x))
    fraction, biased = _exp_parts(x)
    # 2^n is applied in two halves, so that results near overflow and denormal ones are right.
    power = biased + lift - (0x4B400000 + 127)
    half = power >> 1
    first, second = (((e + 127) << 23).view("float32") for e in (half, power - half))
    return vanishes.pick(0.0, fraction * first * second)


def _exp_parts(x: Term) -> tuple[Term, Term]:
    """exp(x) as f * 2^n. Gives f, and an integer whose low bits are n + 127."""
    rest, biased = exp_reduced(x)
    return polynomial(rest, _EXP), biased


def exp_reduced(x: Term) -> tuple[Term, Term]:
    """x as r + n ln 2. Gives r, and an integer whose low bits are n + 127."""
    # Adding 1.5 * 2^23 leaves round(x / ln 2) in the low bits, with no conversion to an integer.
    shifted = x.fma(1.442695041, 12582912.0 + 127)
    n = shifted - (12582912.0 + 127)
    return n.fma(2.12194440e-4, n.fma(-0.693359375, x)), shifted.view("int32")


def tanh(x: Term) -> Term:
    return _saturating(x, *_TANH) if x.dtype == "float32" else libm("tanh")(x)


def erf(x: Term) -> Term:
    return _saturating(x, *_ERF) if x.dtype == "float32" else libm("erf")(x)


def erfc(x: Term) -> Term:
    if x.dtype != "float32":
        return libm("erfc")(x)
    # Beyond 9.1 the result is about to be denormal. Taking it for 0 halves the cost of `exp`.
    vanishes = absolute(x) > 9.1
    size = vanishes.pick(0.0, absolute(x))
    t = x.like(1) / size.fma(0.5, 1.0)
    fraction, biased = _exp_parts(-(size * size))
    power = (biased.view("uint32") << 23).view("float32")
    tail = vanishes.pick(0.0, t * polynomial(t, _ERFC) * fraction * power)
    return (x < 0).pick(x.like(2) - tail, tail)


def sigmoid(x: Term) -> Term:
    # Beyond -87 the result is denormal, and dividing to get there takes a hundred cycles.
    if x.dtype == "float32":
        fraction, biased = _exp_parts(clamp(-x, -87.0, 87.0))
        power = (biased.view("uint32") << 23).view("float32")
        return (x < -87.0).pick(0.0, x.like(1) / fraction.fma(power, 1.0))
    return x.like(1) / (exp(-x) + 1)


def divide(a: Term, b: Term) -> Term:
    """Division that rounds integers towards zero, and never traps."""
    if is_float(a.dtype):
        return a / b
    if isinstance(b.expr, tirx.IntImm) and b.expr.value not in (0, -1):
        return a / b
    zero = literal(a.scope, 0, "int64")

    def quotient() -> Term:
        if not is_signed(a.dtype):
            return a / b
        flips = b.equals(-1)  # The lowest integer over -1 traps.
        return flips.pick(-a, a / flips.pick(1, b))

    return a.scope.choose(b.equals(0), lambda: fail(a, Fault.DIVISION, zero, zero), quotient)


def integer_remainder(a: Term, b: Term) -> Term:
    return a - divide(a, b) * b


def integer_power(a: Term, b: Term) -> Term:
    return a.scope.call("roulade_power", "int64", a.to("int64"), b.to("int64")).to(a.dtype)


def shift_left(a: Term, b: Term) -> Term:
    return _fits(b).pick(a << b, 0)


def shift_right(a: Term, b: Term) -> Term:
    return _fits(b).pick(a >> b, a >> (bits(a.dtype) - 1) if is_signed(a.dtype) else 0)


def cast(x: Term, dtype: str) -> Term:
    """A conversion with no undefined case. A float out of range gives what x86 gives."""
    if dtype == "bool":
        return x if x.dtype == "bool" else ~x.equals(0)
    if x.dtype == "bool":
        return x.pick(literal(x.scope, 1, dtype), 0)
    if not is_float(x.dtype) or is_float(dtype):
        return x.to(dtype)
    x = x.to("float32") if x.dtype == "float16" else x
    wide = "int64" if dtype in ("int64", "uint64", "uint32") else "int32"
    lowest = int(np.iinfo(wide).min)
    result = ((x >= lowest) & (x < -lowest)).pick(x.to(wide), lowest).to(dtype)
    if dtype == "uint64":
        return ((x >= 2**63) & (x < 2**64)).pick(x.to(dtype), result)
    return result


def _fits(shift: Term) -> Term:
    return (shift >= 0) & (shift < bits(shift.dtype))


def clamp(x: Term, low: float, high: float) -> Term:
    x = (x < low).pick(low, x)
    return (x > high).pick(high, x)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _saturating(x: Term, limit: float, p: Sequence[float], q: Sequence[float]) -> Term:
    square = x * x
    ratio = clamp(x * polynomial(square, p) / polynomial(square, q), -1.0, 1.0)
    return (x > limit).pick(1.0, (x < -limit).pick(-1.0, ratio))
