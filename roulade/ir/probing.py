"""Values of symbolic sizes at which a rule about them is likely to change its answer."""

import re
from collections.abc import Iterable
from itertools import combinations_with_replacement

from .sizes import Symbol

_NEAR = 130  # Enough for any remainder by a usual chunk.
_FAR = 24  # The exponent of the largest size that is tried.


def probes(value: int, symbol: Symbol, rules: Iterable[str]) -> list[int]:
    """From the nearest to `value`. `rules` are texts, of which only the numbers matter."""
    low, last = (int(min(end, 1 << _FAR)) for end in symbol.interval)
    numbers = sorted({int(n) for rule in rules for n in re.findall(r"(?<![\w.])\d+", rule)})
    # A rule turns at one of its numbers, or after a division, as `T // 4 <= 100` does at 4 * 101.
    edges = {*numbers, *(1 << k for k in range(_FAR + 1)), last}
    edges |= {a * (b + 1) for a, b in combinations_with_replacement(numbers[-6:], 2)}
    edges |= {b * (a + 1) for a, b in combinations_with_replacement(numbers[-6:], 2)}
    found = {*range(low, low + 8), *range(value - _NEAR, value + _NEAR)}
    found |= {edge + step for edge in edges for step in (-1, 0, 1)}
    return sorted((n for n in found if low <= n <= last), key=lambda n: (abs(n - value), -n))
