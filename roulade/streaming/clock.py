"""Sizes as functions of a stream's length.

Once a stream is long enough, every `min` and `max` in a size has taken a side. What is left, its
steady form, is made of sums and of divisions by numbers, so it grows by the same step in each
period. A claim about all lengths can therefore be checked on a table of the first few.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..ir import Size, Symbol
from ..ir import sizes as sz

FAR = 1 << 40  # A length by which every size has settled.
_LONGEST_TABLE = 1 << 24


def table(size: Size, values: Mapping[Symbol, Any]) -> np.ndarray:
    """`size` for arrays of values. A symbol that has none counts as 1."""
    with np.errstate(divide="ignore"):
        found = sz.fold(size, lambda x: x if isinstance(x, int) else values.get(x, 1), sz.ON_ARRAYS)
    return np.broadcast_arrays(found, *values.values())[0]


def lengths(count: int) -> np.ndarray:
    if count > _LONGEST_TABLE:
        raise UnsupportedError(
            f"the model cannot be streamed: its strides and windows span {count:,} frames, "
            f"and the limit is {_LONGEST_TABLE:,}"
        )
    return np.arange(count)


@sz.remembered
def period_of(size: Size, symbol: Symbol) -> int:
    """A step of `symbol` over which a steady size always grows by the same amount."""
    period = 1
    for atom in size.atoms if not isinstance(size, int) else ():
        if isinstance(atom, sz.Binary) and symbol in atom.symbols:
            own = math.lcm(period_of(atom.a, symbol), period_of(atom.b, symbol))
            if atom.operator in ("//", "%") and isinstance(atom.b, int):
                own *= atom.b // math.gcd(atom.b, int(rate_of(atom.a, symbol) * own))
            period = math.lcm(period, own)
    return period


@sz.remembered
def rate_of(size: Size, symbol: Symbol) -> Fraction:
    """By how much a steady size grows with `symbol`, on average."""
    period, others = period_of(size, symbol), dict.fromkeys(sz.symbols(size), 1)
    first, second = (sz.evaluate(size, others | {symbol: FAR + n}) for n in (0, period))
    return Fraction(second - first, period)


@dataclass(frozen=True)
class Clock:
    """`symbol` is the length of the whole stream."""

    symbol: Symbol

    @property
    def far(self) -> int:
        high = self.symbol.high
        return max(high * 3 // 4, 1) if isinstance(high, int) else FAR

    def is_in(self, *sizes: Size) -> bool:
        return self.symbol in sz.symbols(*sizes)

    def steady(self, size: Size, least: int | None = None) -> Size:
        """`size` at its simplest, for a stream of at `least` that length."""
        return _from(size, self.symbol, least or self.far)

    def settling(self, *sizes: Size) -> int:
        """The length from which sizes equal their steady forms, or 0 if they always do."""
        return max((_settling(self, size) for size in sizes), default=0)

    def grows(self, size: Size) -> bool:
        return self.is_in(size) and self.rate(size) != 0

    def growing_axes(self, shape: tuple[Size, ...]) -> list[int]:
        return [axis for axis, extent in enumerate(shape) if self.grows(extent)]

    def degree(self, size: Size) -> int:
        """1 if a positive size grows with the length, 2 if with its square, and so on."""
        steady, others = self.steady(size), dict.fromkeys(sz.symbols(size), 1)
        short, long = (sz.evaluate(steady, others | {self.symbol: n * FAR}) for n in (1, 16))
        return round(math.log(long / short, 16)) if min(short, long) > 0 else 0

    def rate(self, size: Size) -> Fraction:
        return rate_of(self.steady(size), self.symbol)

    def period(self, *sizes: Size) -> int:
        return math.lcm(*(period_of(self.steady(size), self.symbol) for size in sizes))

    def table(self, size: Size, at: Any) -> np.ndarray:
        return table(size, {self.symbol: at})

    def at(self, size: Size, length: Size) -> Size:
        return sz.substitute(size, {self.symbol: length})

    def largest(self, size: Size) -> int:
        """Of a size that does not grow."""
        return int(self.table(size, lengths(self.settling(size) + self.period(size)) + 1).max())


@sz.remembered
def _from(size: Size, symbol: Symbol, least: int) -> Size:
    long = Symbol(symbol.name, least, symbol.high)
    return sz.substitute(sz.substitute(size, {symbol: long.size}), {long: symbol.size})


@sz.remembered
def _settling(clock: Clock, size: Size) -> int:
    if (steady := clock.steady(size)) == size:
        return 0
    end = 1
    while end < clock.far and clock.steady(size, end) != steady:
        end *= 2
    tried = range(1, min(end, clock.far))
    return 1 + bisect_left(tried, True, key=lambda n: clock.steady(size, n) == steady)


@dataclass(frozen=True)
class Progress:
    """How many rows of a tensor are determined once the stream has some length.

    That is none below the length `gate`, and from there on `rows`, a steady size that never falls,
    wherever it is positive.
    """

    clock: Clock
    rows: Size
    gate: int = 1

    @cached_property
    def start(self) -> int:
        """The length that determines the first row."""

        def has_rows(n: int) -> bool:
            return n >= self.gate and sz.evaluate(self.rows, {self.clock.symbol: n}) > 0

        end = 1
        while not has_rows(end):
            end *= 2
        return bisect_left(range(end), True, key=has_rows)

    @property
    def jumps(self) -> bool:
        """Whether the gate holds any rows back."""
        return sz.evaluate(self.rows, {self.clock.symbol: self.start - 1}) > 0

    @property
    def rate(self) -> Fraction:
        return rate_of(self.rows, self.clock.symbol)

    @property
    def period(self) -> int:
        return period_of(self.rows, self.clock.symbol)

    def table(self, at: np.ndarray) -> np.ndarray:
        return np.where(at >= self.start, self.clock.table(self.rows, at), 0)

    def at(self, length: Size) -> Size:
        rows = self.clock.at(self.rows, length)
        if self.jumps:
            return rows * sz.minimum(sz.maximum(length - self.start + 1, 0), 1)
        return rows if self.clock.at(self.rows, 0) == 0 else sz.maximum(rows, 0)

    def after(self, gate: int) -> "Progress":
        return Progress(self.clock, self.rows, max(self.gate, gate))

    def __and__(self, other: "Progress") -> "Progress":
        """The rows that both have."""
        rows = self.rows
        if rows != other.rows:
            at = lengths(math.lcm(self.period, other.period))
            lead = self.clock.table(rows - other.rows, at)
            if lead.max() > 0:
                rows = other.rows if lead.min() >= 0 else sz.minimum(rows, other.rows)
        return Progress(self.clock, rows, max(self.gate, other.gate))


@sz.remembered
def existing(clock: Clock, extent: Size) -> Progress:
    """The rows that a growing axis has at least, wherever the stream ends."""
    steady = clock.steady(extent)
    cycle = clock.table(steady, lengths(2 * clock.period(extent)))
    # An extent may fall, as padding to a multiple does. Rows that it could lose again do not count.
    rows = steady - int((np.maximum.accumulate(cycle) - cycle).max())
    at = lengths(clock.settling(extent))
    (short,) = np.nonzero(np.maximum(clock.table(extent, at), 0) < clock.table(rows, at))
    return Progress(clock, rows, int(short.max(initial=0)) + 1)


def horizon(*parts: Progress, settling: int = 0, period: int = 1) -> np.ndarray:
    """Enough lengths to show all that these do."""
    start = max(settling, *(part.start for part in parts))
    return lengths(start + 2 * math.lcm(period, *(part.period for part in parts)))
