"""Integer expressions for symbolic sizes and for indices.

A `Size` is a plain int wherever its value is known, and otherwise a polynomial over atoms: symbols,
quotients, remainders, minima and maxima. Polynomials are kept in one canonical form, so `==` means
"equal for all values". Every atom knows its range, which is what lets `(i * N + j) // N` become `i`
and a reshaped tensor be read with vector loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np

Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]

# A graph asks the same few questions about the same few shapes again and again.
remembered = lru_cache(maxsize=1 << 14)


class Canonical:
    """Something that is compared, hashed and ordered by a text that describes it in full."""

    key: str
    interval: Interval
    symbols: frozenset[Symbol]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Atom(Canonical):
    depth: int  # An atom's bounds are stated in atoms of smaller depth.


class Symbol(Atom):
    """An unknown in `low..high`, both included: a size given at run time, or a loop's index."""

    def __init__(self, name: str, low: Size = 1, high: Size | None = None) -> None:
        self.name, self.low, self.high = name, low, high
        self.key = f"{name!r}[{key(low)},{'' if high is None else key(high)}]"
        self.interval = interval(low)[0], math.inf if high is None else interval(high)[1]
        self.symbols = frozenset([self])
        self.depth = 1 + max(_depth(low), _depth(high or 0))

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def size(self) -> Expr:
        return Expr({(self,): 1})


class Binary(Atom):
    """`a // b` or `a % b` with Python's rounding and a positive `b`, or `min` or `max`."""

    def __init__(self, operator: str, a: Size, b: Size) -> None:
        self.operator, self.a, self.b = operator, a, b
        self.key = f"{operator}({key(a)},{key(b)})"
        self.symbols = symbols(a) | symbols(b)
        self.depth = 1 + max(_depth(a), _depth(b))
        (a_low, a_high), (b_low, b_high) = interval(a), interval(b)
        if operator == "//":
            ends = [_floor(x, max(y, 1)) for x in (a_low, a_high) for y in (b_low, b_high)]
            self.interval = min(ends), max(ends)
        elif operator == "%":
            self.interval = 0, b_high - 1
        else:
            pick = min if operator == "min" else max
            self.interval = pick(a_low, b_low), pick(a_high, b_high)

    def __repr__(self) -> str:
        if self.operator in ("min", "max"):
            return f"{self.operator}({self.a}, {self.b})"
        a, b = (f"({x})" if " " in str(x) or "*" in str(x) else x for x in (self.a, self.b))
        return f"({a}{self.operator}{b})"


class Expr(Canonical):
    """A polynomial that is not a constant. Build one from `Symbol.size`, with operators."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        texts = {monomial: "*".join(atom.key for atom in monomial) for monomial in terms}
        self.terms = {m: terms[m] for m in sorted(terms, key=lambda m: (-len(m), texts[m]))}
        self.key = "+".join(f"{factor}*{texts[m]}" for m, factor in self.terms.items())
        self.atoms = frozenset(atom for monomial in terms for atom in monomial)
        self.symbols = frozenset().union(*[atom.symbols for atom in self.atoms])

    @cached_property
    def interval(self) -> Interval:  # type: ignore[override]
        ranges = [reduce(_times, [(c, c), *(a.interval for a in m)]) for m, c in self.terms.items()]
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)

    def __repr__(self) -> str:
        parts = (
            "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in self.terms.items()
        )
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _sum(self, other) if other else self

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 1 else _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return divide(other, self)[1]


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size}


def key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def interval(size: Size) -> Interval:
    return size.interval if isinstance(size, Expr) else (size, size)


def symbols(*sizes: Size) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expr)))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def ceildiv(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _atom("min", *sorted((a, b), key=key))


def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _atom("max", *sorted((a, b), key=key))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is proven. False means that it may not hold, not that it never does."""
    return _nonnegative(b - a)


def fold(size: Size, leaf: Callable[[int | Symbol], Any], operators: Mapping[str, Any]) -> Any:
    """Rebuilds a size in another algebra, given functions for `+ * // % min max`."""

    def atom(x: Any) -> Any:
        if isinstance(x, Binary):
            return operators[x.operator](fold(x.a, leaf, operators), fold(x.b, leaf, operators))
        return leaf(x)

    products = (
        reduce(
            operators["*"], map(atom, monomial if factor == 1 and monomial else (*monomial, factor))
        )
        for monomial, factor in terms(size).items()
    )
    return reduce(operators["+"], products)


ALGEBRA: dict[str, Callable[[Any, Any], Any]] = {
    "+": lambda a, b: a + b,
    "*": lambda a, b: a * b,
    # A divisor is 0 only where a tensor is empty, and then the host program gives 0 too.
    "//": lambda a, b: 0 if isinstance(b, int) and not b else a // b,
    "%": lambda a, b: 0 if isinstance(b, int) and not b else a % b,
    "min": minimum,
    "max": maximum,
}


ON_ARRAYS = ALGEBRA | {"min": np.minimum, "max": np.maximum}  # For many values at once.


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size
    return fold(size, lambda x: x if isinstance(x, int) else values.get(x, x.size), ALGEBRA)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    if isinstance(size, int):
        return size
    return int(fold(size, lambda x: x if isinstance(x, int) else values[x], ALGEBRA))


@remembered
def stride(size: Size, symbol: Symbol) -> Size | None:
    """How much `size` grows when `symbol` grows by one, or None if that varies."""
    step: Size = 0
    for monomial, factor in terms(size).items():
        uses = [atom for atom in monomial if symbol in atom.symbols]
        if uses and uses != [symbol]:
            return None
        if uses:
            step += _polynomial([(tuple(atom for atom in monomial if atom != symbol), factor)])
    return step


@remembered
def recombine(size: Size) -> Size:
    """Cancels `a // b * b + a % b`, which a reshape followed by its inverse leaves behind."""
    if isinstance(size, int) or not any(_is(atom, "%") for atom in size.atoms):
        return size
    expanded = fold(
        size,
        lambda x: x if isinstance(x, int) else x.size,
        ALGEBRA | {"%": lambda a, b: a - a // b * b},
    )
    return min(size, expanded, key=lambda s: key(s).count("//(") + key(s).count("%("))


@remembered
def divide(a: Size, b: Size) -> tuple[Size, Size]:
    """`divmod`, with all that the ranges allow taken out of the division."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if isinstance(b, int) and b < 0:
        quotient, remainder = divide(-a, -b)
        return quotient, -remainder
    whole, rest = _long_division(a, b)
    if rest == 0 or (at_most(0, rest) and at_most(rest, b - 1)):
        return whole, rest
    if at_most(b, rest) and at_most(rest, 2 * b - 1):
        return whole + 1, rest - b
    # (f * u + v) // (f * g) is u // g if v stays below f.
    common = {math.gcd(c, *terms(b).values()) for m, c in terms(rest).items() if m}
    for factor in sorted(common - {1}, reverse=True):
        u, v = _long_division(rest, factor)
        if at_most(0, v) and at_most(v, factor - 1):
            quotient, remainder = divide(u, b // factor)
            return whole + quotient, remainder * factor + v
    inner = next(iter(rest.atoms)) if isinstance(rest, Expr) else None
    if isinstance(inner, Binary) and terms(rest) == {(inner,): 1}:
        if inner.operator == "//":
            return whole + inner.a // (inner.b * b), _atom("%", rest, b)
        if inner.operator == "%" and _long_division(inner.b, b)[1] == 0:
            return whole + inner.a // b % (inner.b // b), inner.a % b
    return whole + _atom("//", rest, b), _atom("%", rest, b)


def _long_division(a: Size, b: Size) -> tuple[Size, Size]:
    """Splits `a` into `whole * b + rest`, taking the terms that `b`'s leading term divides."""
    leading, factor = next(iter(terms(b).items()))
    whole: Size = 0
    for monomial in list(terms(a)):
        coefficient, others = terms(a).get(monomial, 0), list(monomial)
        if all(monomial.count(atom) >= leading.count(atom) for atom in leading) and (
            coefficient % factor == 0 or not monomial
        ):
            for atom in leading:
                others.remove(atom)
            part = _polynomial([(tuple(others), coefficient // factor)])
            whole, a = whole + part, a - part * b
    return whole, a


@remembered
def _nonnegative(size: Size) -> bool:
    low, high = interval(size)
    if low >= 0 or high < 0 or isinstance(size, int):
        return low >= 0
    # Replace the outermost atom by the bound that makes the whole smallest, and go on.
    atom = max(size.atoms, key=lambda a: (a.depth, a.key))
    slope, rest = _long_division(size, Expr({(atom,): 1}))
    if isinstance(slope, Expr) and atom in slope.atoms:
        return False
    rising = _nonnegative(slope)
    if not rising and not _nonnegative(-slope):
        return False

    def holds(bound: Size | None) -> bool:
        return bound is not None and _nonnegative(bound * slope + rest)

    if isinstance(atom, Symbol):
        return holds(atom.low if rising else atom.high)
    assert isinstance(atom, Binary)
    if atom.operator == "%":
        return holds(0 if rising else atom.b - 1)
    if atom.operator == "//":
        end = atom.interval[0 if rising else 1]
        scaled = atom.a - atom.b + 1 if rising else atom.a  # A bound on the atom times its divisor.
        return (math.isfinite(end) and holds(int(end))) or _nonnegative(
            scaled * slope + rest * atom.b + atom.b - 1
        )
    needed = all if rising == (atom.operator == "min") else any
    return needed(map(holds, (atom.a, atom.b)))


@remembered
def _sum(a: Size, b: Size) -> Size:
    return _polynomial([*terms(a).items(), *terms(b).items()])


@remembered
def _product(a: Size, b: Size) -> Size:
    return _polynomial(
        (tuple(sorted(m + n, key=lambda atom: atom.key)), c * d)
        for m, c in terms(a).items()
        for n, d in terms(b).items()
    )


def _polynomial(parts: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, factor in parts:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    return Expr(total) if any(total) else total.get((), 0)


def _atom(operator: str, a: Size, b: Size) -> Size:
    return Expr({(Binary(operator, a, b),): 1})


def _is(atom: Atom, operator: str) -> bool:
    return isinstance(atom, Binary) and atom.operator == operator


def _depth(size: Size) -> int:
    return max(atom.depth for atom in size.atoms) if isinstance(size, Expr) else 0


def _floor(a: float, b: float) -> float:
    return a if math.isinf(a) else a // b


def _times(x: Interval, y: Interval) -> Interval:
    ends = [a * b if a and b else 0 for a in x for b in y]
    return min(ends), max(ends)
