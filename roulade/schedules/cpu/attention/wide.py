"""Attention for many queries: each lane has a query of its own.

So the softmax never combines lanes, and keys and values are read as scalars, of which there may be
any number. Each block of them is first copied side by side, since a head's rows lie far apart, and
often in the same few sets of the cache. A last vector of queries moves back to end at the end.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from ....codegen.statements import Memory, Variable
from ....ir import Size
from ....ir.sizes import at_most, ceildiv, maximum, minimum, product
from ....ops import scalar
from ....ops.terms import Term
from ....partition.softmax import Read, extent
from ...segments import Span
from ..loops import Lanes, balanced, shared, sweep
from .online import Mask, Online, Point, Visit
from .tiles import Load, in_vectors, transfer

# Operands below `_MODERATE` move no logit by as much as `_FAR`, at any depth and gain allowed.
_MODERATE, _FAR = 1e8, 1e30


class Wide(Online):
    def write(self) -> None:
        code, threads = self.code, self.knobs["threads"]
        self.width = self.knobs["vectors"] * self.lanes  # Of a panel.
        blocks = ceildiv(self.queries, self.knobs["panels"] * self.width)
        units = product(self.found.head_shape) * blocks
        if threads == 1:
            with shared(code, units, 1) as unit:
                self._unit(unit // blocks, unit % blocks)
        else:
            with balanced(code, units, threads) as (unit, _):
                self._unit(unit // blocks, unit % blocks)

    def _unit(self, head: Size, block: Size) -> None:
        """Queries and sums lie as [panel, depth or channel, query]."""
        code, most = self.code, self.knobs["panels"] * self.width
        self.at, self.first = self.head(head), code.name(block * most, 0, self.queries - 1)
        count = minimum(most, self.queries - self.first)
        self.panels = code.name(ceildiv(count, self.width), 1, self.knobs["panels"])
        self.staged, self.sums = self.stack(most * self.depth), self.stack(most * self.channels)
        with code.loop(self.panels) as panel, code.loop(self.knobs["vectors"]) as v:
            start, found = self._start(panel, v), self.found

            def query(d: Size, i: Size) -> Term:
                return self.read(found.queries, self.at | {found.query: start + i, found.depth: d})

            corner = panel * self.depth * self.width + v * self.lanes
            self.stage(self.staged, corner, self.width, self.depth, self.lanes, query)
        self.passes(most, self._pass)

    def _start(self, panel: Size, v: Size) -> Size:
        """The first query of a vector."""
        first = minimum(self.first + panel * self.width + v * self.lanes, self.queries - self.lanes)
        return self.code.name(first, 0, self.queries - 1)

    def _pass(self) -> None:
        code, found, rows = self.code, self.found, self.knobs["rows"]
        self.fill(self.sums, self.panels * self.width * self.channels, 0)
        padded = -(-self.block // rows) * rows
        keys, values = self.stack(padded * self.depth), self.stack(self.block * self.channels)
        scores, logits = (self.stack(padded * self.width) for _ in range(2))
        with self.key_blocks() as (first, count):
            key, value = (
                self.stage(tile, 0, n, count, n, self.matrix(read, self.at, first, axis))
                for tile, n, read, axis in (
                    (keys, self.depth, found.keys, found.depth),
                    (values, self.channels, found.values, found.channel),
                )
            )

            def attend() -> None:
                self._score(panel, count, key, scores)
                factors = self.stack(self.width)
                with code.outlined(), code.loop(self.knobs["vectors"]) as v:
                    each = self._visitor(self._start(panel, v), v, (first, count))
                    row = panel * self.width + v * self.lanes
                    factor = self.weigh(scores, logits, row, self.lanes, each)
                    with self.vector() as (_, lane):
                        code.store(factors, v * self.lanes + lane, factor)
                self._add_values(panel, count, value, scores, factors)

            with code.loop(self.panels) as panel:
                if found.may_hide_keys() and not at_most(extent(found.key), self.block):
                    code.branch(self._is_hidden(panel, (first, count), keys, values), list, attend)
                else:
                    attend()
        with code.loop(self.panels) as panel, code.loop(self.knobs["vectors"]) as v:
            self._finish(panel, v)

    def _is_hidden(self, panel: Size, span: Span, keys: Memory, values: Memory) -> Term:
        """Whether the masks leave a block no weight for a panel, as with half of a causal mask.

        One corner tells of most blocks that they are seen. A hidden one must also have no NaN or
        huge number, which would show through a weight of 0 or outweigh its mask.
        """
        code, found, (first, count) = self.code, self.found, span
        vectors, hidden = self.knobs["vectors"], Variable(code, "bool")
        last = self._start(panel, vectors - 1) + self.lanes - 1
        corner = self.masks_at(self.at | {found.query: last, found.key: first})
        far = self.gap((panel + 1) * self.width - 1, corner) > _FAR
        hidden.set(self.again.pick(False, far))

        def confirm() -> None:
            doubts = self.stack(self.lanes)
            self.fill(doubts, self.lanes, 0)

            def doubt(at: Lanes, sure: Term) -> None:
                code.store(doubts, at.lane, sure.pick(code.load(doubts, at.lane), 1))

            def check_masks(at: Lanes, mask: Mask) -> None:
                doubt(at, self.gap(panel * self.width + v * self.lanes + at.lane, mask) > _FAR)

            def check_sizes(tile: Memory, start: Size, at: Lanes) -> None:
                doubt(at, scalar.absolute(code.load(tile, start + at.column)) < _MODERATE)

            with code.loop(vectors) as v:
                self._visitor(self._start(panel, v), v, span)(check_masks)
            for tile, start, length in (
                (self.staged, panel * self.depth * self.width, self.depth * self.width),
                (keys, 0, count * self.depth),
                (values, 0, count * self.channels),
            ):
                sweep(code, length, self.lanes, partial(check_sizes, tile, start))
            hidden.set(self.across(doubts, operator.add).equals(0))

        code.branch(hidden.get(), confirm)
        return hidden.get()

    def _score(self, panel: Size, count: Size, key: Load, scores: Memory) -> None:
        """A last group of keys is filled up with repeats."""
        code, rows = self.code, self.knobs["rows"]
        corner = panel * self.depth * self.width

        def group(keys: list[Size]) -> None:
            factors = [partial(key, j) for j in keys]
            sums = self._multiply(factors, self.staged, corner, self.depth)
            with self.vector() as (_, lane):
                for n, total in enumerate(sums):
                    code.store(scores, i * rows * self.width + n * self.lanes + lane, total.get())

        with code.outlined():
            with code.loop(count // rows) as i:
                group([i * rows + r for r in range(rows)])
            i = count // rows
            last = [code.name(minimum(i * rows + r, count - 1), 0, self.block) for r in range(rows)]
            code.if_at_most(1, count % rows, partial(group, last))

    def _add_values(
        self, panel: Size, count: Size, value: Load, weights: Memory, factors: Memory
    ) -> None:
        code, rows, vectors = self.code, self.knobs["rows"], self.knobs["vectors"]

        def group(first: Size, size: int) -> None:
            loads = [lambda j, r=r: value(j, first + r) for r in range(size)]
            sums = self._multiply(loads, weights, 0, count)
            with self.vector() as (_, lane):
                for n, total in enumerate(sums):
                    at = (panel * self.channels + first) * self.width + n * self.lanes + lane
                    factor = code.load(factors, n % vectors * self.lanes + lane)
                    code.store(self.sums, at, code.load(self.sums, at).fma(factor, total.get()))

        with code.outlined():
            with code.loop(self.channels // rows) as i:
                group(i * rows, rows)
            if rest := self.channels % rows:
                group(self.channels - rest, rest)

    def _multiply(
        self, scalars: Sequence[Callable[[Size], Term]], panel: Memory, corner: Size, length: Size
    ) -> list[Variable]:
        """For each row and each vector, the sum over k of the row's scalar times a panel's line."""
        code, vectors = self.code, self.knobs["vectors"]
        sums = code.variables(len(scalars) * vectors, self.number(0), self.lanes)
        with code.loop(length) as k, self.vector() as (_, lane):
            places = (corner + k * self.width + v * self.lanes + lane for v in range(vectors))
            line = [code.keep(code.load(panel, place)) for place in places]
            for r, load in enumerate(scalars):
                factor = code.keep(load(k))
                for total, other in zip(sums[r * vectors :], line, strict=False):
                    total.set(factor.fma(other, total.get()))
        return sums

    def _visitor(self, start: Size, v: Size, keys: Span) -> Callable[[Visit], None]:
        """A mask that lies along the keys in memory is transposed first."""
        code, found, (first, count) = self.code, self.found, keys

        def point(j: Size, i: Size) -> Point:
            return self.at | {found.key: first + j, found.query: start + i}

        def as_float(read: Read, j: Size, i: Size) -> Term:
            return scalar.cast(self.read(read, point(j, i)), self.dtype)

        tiles = {
            read: self.stage(
                self.stack(self.block * self.lanes),
                0,
                self.lanes,
                count,
                self.lanes,
                partial(as_float, read),
            )
            for read in dict.fromkeys(found.masks)
            if read.value.dtype in ("bool", "float16", self.dtype)
            and not in_vectors(code, self.lanes, partial(as_float, read, 0))
        }

        def each(visit: Visit) -> None:
            def mask(read: Read) -> Term:
                if read in tiles:
                    return scalar.cast(tiles[read](j, lane), read.value.dtype)
                return self.read(read, point(j, lane))

            with code.loop(count) as j, self.vector() as (lane, _):
                visit(Lanes(j * self.width + v * self.lanes + lane, lane, None), mask)

        return each

    def of_rows(self, memory: Memory, combine: Callable[[Term, Term], Term]) -> Term:
        with self.vector() as (_, lane):
            return self.code.keep(self.code.load(memory, lane))

    def _finish(self, panel: Size, v: Size) -> None:
        """Writes the queries of a vector that no vector before it has."""
        code, found, lanes = self.code, self.found, self.lanes
        row, scale = panel * self.width + v * lanes, self.stack(lanes)
        left = maximum(minimum(self.queries - self.first - row, lanes), 0)
        count = code.name(left, 0, lanes)
        corner = panel * self.channels * self.width + v * lanes
        with self.vector() as (_, lane):
            code.store(scale, lane, self.normalizer(row + lane))

        def load(i: Size, channel: Size) -> Term:
            lane = lanes - count + i
            return code.load(self.sums, corner + channel * self.width + lane) * code.load(
                scale, lane
            )

        def store(i: Size, channel: Size, lane: Size, term: Term) -> None:
            self.put(
                self.at | {found.query: self.first + row + i, found.channel: channel}, lane, term
            )

        if found.result.at[-1] == found.channel.size:
            transfer(code, lanes, count, self.channels, load, store)
        else:
            transfer(
                code,
                lanes,
                self.channels,
                count,
                lambda c, i: load(i, c),
                lambda c, i, *rest: store(i, c, *rest),
            )
