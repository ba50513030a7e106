"""Which rows of its operand a view shows. Windows, slices, reshapes and up-sampling are views."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd

import numpy as np

from ..ir import Expr, Index, Node, Shape, Size, Symbol
from ..ir import sizes as sz
from ..ir.indexing import any_index, axis_symbols, is_axis
from ..ir.ranges import bounds
from ..ops.views import View
from .clock import Clock, Progress, lengths, period_of, rate_of, table
from .roles import Layout, Stream, refuse

ROW = Symbol("#row", 0)  # Of a view, counted from the start of the stream.


def extremes(index: Size) -> tuple[Size, Size]:
    """Over all axes but time."""
    low = high = index
    for symbol in sorted(sz.symbols(index) - {ROW}, key=str):
        if is_axis(symbol):
            low, high = bounds(low, symbol)[0], bounds(high, symbol)[1]
    return low, high


@dataclass(frozen=True)
class Reading:
    """A view's index map, with the merged axes of both sides split.

    `source` is written in `axes`, which have `ROW` for time. It has its `steady` form, in which the
    stream's length plays no part unless the view counts from the end, from the length `settling`.
    """

    axes: tuple[Symbol, ...]
    source: Index
    steady: Index
    settling: int

    @property
    def is_uniform(self) -> bool:
        """Whether all its rows are alike, and so need no layout."""
        return self.source == self.steady and not any(
            symbol == ROW or symbol.name.endswith("'") for symbol in sz.symbols(*self.source)
        )


def read_fixed(clock: Clock, node: Node, base: Stream) -> Reading:
    """For a view of a stream that has no time axis itself."""
    shape = tuple(clock.largest(n) if clock.is_in(n) else n for n in node.output.shape)
    return _reading(clock, node, base, axis_symbols(shape), any_index(shape))


def read_growing(
    clock: Clock, node: Node, axis: int, base: Stream | None
) -> tuple[Layout, Size, Reading]:
    """The layout and the length under which a view's rows do not depend on the stream's length."""
    shape = node.output.shape
    for layout, length in _layouts(clock, shape, axis):
        split = layout.split_shape(shape, length)
        axes, index = list(axis_symbols(split)), list(any_index(split))
        for k in (axis, axis + 2) if layout.is_merged else ():  # Marks the parts of the axis.
            axes[k] = Symbol(f"#{k}'", 0, split[k] - 1)
            index[k] = index[k] if split[k] == 1 else axes[k].size
        row, axes[layout.time] = axes[layout.time], ROW
        reading = _reading(clock, node, base, tuple(axes), layout.merge(tuple(index), length), row)
        if not clock.is_in(*reading.steady):
            return layout, length, reading
    refuse(node, "counts its rows from the end of the stream, or by its whole length")


def _reading(
    clock: Clock,
    node: Node,
    base: Stream | None,
    axes: tuple[Symbol, ...],
    index: Index,
    row: Symbol = ROW,
) -> Reading:
    assert isinstance(node.op, View)
    source = node.op.at(index)
    source = base.layout.split(source, base.length) if base else source
    source = tuple(sz.substitute(i, {row: ROW.size}) for i in source)
    return Reading(axes, source, tuple(map(clock.steady, source)), clock.settling(*source))


def _layouts(clock: Clock, shape: Shape, axis: int) -> Iterator[tuple[Layout, Size]]:
    """The ways to write an extent as a product, of which one factor follows from time alone."""
    terms = sz.terms(shape[axis])
    others = [Expr({(atom,): 1}) for atom in next(iter(terms)) if clock.symbol not in atom.symbols]
    common = gcd(*terms.values())
    for factor in (n for n in range(1, common + 1) if common % n == 0):
        for cut in reversed(range(len(others) + 1)):
            outer, inner = factor * sz.product(others[:cut]), sz.product(others[cut:])
            length, rest = sz.divide(shape[axis], outer * inner)
            if rest == 0 and sz.symbols(length) == {clock.symbol}:
                yield Layout(axis, outer, inner), length


@dataclass(frozen=True)
class Reach:
    """The rows of a stream that each row of a view reads. `index` rises with `ROW`."""

    index: Size

    @cached_property
    def period(self) -> int:
        return period_of(self.index, ROW)

    @cached_property
    def step(self) -> int:
        return int(rate_of(self.index, ROW) * self.period)

    def lowest(self, rows: np.ndarray) -> np.ndarray:
        """The first row that is read from each of `rows` on."""
        lows = table(extremes(self.index)[0], {ROW: lengths(2 * self.period)})
        lows = np.minimum.accumulate(lows[::-1])[::-1]
        return lows[rows % self.period] + rows // self.period * self.step

    def ready(self, base: Progress) -> Progress:
        scale, shift, divisor, factor, offset = self._inverse
        rows = (base.rows * scale + shift) // divisor * factor + offset
        return Progress(base.clock, rows, base.gate)

    @cached_property
    def _inverse(self) -> tuple[int, int, int, int, int]:
        """Counts the rows that read only below `n`, as `(n * a + b) // c * d + e`.

        They come evenly, or a period at a time. Where neither fits, the closer one counts too few.
        """
        period, step = self.period, self.step
        highs = table(extremes(self.index)[1], {ROW: lengths(4 * period)})
        highs = np.maximum.accumulate(highs)
        n = highs[period] + 1 + lengths(step + 1)
        counts = np.searchsorted(highs, n)
        shift = int((counts * step + step - 1 - n * period).min())
        jump = -int(n[np.diff(counts).argmax() + 1])
        offset = int((counts - (n + jump) // step * period).min())
        evenly, at_once = (n * period + shift) // step, (n + jump) // step * period + offset
        if evenly[1:].sum() >= at_once[1:].sum():
            return period, shift, step, 1, 0
        return 1, jump, step, period, offset


def has_clamps(index: Size) -> bool:
    atoms = (x for x in getattr(index, "atoms", ()) if isinstance(x, sz.Binary))
    return any(
        ROW in x.symbols and (x.operator in ("min", "max") or has_clamps(x.a)) for x in atoms
    )
