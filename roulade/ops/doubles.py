"""The exponential of float64, and the functions that are built on it, in vectors.

They keep to floats where they can, since most CPUs have few instructions for vectors of int64. No
step needs `fma` to be fused. Their float32 forms are in `scalar`.
"""

from .scalar import absolute, clamp, polynomial
from .terms import Term

ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest whole number in the low bits.
LN2 = 0.6931471806019545, -4.2009150726810846e-11  # The first part has 32 bits.

# Ascending coefficients.
# expm1(r) = r + r^2 P(r), for |r| <= ln(2) / 2.
_EXPM1 = (
    *(0.5, 0.1666666666666667, 0.04166666666666667, 0.00833333333332612, 0.0013888888888883737),
    *(0.00019841269874873975, 2.480158732558584e-05, 2.755725533255441e-06),
    *(2.7557273594799413e-07, 2.510524515390137e-08, 2.0914707069612355e-09),
)
# erf(x) = x + x P(x^2), for |x| <= 1.
_ERF = (
    *(0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777),
    *(0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707),
    *(-1.492473690741966e-05, 1.6447424703317362e-06, -1.6208483801871705e-07),
    *(1.3720064546777686e-08, -7.795898827002142e-10),
)
# erfc(x) = exp(-x^2) P((x - 4) / (x + 4)) / (x + 4), from 1/2 to where it is 0.
_ERFC = (
    *(1.095995661000491, -0.976548729080882, 0.773208702265237, -0.5408538313132365),
    *(0.330851587878028, -0.1740109372398942, 0.07638151490877701, -0.02637005334076514),
    *(0.006112055664320777, -0.00028095886379903847, -0.00045505276318614016),
    *(0.00017681282304329098, -3.6347290119307664e-06, -1.8860952179520688e-05),
    *(4.692868063118488e-06, 1.4244411011604822e-06, -8.428196352237357e-07),
    *(-7.598036220698728e-08, 1.1968928061689266e-07, 1.2676250372663289e-09),
    -1.22193051681457e-08,
)


def exp(x: Term) -> Term:
    # Masked scores are common, and multiplying down to 0 takes a hundred cycles.
    vanishes = x < -746.0
    r, n = _reduced(vanishes.pick(0.0, (x > 710.0).pick(710.0, x)))
    return vanishes.pick(0.0, _scaled(_small_expm1(r) + 1, n))


def half_expm1(x: Term) -> Term:
    """It is finite as long as sinh is. With x = r + n ln 2, expm1(x) = 2^n expm1(r) + 2^n - 1."""
    r, n = _reduced(clamp(x, -40.0, 710.7))
    quarter = _two_to(n, -2)
    return quarter.fma(_small_expm1(r), quarter - 0.25) * 2


def tanh(x: Term) -> Term:
    size = absolute(x)
    half = half_expm1((size > 20.0).pick(20.0, size) * 2)
    return (size < 2.0**-27).pick(x, (half / (half + 1)).intrinsic("copysign", x))


def sigmoid(x: Term) -> Term:
    return x.like(1) / (exp(-x) + 1)


def erf(x: Term) -> Term:
    size = absolute(x)
    far = x.like(1) - _far_erfc((size > 6.0).pick(6.0, size))
    return (size < 1).pick(_near_erf(x), far.intrinsic("copysign", x))


def erfc(x: Term) -> Term:
    size = absolute(x)
    vanishes = size > 27.3
    tail = vanishes.pick(0.0, _far_erfc(vanishes.pick(1.0, size)))
    return (size < 0.5).pick(x.like(1) - _near_erf(x), (x < 0).pick(x.like(2) - tail, tail))


def _near_erf(x: Term) -> Term:
    return x.fma(polynomial(x * x, _ERF), x)


def _far_erfc(x: Term) -> Term:
    """Rounding x^2 would cost hundreds of ulps. The square of its leading 26 bits is exact."""
    high = (x.view("int64") & -(1 << 27)).view("float64")
    r, n = _reduced(-(high * high))
    power, inverse = _small_expm1((high - x).fma(high + x, r)), x.like(1) / (x + 4)
    factor = polynomial((x - 4) * inverse, _ERFC) * inverse
    return _scaled(factor.fma(power, factor), n)


def _reduced(x: Term) -> tuple[Term, Term]:
    """x as r + n ln 2."""
    n = x.fma(1.4426950408889634, ROUNDER) - ROUNDER
    return n.fma(-LN2[1], n.fma(-LN2[0], x)), n


def _small_expm1(r: Term) -> Term:
    return (r * r).fma(polynomial(r, _EXPM1), r)


def _two_to(n: Term, more: int = 0) -> Term:
    return ((n + (ROUNDER + 1023 + more)).view("uint64") << 52).view("float64")


def _scaled(x: Term, n: Term) -> Term:
    """x * 2^n, in two halves, so that results near overflow and denormal ones are right."""
    half = n.fma(0.5, ROUNDER) - ROUNDER
    return x * _two_to(half) * _two_to(n - half)
