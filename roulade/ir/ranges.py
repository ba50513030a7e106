"""How small and how large a size gets while a loop's index runs through its values."""

from functools import reduce

from .sizes import (
    Binary,
    Size,
    Symbol,
    at_most,
    fold,
    maximum,
    minimum,
    stride,
    substitute,
    symbols,
    terms,
)

_Range = tuple[Size, Size]


def bounds(size: Size, index: Symbol) -> _Range:
    """Two sizes without `index`, between which `size` stays. They are exact if it is linear."""
    if index not in symbols(size):
        return size, size
    assert index.high is not None
    ends = index.low, index.high
    if stride(size, index) is not None:
        return _span(*(substitute(size, {index: end}) for end in ends))

    def leaf(x: int | Symbol) -> _Range:
        return (x, x) if isinstance(x, int) else ends if x == index else (x.size, x.size)

    low, high = fold(size, leaf, _INTERVALS)
    return low, high


def is_within(index: Size, extent: Size) -> bool:
    """Whether `0 <= index < extent` is proven."""
    return at_most(0, index) and at_most(index + 1, extent)


def if_positive(trips: Size) -> Size:
    """A simpler size that equals `trips` wherever that is positive, as it is inside the loop."""
    match list(terms(trips).items()):
        case [((Binary(operator="max", a=a, b=b),), 1)] if 0 in (a, b):
            return if_positive(a + b)
        case [((Binary(operator="min", a=a, b=b),), 1)]:
            return minimum(if_positive(a), if_positive(b))
    return trips


def _span(*sizes: Size) -> _Range:
    return reduce(minimum, sizes), reduce(maximum, sizes)


def _quotient(a: _Range, b: _Range) -> _Range:
    divisors = [n if at_most(1, n) else maximum(n, 1) for n in b]
    return _span(*(m // n for m in a for n in divisors))


_INTERVALS = {
    "+": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "*": lambda a, b: _span(*(m * n for m in a for n in b)),
    "//": _quotient,
    "%": lambda a, b: (0, b[1] - 1),
    "min": lambda a, b: tuple(map(minimum, a, b)),
    "max": lambda a, b: tuple(map(maximum, a, b)),
}
