"""Attention by an online softmax, as in FlashAttention: what its two forms share.

Keys come in blocks. Each query keeps the largest logit so far, the total of its powers, and the
sums of its weighted values. When the largest logit rises, the other two are scaled down to match,
and at the end the sums are divided by the total.

That holds for finite numbers. If any result of a unit is not finite, the unit goes through the keys
again, now knowing each row's largest logit and total, and weighs exactly as the model does. So a
row that is masked whole, or has a NaN, gives whatever the model makes of it.

A sharp softmax has weights that are denormal, and each product with one takes a hundred cycles. So
the first pass lifts all powers by one power of two, which cancels in the division by their total.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ....codegen import Builder
from ....codegen.statements import Memory, Variable
from ....ir import Size, Symbol, Value
from ....ir.indexing import flatten, unflatten
from ....ir.sizes import ceildiv, minimum
from ....ops import scalar
from ....ops.elementwise import Pointwise
from ....ops.terms import Term, literal
from ....partition.softmax import Attention, Read, extent
from ...segments import Span
from ...template import Knobs
from ..loops import Lanes, aligned_stack
from ..totals import across_lanes
from .tiles import Load, transfer

Point: TypeAlias = dict[Symbol, Size]  # Values for the axes of an `Attention`.
Mask: TypeAlias = Callable[[Read], Term]
# Is given a place in the tile of scores with the lanes there, and how to read the masks for it.
Visit: TypeAlias = Callable[[Lanes, Mask], None]

_LIFT = 48  # Bits. The least weight then is 2^-102, and values may reach 2^80 in one pass.


class Rows(NamedTuple):
    """What each query of a unit keeps between blocks of keys."""

    top: Memory
    total: Memory
    divisor: Memory  # Of the weights: 1, and the total on the second pass.


@dataclass
class Online:
    found: Attention
    code: Builder
    knobs: Knobs
    lanes: int

    def __post_init__(self) -> None:
        found = self.found
        self.dtype, self.block = found.scores.dtype, self.knobs["keys"]
        depth, channels = extent(found.depth), extent(found.channel)
        assert isinstance(depth, int) and isinstance(channels, int)
        self.depth, self.channels, self.queries = depth, channels, extent(found.query)
        narrow = any(x.dtype not in ("float32", "bool") for x in found.inner)
        self.lift = 0 if narrow else _LIFT

    def number(self, value: float) -> Term:
        return literal(self.code, value, self.dtype)

    def stack(self, count: int) -> Memory:
        return aligned_stack(self.code, self.dtype, count)

    def vector(self, width: int | None = None) -> Any:
        return self.code.vector(width or self.lanes)

    def fill(self, memory: Memory, count: Size, value: float, first: Size = 0) -> None:
        with self.code.loop(ceildiv(count, self.lanes)) as i, self.vector() as (_, lane):
            self.code.store(memory, first + i * self.lanes + lane, self.number(value))

    def head(self, number: Size) -> Point:
        shape = self.found.head_shape
        index = (
            self.code.name(i, 0, n - 1)
            for i, n in zip(unflatten(number, shape), shape, strict=True)
        )
        return dict(zip(self.found.heads, index, strict=True))

    def read(self, read: Read, point: Point) -> Term:
        return self.code.read(read.value, read.index_for(point))

    def matrix(self, read: Read, head: Point, first: Size, inner: Symbol) -> Load:
        """The keys or the values of a block."""
        return lambda j, i: self.read(read, head | {self.found.key: first + j, inner: i})

    def stage(
        self, tile: Memory, first: Size, step: int, rows: Size, columns: Size, load: Load
    ) -> Load:
        """Copies a matrix into a tile, from `first` on and with rows `step` apart."""
        code = self.code

        def store(row: Size, column: Size, _: Size, term: Term) -> None:
            code.store(tile, first + row * step + column, term)

        transfer(code, self.lanes, rows, columns, load, store)
        return lambda row, column: code.load(tile, first + row * step + column)

    @contextmanager
    def key_blocks(self) -> Iterator[Span]:
        code, keys = self.code, extent(self.found.key)
        with code.loop(ceildiv(keys, self.block)) as i:
            yield (
                i * self.block,
                code.name(minimum(self.block, keys - i * self.block), 1, self.block),
            )

    def passes(self, count: int, run: Callable[[], None]) -> None:
        """Calls `run`, which weighs and writes `count` queries, once or twice."""
        code = self.code
        self.rows = top, total, divisor = Rows(*(self.stack(count) for _ in Rows._fields))
        self._residues, needed = self.stack(self.lanes), Variable(code, "bool")
        # Not minus infinity, which a block of masked keys would subtract from itself.
        self.fill(top, count, float(np.finfo(self.dtype).min))
        self.fill(divisor, count, 1)
        self.fill(self._residues, self.lanes, 0)
        needed.set(literal(code, True, "bool"))

        def one_pass() -> None:
            self.fill(total, count, 0)
            run()
            needed.set(scalar.is_nan(self.across(self._residues, operator.add)))
            with code.loop(-(-count // self.lanes)) as i, self.vector() as (_, lane):
                at = i * self.lanes + lane
                whole = code.keep(code.load(total, at))
                code.store(top, at, whole.equals(0).pick(-math.inf, code.load(top, at)))
                code.store(divisor, at, whole * 2.0**-self.lift)

        with code.loop(2) as number:
            self.again = code.integer(number).equals(1)
            code.branch(needed.get(), one_pass)

    def across(self, memory: Memory, combine: Callable[[Term, Term], Term]) -> Term:
        """Combines the lanes of a vector, which is lost."""
        return self.code.keep(across_lanes(self.code, memory, self.lanes, combine))

    def of_rows(self, memory: Memory, combine: Callable[[Term, Term], Term]) -> Term:
        """From what the lanes have gathered in `weigh`, the outcome for each of its queries."""
        raise NotImplementedError

    def weigh(
        self, scores: Memory, logits: Memory, row: Size, width: int, each: Callable[[Visit], None]
    ) -> Term:
        """Turns a block's scores into weights, for `width` queries from `row` on.

        Returns the factor for their sums so far.
        """
        code, found, gathered = self.code, self.found, self.stack(self.lanes)
        with self.vector(width) as (_, lane):
            before, total, divisor = (code.keep(code.load(x, row + lane)) for x in self.rows)

        def find_top(at: Lanes, mask: Mask) -> None:
            known = {found.scores: code.load(scores, at.column)}
            logit = code.keep(self._element(found.logits, known, mask))
            code.store(logits, at.column, logit)
            code.store(gathered, at.lane, _larger(logit, code.load(gathered, at.lane)))

        def find_weight(at: Lanes, mask: Mask) -> None:
            known = {
                found.logits: code.load(logits, at.column),
                found.top: top,
                found.total: divisor,
            }
            power = known[found.powers] = code.keep(self._element(found.powers, known, mask))
            power = power if at.fresh is None else at.fresh.pick(power, 0)
            code.store(gathered, at.lane, code.load(gathered, at.lane) + power)
            code.store(scores, at.column, self._element(found.weights.base.value, known, mask))

        self.fill(gathered, self.lanes, -math.inf)
        each(find_top)
        top = code.keep(_larger(self.of_rows(gathered, _larger), before))
        factor = code.keep(self.again.pick(1, scalar.exp(before - top)))
        self.fill(gathered, self.lanes, 0)
        each(find_weight)
        total = total.fma(factor, self.of_rows(gathered, operator.add))
        with self.vector(width) as (_, lane):
            code.store(self.rows.top, row + lane, top)
            code.store(self.rows.total, row + lane, total)
        return factor

    def gap(self, row: Size, mask: Mask) -> Term:
        """How far a logit whose score is 0 lies below its query's largest so far."""
        logit = self._element(self.found.logits, {self.found.scores: self.number(0)}, mask)
        return self.code.load(self.rows.top, row) - logit

    def _element(self, x: Value, known: dict[Value, Term], mask: Mask) -> Term:
        if x not in known:
            terms = [
                self._element(read.base.value, known, mask)
                if read.base.value in self.found.inner
                else mask(read)
                for read in Read(x, self.found.inner[x]).operands
            ]
            if x is self.found.powers and self.lift:
                lift = self.again.pick(literal(self.code, 0, "int32"), self.lift)
                known[x] = scalar.exp(terms[0], lift)
            else:
                known[x] = x.op.compute(*terms) if isinstance(x.op, Pointwise) else terms[0]
        return known[x]

    def normalizer(self, row: Size) -> Term:
        total = self.code.load(self.rows.total, row)
        return self.again.pick(1, total.like(1) / total)

    def put(self, point: Point, lane: Size, term: Term) -> None:
        """Stores a result. Times 0 it is 0 if it is finite, and otherwise NaN."""
        code, result, term = self.code, self.found.result, self.code.keep(term)
        place = flatten(result.index_for(point), result.value.shape)
        code.store(code.memory[result.value], place, term)
        code.store(self._residues, lane, term.fma(0, code.load(self._residues, lane)))

    def masks_at(self, point: Point) -> Mask:
        return partial(self.read, point=point)


def _larger(a: Term, b: Term) -> Term:
    """It skips a NaN in `a`, which shows in the total anyway."""
    return (a > b).pick(a, b)
