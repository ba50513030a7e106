"""Logarithms, powers, and the circular and hyperbolic functions of float32, in vectors.

Each reduces its argument to a short range, and evaluates a minimax polynomial there. No step needs
`fma` to be fused. docs/accuracy.md states the errors, and tests/test_accuracy.py measures them.
float64 goes to the C library, a lane at a time, and a GPU calls its own library.
"""

import math
from collections.abc import Callable

from .scalar import absolute, clamp, exp_reduced, libm, polynomial
from .terms import Term

# Ascending coefficients.
# log(1 + f) = f + f^2 P(f), for 1 + f between sqrt(1/2) and sqrt(2).
_LOG = (
    *(-0.499999883, 0.333333255, -0.250015848, 0.200019846, -0.166090567),
    *(0.141816349, -0.132429811, 0.12905503, -0.0762306078),
)
# log2((1 + s) / (1 - s)) = s P(s^2) on the same range, to 5e-12.
_LOG2 = (2.88539008179015, 0.961796673276303, 0.577083596056036, 0.41167211783, 0.34074029117)
# 2^f for |f| <= 1/2, to 2e-9.
_EXP2 = (1.0, 0.693147202878, 0.240226479214, 0.0555033242, 0.009618436, 0.0013398894, 0.0001535387)
# expm1(r) = r + r^2 P(r), for |r| <= ln(2) / 2.
_EXPM1 = (0.499999982, 0.16666543, 0.041667196, 0.00836660673, 0.00138830967)
# sin(r) and atan(r) are r + r^3 P(r^2), for |r| up to pi / 2 and 1.
_SIN = (-0.166666596, 0.00833306624, -0.000198096027, 2.60578025e-06)
_ATAN = (
    *(-0.333331527, 0.199937725, -0.142110524, 0.106659931),
    *(-0.0755218928, 0.0432115632, -0.0163677439, 0.00292064605),
)
# The first part of each is so short that its product with a whole number is exact.
_PI = 3.1415926218032837, 3.178650954705639e-08
_LN2 = 0.693359375, -2.12194440e-4

_SQRT_HALF_BITS = 0x3F3504F3
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest whole number in a float64's low bits.
_LONGEST_QUOTIENT = 2.0**26  # Up to here, a remainder can be taken in float64.

ELEMENTARY: dict[str, Callable[..., Term]] = {}


def _elementary(function: Callable[..., Term]) -> Callable[..., Term]:
    """Registers the float32 form of the C function of that name."""

    def element(x: Term, *others: Term) -> Term:
        is_ours = x.dtype == "float32" and not x.scope.is_device
        return (function if is_ours else libm(function.__name__))(x, *others)

    ELEMENTARY[function.__name__] = element
    return function


@_elementary
def log(x: Term) -> Term:
    fraction, exponent = _split(x)
    return _log_at_edges(x, _log(fraction - 1, exponent))


@_elementary
def log1p(x: Term) -> Term:
    # With 1 + x = 2^n (1 + f), f is x / 2^n + (1 / 2^n - 1), which does not round x away.
    whole = x + 1
    n = (whole.view("int32") - _SQRT_HALF_BITS) >> 23
    scale = ((n.like(129) - n) << 23).view("float32")  # 4 / 2^n, which is never denormal.
    f = (x * scale).fma(0.25, scale.fma(0.25, -1.0))
    return _with_sign(_log_at_edges(whole, _log(f, n.to("float32"))), x)


@_elementary
def log2(x: Term) -> Term:
    return _log_at_edges(x, _wide_log2(x).to("float32"))


@_elementary
def log10(x: Term) -> Term:
    return _log_at_edges(x, (_wide_log2(x) * math.log10(2)).to("float32"))


@_elementary
def pow(x: Term, y: Term) -> Term:
    """In float64, so that a power that float32 can hold comes out exactly."""
    size = absolute(x)
    logarithm = _wide_log2(size) + _log_at_edges(size, size.like(0)).to("float64")
    t = clamp(logarithm * y.to("float64"), -200.0, 200.0)
    shifted = t + (_ROUNDER + 1023)
    scale = (shifted.view("uint64") << 52).view("float64")
    result = (polynomial(t - (shifted - (_ROUNDER + 1023)), _EXP2) * scale).to("float32")
    is_whole, half = y.intrinsic("floor").equals(y), y * 0.5
    result = (is_whole & (half.intrinsic("floor") < half)).pick(_with_sign(result, x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).pick(math.nan, result)
    is_one = y.equals(0) | x.equals(1) | (size.equals(1) & absolute(y).equals(math.inf))
    return is_one.pick(1.0, result)


@_elementary
def fmod(x: Term, y: Term) -> Term:
    a, b = x.to("float64"), y.to("float64")
    rest = (-(a / b).intrinsic("trunc")).fma(b, a).to("float32")
    is_usual = (absolute(x) < absolute(y) * _LONGEST_QUOTIENT) & (absolute(y) < math.inf)
    return _rarely(~is_usual, _with_sign(rest, x), lambda: libm("fmod")(x, y))


@_elementary
def expm1(x: Term) -> Term:
    return (absolute(x) < 2.0**-25).pick(x, _half_expm1(x) * 2)


@_elementary
def sinh(x: Term) -> Term:
    half = _half_expm1(absolute(x))
    bounded = (half > 1e30).pick(1e30, half)
    size = (bounded / (bounded + 0.5)).fma(0.5, half)
    return (absolute(x) < 2.0**-12).pick(x, _with_sign(size, x))


@_elementary
def cosh(x: Term) -> Term:
    half = _half_expm1(absolute(x)) + 0.5
    return half + half.like(0.25) / half


@_elementary
def asinh(x: Term) -> Term:
    size = absolute(x)
    usual = size + size * size / (size.fma(size, 1.0).intrinsic("sqrt") + 1)
    return _with_sign(_log1p_or_twice(usual, size), x)


@_elementary
def acosh(x: Term) -> Term:
    t = x - 1
    return (t < 0).pick(math.nan, _log1p_or_twice(t + t.fma(t, t + t).intrinsic("sqrt"), x))


@_elementary
def atanh(x: Term) -> Term:
    size = absolute(x)
    return _with_sign(log1p((size + size) / (size.like(1) - size)) * 0.5, x)


@_elementary
def sin(x: Term) -> Term:
    return _periodic("sin", x, x.equals(0).pick(x, _sine(x, 0.0)))


@_elementary
def cos(x: Term) -> Term:
    return _periodic("cos", x, _sine(x, 0.5))


@_elementary
def tan(x: Term) -> Term:
    return _periodic("tan", x, x.equals(0).pick(x, _sine(x, 0.0) / _sine(x, 0.5)))


@_elementary
def atan2(y: Term, x: Term) -> Term:
    rise, run = absolute(y), absolute(x)
    is_steep = rise > run
    ratio = is_steep.pick(run, rise) / is_steep.pick(rise, run)
    # 0 / 0 and inf / inf.
    ratio = rise.equals(run).pick(rise.equals(0).pick(0.0, rise.like(1)), ratio)
    angle = _odd(ratio, _ATAN)
    angle = is_steep.pick(angle.like(math.pi / 2) - angle, angle)
    return _with_sign((x.view("int32") < 0).pick(angle.like(math.pi) - angle, angle), y)


@_elementary
def atan(x: Term) -> Term:
    return atan2(x, x.like(1))


@_elementary
def asin(x: Term) -> Term:
    return atan2(x, _other_side(x))


@_elementary
def acos(x: Term) -> Term:
    return atan2(_other_side(x), x)


def _other_side(x: Term) -> Term:
    return ((x.like(1) - x) * (x + 1)).intrinsic("sqrt")


def _with_sign(x: Term, sign: Term) -> Term:
    return x.intrinsic("copysign", sign)


def _odd(r: Term, coefficients: tuple[float, ...]) -> Term:
    square = r * r
    return (r * square).fma(polynomial(square, coefficients), r)


def _split(x: Term) -> tuple[Term, Term]:
    """A positive x as m * 2^n, with m between sqrt(1/2) and sqrt(2)."""
    is_denormal = x < 2.0**-126
    # Multiplying only what is denormal lets LLVM use one masked instruction.
    offset = is_denormal.pick(x * 2.0**23, x).view("int32") - _SQRT_HALF_BITS
    n = (offset >> 23).to("float32")
    return ((offset & 0x7FFFFF) + _SQRT_HALF_BITS).view("float32"), is_denormal.pick(n - 23, n)


def _log(f: Term, n: Term) -> Term:
    """log((1 + f) * 2^n), with the small terms added first."""
    return n.fma(_LN2[0], (f * f).fma(polynomial(f, _LOG), n * _LN2[1]) + f)


def _wide_log2(x: Term) -> Term:
    fraction, exponent = (part.to("float64") for part in _split(x))
    s = (fraction - 1) / (fraction + 1)
    return s.fma(polynomial(s * s, _LOG2), exponent)


def _log_at_edges(x: Term, usual: Term) -> Term:
    """A logarithm of `x`, given what it is for positive, finite ones."""
    low = x.equals(0).pick(-math.inf, x.like(math.nan))
    return (x > 0).pick((x < math.inf).pick(usual, x), low)


def _log1p_or_twice(usual: Term, x: Term) -> Term:
    """log1p(usual), or log(2x) where the squares in `usual` might overflow."""
    is_large = x > 2.0**28
    return log1p(is_large.pick(x, usual)) + is_large.pick(math.log(2), x.like(0))


def _half_expm1(x: Term) -> Term:
    """It is finite as long as sinh is. With x = r + n ln 2, expm1(x) = 2^n expm1(r) + 2^n - 1."""
    r, biased = exp_reduced(clamp(x, -20.0, 89.5))
    quarter = ((biased - 2).view("uint32") << 23).view("float32")
    return quarter.fma((r * r).fma(polynomial(r, _EXPM1), r), quarter - 0.25) * 2


def _sine(x: Term, phase: float) -> Term:
    """sin(x + phase * pi). The nearest multiple of pi is taken away in float64."""
    wide = x.to("float64")
    shifted = wide.fma(1 / math.pi, phase) + _ROUNDER if phase else wide.fma(1 / math.pi, _ROUNDER)
    turns = shifted - _ROUNDER - phase if phase else shifted - _ROUNDER
    r = turns.fma(-_PI[1], turns.fma(-_PI[0], wide)).to("float32")
    sign = shifted.view("uint64").to("uint32") << 31
    return clamp((_odd(r, _SIN).view("uint32") ^ sign).view("float32"), -1.0, 1.0)


def _periodic(name: str, x: Term, usual: Term) -> Term:
    return _rarely(absolute(x) > _LONGEST_QUOTIENT, usual, lambda: libm(name)(x))


def _rarely(condition: Term, usual: Term, otherwise: Callable[[], Term]) -> Term:
    """`otherwise()` in the lanes where the condition holds. It is computed only if some do."""
    usual = usual.scope.keep(usual)
    return usual.scope.choose(
        condition.in_any_lane(), lambda: condition.pick(otherwise(), usual), lambda: usual
    )
