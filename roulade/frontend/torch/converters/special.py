"""`torch.special`. Most are computed in float64, where plain series are exact enough."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from .... import ops
from ....ir import Size, Value
from ..registry import converts
from ..scalars import Operand, as_tensor

_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6  # Of 2, 4, and so on.
_FAR = 10  # From here on, the expansions in those numbers hold.
# erfinv(y) / y is smooth in w = -log(1 - y * y). These interpolate it at Chebyshev's points: in
# w - 2.5 up to w = 5, and in sqrt(w) - 3 up to the last float32 below 1.
_ERFINV_NEAR = (
    *(1.50140936, 0.246640279, -0.00417739288, -0.00125272639, 0.000218349386),
    *(-4.97241969e-06, -3.46398527e-06, 4.68131347e-07, 2.33359673e-08, -8.93192592e-09),
)
_ERFINV_FAR = (
    *(2.8329768, 1.00167505, 0.00944569745, -0.00763886613, 0.00568311856),
    *(-0.00358918537, 0.00149596777, -7.3407899e-05, -0.00031884785, 0.000127476386),
)


def _wide(*names: str) -> Callable[[Callable[[Value], Value]], Callable[[Value], Value]]:
    def register(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
        converts(*names)(lambda x, *, dtype: ops.cast(function(ops.cast(x, "float64")), dtype))
        return function

    return register


@_wide("digamma")
def digamma(x: Value) -> Value:
    """psi(x) = psi(x + 1) - 1 / x, and below 0 it is psi(1 - x) - pi / tan(pi x)."""
    near = ops.where(x < 0, 1 - x, x)
    far, fraction = near + _FAR, x - ops.apply("trunc", x)
    series = _series(1 / (far * far), [0, *(b / (2 * k + 2) for k, b in enumerate(_BERNOULLI))])
    y = ops.log(far) - 0.5 / far - series - sum((1 / (near + k) for k in range(1, _FAR)), 1 / near)
    mirrored = y - math.pi / ops.apply("tan", math.pi * fraction)
    return ops.where(x < 0, ops.where(ops.equal(fraction, 0), math.nan, mirrored), y)


@converts("polygamma")
def polygamma(n: int, x: Value, *, dtype: str) -> Value:
    wide = ops.cast(x, "float64")
    factor = (-1.0) ** (n + 1) * (math.factorial(n) if n <= 170 else math.inf)
    return ops.cast(zeta(n + 1, wide, dtype="float64") * factor if n else digamma(wide), dtype)


@converts("special_zeta", "special_zeta.self_scalar", "special_zeta.other_scalar")
def zeta(order: Operand, start: Operand, *, dtype: str) -> Value:
    """Adds terms until they are far from 0, and the rest by Euler and Maclaurin's formula."""
    s, q = as_tensor(order, "float64"), as_tensor(start, "float64")
    shape, is_pole = ops.broadcast_shapes(s.shape, q.shape), (q <= 0) & ops.equal(ops.floor(q), q)

    def step(_: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        total, at = carried
        goes_on = ops.cast(at < _FAR, "float64")
        total = total + ops.where(at < _FAR, ops.power(at, -s), 0)
        return ops.max_of(at + 1 < _FAR), [total, at + goes_on], []

    first = [ops.full(shape, 0, "float64"), ops.where(is_pole, _FAR, q)]
    (total, far), _ = ops.while_loop(step, ops.constant(True), first)
    rest, term = far / (s - 1) + 0.5, s / far
    for k, number in enumerate(_BERNOULLI):
        rest = rest + term * (number / math.factorial(2 * k + 2))
        term = term * (s + 2 * k + 1) * (s + 2 * k + 2) / (far * far)
    weight = ops.power(far, -s)
    y = total + ops.where(ops.equal(weight, 0), 0, weight * rest)
    y = ops.where(s < 1, math.nan, ops.where(is_pole | ops.equal(s, 1), math.inf, y))
    return ops.cast(y, dtype)


@_wide("special_erfcx")
def erfcx(x: Value) -> Value:
    terms = accumulate(range(1, 14, 2), lambda term, k: term * -k / 2, initial=1.0)
    far = _series(1 / (x * x), list(terms)) / (x * math.sqrt(math.pi))
    return ops.where(x > 25, far, ops.exp(x * x) * ops.apply("erfc", x))


@_wide("special_log_ndtr")
def log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    upper = ops.apply("log1p", ops.apply("erfc", t) * -0.5)
    return ops.where(x < -1, ops.log(erfcx(-t) / 2) - t * t, upper)


@converts("erfinv")
def erfinv(y: Value, *, dtype: str) -> Value:
    wide = ops.widened(ops.cast(y, dtype))
    if dtype == "float64":
        return _erfinv(wide, 1 - ops.absolute(wide))
    w = -ops.log((1 - wide) * (1 + wide))
    near, far = _series(w - 2.5, _ERFINV_NEAR), _series(ops.sqrt(w) - 3, _ERFINV_FAR)
    return ops.cast(wide * ops.where(w < 5, near, ops.where(w > 20, w, far)), dtype)


@_wide("special_ndtri")
def ndtri(p: Value) -> Value:
    return _erfinv(2 * p - 1, 2 * ops.minimum(p, 1 - p)) * math.sqrt(2)


def _erfinv(y: Value, tail: Value) -> Value:
    """Newton's method, on erf near 0 and on log(erfc) further out. `tail` is 1 - |y|."""
    size, is_near = ops.absolute(y), tail > 0.5
    x = ops.where(is_near, size, ops.sqrt(-ops.log(tail)) * 0.9)
    for _ in range(6):
        rest = ops.apply("erfc", x)
        miss = ops.where(is_near, size - ops.erf(x), rest * ops.log(rest / tail))
        x = x + miss * ops.exp(x * x) * (math.sqrt(math.pi) / 2)
    return ops.apply("copysign", ops.where(ops.equal(tail, 0), math.inf, x), y)


def _bessel_i(order: int, is_scaled: bool) -> Callable[[Value], Value]:
    """The power series up to 20, and the asymptotic one beyond."""
    near = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    ratios = (((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, 20))
    far = list(accumulate(ratios, lambda term, ratio: term * ratio, initial=1.0))

    def function(x: Value) -> Value:
        size = ops.absolute(x)
        small = _series(x * x / 4, near) * (size / 2 if order else 1)
        large = _series(1 / size, far) / ops.sqrt(2 * math.pi * size)
        pair = (small * ops.exp(-size), large) if is_scaled else (small, large * ops.exp(size))
        y = ops.where(size < 20, *pair)
        return ops.apply("copysign", y, x) if order else y

    return function


_wide("i0", "special_modified_bessel_i0")(_bessel_i(0, False))
_wide("special_i1", "special_modified_bessel_i1")(_bessel_i(1, False))
_wide("special_i0e")(_bessel_i(0, True))
_wide("special_i1e")(_bessel_i(1, True))


def _polynomials(
    name: str,
    first: Callable[[Value], Value],
    following: Callable[[Value, Value, Value, Value], Value],
    is_shifted: bool = False,
) -> None:
    """`following(k, x, p, q)` is the one of degree k + 1, from those of k and of k - 1."""

    @converts(*(f"special_{name}{overload}" for overload in ("", ".x_scalar", ".n_scalar")))
    def convert(at: Operand, degree: Operand, *, dtype: str) -> Value:
        x, n = as_tensor(at, "float64"), as_tensor(degree, "int64")
        x = ops.broadcast_to(2 * x - 1 if is_shifted else x, ops.broadcast_shapes(x.shape, n.shape))

        def step(trip: Size, carried: list[Value]) -> tuple[list[Value], list[Value]]:
            after = following(ops.as_value(trip + 1, "float64"), x, *carried)
            return [ops.where(n > trip + 1, after, carried[0]), carried[0]], []

        trips = ops.data_dim(ops.maximum(ops.max_of(n), 1) - 1)
        (y, _), _ = ops.for_loop(step, [first(x), ops.full(x.shape, 1, "float64")], trips)
        return ops.cast(ops.where(n > 0, y, ops.cast(ops.equal(n, 0), "float64")), dtype)


_polynomials("hermite_polynomial_h", lambda x: 2 * x, lambda k, x, p, q: 2 * (x * p - k * q))
_polynomials("hermite_polynomial_he", lambda x: x, lambda k, x, p, q: x * p - k * q)
_polynomials(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
)
_polynomials(
    "legendre_polynomial_p", lambda x: x, lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
)
_CHEBYSHEV: dict[str, Callable[[Value], Value]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
for _kind, _first in _CHEBYSHEV.items():
    for _prefix in "", "shifted_":
        _name = f"{_prefix}chebyshev_polynomial_{_kind}"
        _polynomials(_name, _first, lambda k, x, p, q: 2 * x * p - q, bool(_prefix))


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    """Ascending."""
    total = ops.as_value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
