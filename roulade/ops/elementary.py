"""Logarithms, powers, and the circular and hyperbolic functions, in vectors.

Each reduces its argument to a short range, and evaluates a minimax polynomial there. No step needs
`fma` to be fused. docs/accuracy.md states the errors, and tests/test_accuracy.py measures them.
A GPU calls its own library.
"""

import math
from collections.abc import Callable
from itertools import zip_longest

from . import doubles, scalar
from .doubles import ROUNDER
from .precisions import PRECISIONS
from .scalar import absolute, clamp, exp_reduced, libm, polynomial
from .terms import Term, bits

# Ascending coefficients, for float32.
# log2((1 + s) / (1 - s)) = s P(s^2), for a ratio between sqrt(1/2) and sqrt(2), to 5e-12.
_LOG2 = (2.88539008179015, 0.961796673276303, 0.577083596056036, 0.41167211783, 0.34074029117)
# 2^f for |f| <= 1/2, to 2e-9.
_EXP2 = (1.0, 0.693147202878, 0.240226479214, 0.0555033242, 0.009618436, 0.0013398894, 0.0001535387)
# expm1(r) = r + r^2 P(r), for |r| <= ln(2) / 2.
_EXPM1 = (0.499999982, 0.16666543, 0.041667196, 0.00836660673, 0.00138830967)

_LONGEST_QUOTIENT = 2.0**26  # Up to here, a remainder of float32 can be taken in float64.

ELEMENTARY: dict[str, Callable[..., Term]] = {}


def _elementary(function: Callable[..., Term]) -> Callable[..., Term]:
    """Registers the CPU's form of the C function of that name."""

    def element(x: Term, *others: Term) -> Term:
        return (libm(function.__name__) if x.scope.is_device else function)(x, *others)

    ELEMENTARY[function.__name__] = element
    return function


def _exponential(name: str) -> Callable[[Term], Term]:
    """A GPU uses our float32 form too."""

    def element(x: Term) -> Term:
        is_double = x.dtype == "float64" and not x.scope.is_device
        form: Callable[[Term], Term] = getattr(doubles if is_double else scalar, name)
        return form(x)

    return element


ELEMENTARY |= {name: _exponential(name) for name in ("exp", "tanh", "sigmoid", "erf", "erfc")}


@_elementary
def log(x: Term) -> Term:
    return _logarithm(x, "e")


@_elementary
def log2(x: Term) -> Term:
    return _logarithm(x, "2")


@_elementary
def log10(x: Term) -> Term:
    return _logarithm(x, "10")


@_elementary
def log1p(x: Term) -> Term:
    # With 1 + x = 2^n (1 + f), f is x / 2^n + (1 / 2^n - 1), which does not round x away.
    own, whole = PRECISIONS[x.dtype], x + 1
    n = (whole.view(own.integer) - own.sqrt_half) >> own.fraction_bits
    # 4 / 2^n, which is never denormal.
    scale = ((n.like(own.bias + 2) - n) << own.fraction_bits).view(x.dtype)
    f = (x * scale).fma(0.25, scale.fma(0.25, -1.0))
    return _with_sign(_log_at_edges(whole, _log(f, n.to("int32").to(x.dtype))), x)


@_elementary
def lgamma(x: Term) -> Term:
    """Below 1 it is lgamma(x + 1) - log(x). The three ranges share a logarithm and a division."""
    own, is_small, is_large = PRECISIONS[x.dtype], x < 1, x > 3
    logarithm, y = log(x), is_small.pick(x + 1, x)
    t = is_large.pick(1.0, y - 1.75) / is_large.pick(x, y + 1.75)
    zeros = (x - 1) * is_small.pick(x, x - 2)
    near = zeros.fma(polynomial(t, own.near_lgamma), is_small.pick(-logarithm, 0.0))
    rest = t.fma(polynomial(t * t, own.stirling), (math.log(2 * math.pi) - 1) / 2)
    usual = is_large.pick((x - 0.5).fma(logarithm - 1, rest), near)
    # Near its zeros below -2, musl's float32 form is off by a thousand ulps.
    return _rarely(x <= 0, usual, lambda: libm("lgamma")(x.to("float64")).to(x.dtype))


@_elementary
def pow(x: Term, y: Term) -> Term:
    """In float64, so that a power that float32 can hold comes out exactly."""
    if x.dtype == "float64":
        return libm("pow")(x, y)
    size = absolute(x)
    logarithm = _wide_log2(size) + _log_at_edges(size, size.like(0)).to("float64")
    t = clamp(logarithm * y.to("float64"), -200.0, 200.0)
    shifted = t + (ROUNDER + 1023)
    scale = (shifted.view("uint64") << 52).view("float64")
    result = (polynomial(t - (shifted - (ROUNDER + 1023)), _EXP2) * scale).to("float32")
    is_whole, half = y.intrinsic("floor").equals(y), y * 0.5
    result = (is_whole & (half.intrinsic("floor") < half)).pick(_with_sign(result, x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).pick(math.nan, result)
    is_one = y.equals(0) | x.equals(1) | (size.equals(1) & absolute(y).equals(math.inf))
    return is_one.pick(1.0, result)


@_elementary
def fmod(x: Term, y: Term) -> Term:
    if x.dtype == "float64":
        return libm("fmod")(x, y)
    a, b = x.to("float64"), y.to("float64")
    rest = (-(a / b).intrinsic("trunc")).fma(b, a).to("float32")
    is_usual = (absolute(x) < absolute(y) * _LONGEST_QUOTIENT) & (absolute(y) < math.inf)
    return _rarely(~is_usual, _with_sign(rest, x), lambda: libm("fmod")(x, y))


@_elementary
def expm1(x: Term) -> Term:
    return (absolute(x) < _epsilon(x) / 4).pick(x, _half_expm1(x) * 2)


@_elementary
def sinh(x: Term) -> Term:
    half = _half_expm1(absolute(x))
    bounded = (half > 1e30).pick(1e30, half)
    size = (bounded / (bounded + 0.5)).fma(0.5, half)
    return (absolute(x) < math.sqrt(_epsilon(x) / 2)).pick(x, _with_sign(size, x))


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
    """A ratio of polynomials, which an odd number of quarter turns stands on its head."""
    r, sign = _reduced(x, 0.5, 0.0)
    above, below = _lambert(PRECISIONS[x.dtype].tan_depth)
    rise, run, is_odd = _odd(r, above[1:]), polynomial(r * r, below), sign < 0
    return _periodic(
        "tan", x, x.equals(0).pick(x, is_odd.pick(-run, rise) / is_odd.pick(rise, run))
    )


@_elementary
def atan2(y: Term, x: Term) -> Term:
    rise, run = absolute(y), absolute(x)
    is_steep = rise > run
    ratio = is_steep.pick(run, rise) / is_steep.pick(rise, run)
    # 0 / 0 and inf / inf.
    ratio = rise.equals(run).pick(rise.equals(0).pick(0.0, rise.like(1)), ratio)
    angle = _odd(ratio, PRECISIONS[x.dtype].atan)
    angle = is_steep.pick(angle.like(math.pi / 2) - angle, angle)
    return _with_sign(
        (x.view(PRECISIONS[x.dtype].integer) < 0).pick(angle.like(math.pi) - angle, angle), y
    )


@_elementary
def atan(x: Term) -> Term:
    return atan2(x, x.like(1))


@_elementary
def asin(x: Term) -> Term:
    return atan2(x, _other_side(x))


@_elementary
def acos(x: Term) -> Term:
    return atan2(_other_side(x), x)


def _epsilon(x: Term) -> float:
    return 2.0 ** -PRECISIONS[x.dtype].fraction_bits


def _other_side(x: Term) -> Term:
    return ((x.like(1) - x) * (x + 1)).intrinsic("sqrt")


def _with_sign(x: Term, sign: Term) -> Term:
    return x.intrinsic("copysign", sign)


def _odd(r: Term, coefficients: tuple[float, ...]) -> Term:
    square = r * r
    return (r * square).fma(polynomial(square, coefficients), r)


def _logarithm(x: Term, base: str) -> Term:
    fraction, exponent = _split(x)
    return _log_at_edges(x, _log(fraction - 1, exponent, base))


def _split(x: Term) -> tuple[Term, Term]:
    """A positive x as m * 2^n, with m between sqrt(1/2) and sqrt(2)."""
    own = PRECISIONS[x.dtype]
    shift, is_denormal = own.fraction_bits, x < 2.0 ** (1 - own.bias)
    # Multiplying only what is denormal lets LLVM use one masked instruction.
    offset = is_denormal.pick(x * 2.0**shift, x).view(own.integer) - own.sqrt_half
    n = (offset >> shift).to("int32").to(x.dtype)
    fraction = ((offset & (1 << shift) - 1) + own.sqrt_half).view(x.dtype)
    return fraction, is_denormal.pick(n - shift, n)


def _log(f: Term, n: Term, base: str = "e") -> Term:
    """The logarithm of (1 + f) * 2^n, with the small terms added first.

    Only the last sum rounds at the size of the result, so one that is a whole number is exact.
    """
    own = PRECISIONS[f.dtype]
    two, two_rest, e, e_rest = own.bases[base]
    if f.dtype == "float32":
        tail = f * f, polynomial(f, own.log)
    else:
        s = f / (f + 2)  # So 2s = f - sf.
        tail = s, (s * s).fma(polynomial(s * s, own.log), -f)
    if base == "e":
        return n.fma(two, tail[0].fma(tail[1], n * two_rest) + f)
    least = n.fma(two_rest, f * e_rest) if two_rest else f * e_rest
    return n.fma(two, f.fma(e, (tail[0] * tail[1]).fma(e, least)))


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
    return log1p(is_large.pick(x - 1, usual)) + is_large.pick(math.log(2), x.like(0))


def _half_expm1(x: Term) -> Term:
    """It is finite as long as sinh is. With x = r + n ln 2, expm1(x) = 2^n expm1(r) + 2^n - 1."""
    if x.dtype == "float64":
        return doubles.half_expm1(x)
    r, biased = exp_reduced(clamp(x, -20.0, 89.5))
    quarter = ((biased - 2).view("uint32") << 23).view("float32")
    return quarter.fma((r * r).fma(polynomial(r, _EXPM1), r), quarter - 0.25) * 2


def _reduced(x: Term, period: float, phase: float) -> tuple[Term, Term]:
    """x + phase * pi, less the nearest multiple of period * pi, which is taken away in float64.

    Also an integer that has its sign bit alone set if that multiple is odd, and is otherwise 0.
    """
    own, r, scale = PRECISIONS[x.dtype], x.to("float64"), 1 / (period * math.pi)
    shifted = r.fma(scale, phase) + ROUNDER if phase else r.fma(scale, ROUNDER)
    turns = shifted - ROUNDER - phase if phase else shifted - ROUNDER
    for part in own.pi:
        r = turns.fma(-part * period, r)
    count = shifted.view("uint64").to(f"u{own.integer}")
    return r.to(x.dtype), (count << bits(x.dtype) - 1).view(own.integer)


def _sine(x: Term, phase: float) -> Term:
    """sin(x + phase * pi)."""
    r, sign = _reduced(x, 1, phase)
    return clamp((_odd(r, PRECISIONS[x.dtype].sin).view(sign.dtype) ^ sign).view(x.dtype), -1, 1)


def _lambert(depth: int) -> tuple[tuple[float, ...], ...]:
    """P and Q of tan(r) = r P(r^2) / Q(r^2), from r / (1 - r^2 / (3 - r^2 / (5 - ...)))."""
    p, q = [1], [2 * depth - 1]
    for odd in range(2 * depth - 3, 0, -2):
        p, q = q, [odd * a - b for a, b in zip_longest(q, [0, *p], fillvalue=0)]
    return tuple(tuple(c / q[0] for c in side) for side in (p, q))


def _periodic(name: str, x: Term, usual: Term) -> Term:
    return _rarely(absolute(x) > PRECISIONS[x.dtype].longest_angle, usual, lambda: libm(name)(x))


def _rarely(condition: Term, usual: Term, otherwise: Callable[[], Term]) -> Term:
    """`otherwise()` in the lanes where the condition holds. It is computed only if some do."""
    usual = usual.scope.keep(usual)
    return usual.scope.choose(
        condition.in_any_lane(), lambda: condition.pick(otherwise(), usual), lambda: usual
    )
