"""Attention for few queries, as in decoding: one at a time, with vectors along keys and channels.

Keys and values are read where they lie, once. All the queries of a unit meet one block of them
before the next, so heads that share them find them in the cache.
"""

from collections.abc import Callable
from functools import partial

from ....codegen.statements import Memory
from ....ir import Size, Symbol
from ....ir.sizes import ceildiv, minimum, product
from ....ops.terms import Term
from ....partition.softmax import Read
from ...segments import Span
from ..loops import Lanes, shared, sweep
from ..shuffles import shuffled
from .online import Online, Point, Visit
from .tiles import Load, in_vectors

_SUMS = 8  # Vectors of channels that are summed at once.


class Narrow(Online):
    def write(self) -> None:
        code, found, heads = self.code, self.found, self.knobs["heads"]
        # The most queries of a head, and the room for one's sums, which is of whole vectors.
        self.most = self.queries if isinstance(self.queries, int) else self.lanes
        self.room = -(-self.channels // self.lanes) * self.lanes
        with shared(code, product(found.head_shape) // heads, self.knobs["threads"]) as unit:
            self.first = unit * heads
            self.staged = self.stack(heads * self.most * self.depth)
            with code.loop(heads) as h:
                at = self.head(self.first + h)

                def query(i: Size, d: Size) -> Term:
                    return self.read(found.queries, at | {found.query: i, found.depth: d})

                with code.loop(self.queries) as i:
                    corner = (h * self.most + i) * self.depth
                    self.stage(self.staged, corner, 0, 1, self.depth, lambda _, d: query(i, d))
            self.passes(heads * self.most, self._pass)

    def _pass(self) -> None:
        code, found, heads = self.code, self.found, self.knobs["heads"]
        sums = self.stack(heads * self.most * self.room)
        self.fill(sums, heads * self.most * self.room, 0)
        scores, logits = (self.stack(self.block + self.lanes) for _ in range(2))
        with self.key_blocks() as keys, code.loop(heads) as h:
            at = self.head(self.first + h)
            key = self._in_rows(found.keys, at, keys, found.depth, self.depth)
            value = self._in_rows(found.values, at, keys, found.channel, self.channels)
            with code.loop(self.queries) as i:
                row = h * self.most + i
                self._score(row, keys[1], key, scores)
                each = partial(self._each, at | {found.query: i}, keys)
                factor = self.weigh(scores, logits, row, 1, each)
                self._add_values(sums, row * self.room, keys[1], value, scores, factor)
        with code.loop(heads) as h, code.loop(self.queries) as i:
            at, row = self.head(self.first + h) | {found.query: i}, h * self.most + i
            scale = code.keep(self.normalizer(row))

            def finish(lanes: Lanes) -> None:
                result = code.load(sums, row * self.room + lanes.column) * scale
                self.put(at | {found.channel: lanes.column}, lanes.lane, result)

            sweep(code, self.channels, self.lanes, finish)

    def _in_rows(self, read: Read, at: Point, keys: Span, axis: Symbol, width: int) -> Load:
        """The keys or values of a block, copied if a vector could not be read along `axis`."""
        load = self.matrix(read, at, keys[0], axis)
        if in_vectors(self.code, width, partial(load, 0)):
            return load
        return self.stage(self.stack(self.block * width), 0, width, keys[1], width, load)

    def _score(self, row: Size, count: Size, key: Load, scores: Memory) -> None:
        """As many keys at a time as a vector has lanes. Their products are added up together."""
        code, width = self.code, min(self.lanes, 1 << self.depth.bit_length() - 1)
        with code.loop(ceildiv(count, width)) as group:
            keys = [
                code.name(minimum(group * width + k, count - 1), 0, self.block)
                for k in range(width)
            ]
            sums = code.variables(len(keys), self.number(0), width)

            def add(at: Lanes) -> None:
                query = code.keep(code.load(self.staged, row * self.depth + at.column))
                for j, total in zip(keys, sums, strict=True):
                    more = query.fma(key(j, at.column), total.get())
                    total.set(more if at.fresh is None else at.fresh.pick(more, total.get()))

            sweep(code, self.depth, width, add)
            with self.vector(width) as (_, lane):
                code.store(scores, group * width + lane, _sum_each([x.get() for x in sums]))

    def _each(self, at: Point, keys: Span, visit: Visit) -> None:
        def body(lanes: Lanes) -> None:
            visit(lanes, self.masks_at(at | {self.found.key: keys[0] + lanes.column}))

        sweep(self.code, keys[1], self.lanes, body)

    def of_rows(self, memory: Memory, combine: Callable[[Term, Term], Term]) -> Term:
        return self.across(memory, combine)

    def _add_values(
        self, sums: Memory, corner: Size, count: Size, value: Load, weights: Memory, factor: Term
    ) -> None:
        """A last vector of channels moves back, so the block's own sums are first put aside."""
        code, width = self.code, min(self.lanes, self.channels)
        vectors, added = -(-self.channels // width), self.stack(self.room)
        together = max(n for n in range(1, _SUMS + 1) if vectors % n == 0)
        self.fill(added, self.lanes, 0, self.room - self.lanes)
        with code.loop(vectors // together) as group:
            firsts = ((group * together + v) * width for v in range(together))
            starts = [
                code.name(minimum(i, self.channels - width), 0, self.channels) for i in firsts
            ]
            totals = code.variables(len(starts), self.number(0), width)
            with code.loop(count) as j:
                weight = code.keep(code.load(weights, j))
                for start, total in zip(starts, totals, strict=True):
                    with code.lanes(start, width, 0, self.channels - 1) as (channel, _):
                        total.set(weight.fma(value(j, channel), total.get()))
            for start, total in zip(starts, totals, strict=True):
                with self.vector(width) as (_, lane):
                    code.store(added, start + lane, total.get())
        with code.loop(self.room // self.lanes) as v, self.vector() as (_, lane):
            at = v * self.lanes + lane
            both = code.load(sums, corner + at).fma(factor, code.load(added, at))
            code.store(sums, corner + at, both)


def _sum_each(vectors: list[Term]) -> Term:
    """A vector of the sums of as many vectors as it has lanes: neighbours are added, in rounds."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            shuffled(pair, range(0, 2 * lanes, 2)) + shuffled(pair, range(1, 2 * lanes, 2))
            for pair in pairs
        ]
        vectors = [vector.scope.keep(vector) for vector in vectors]
    return vectors[0]
