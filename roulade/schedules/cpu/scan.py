"""The template for a scan: threads take channels, and each runs all the trips on its own.

The lanes of a vector are neighbouring points of a run of channels, so all that a point computes,
sums too, is done lane by lane. Without such a run, each value has vectors along an axis of its own.
A thread takes a `block` of vectors through the trips together. Their state stays in the nearest
cache, their chains of arithmetic overlap, and a trip reads memory in long stretches.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

from ...codegen import Builder
from ...codegen.statements import Divergent, Memory
from ...controlflow.channels import stacked
from ...ir import Index, Size, Symbol, Value
from ...ir import sizes as sz
from ...ir.indexing import flatten, unflatten, with_axis
from ...ops.reductions import COMBINE, Reduce, identity
from ...ops.terms import Term, literal
from ...ops.views import Copy, View, base_of, position
from ..scans import ScanTemplate, Steps, Visit
from ..segments import accumulator
from ..template import Knobs
from .loops import Lanes, aligned_stack, portion, shared, sweep
from .totals import across_lanes

_NEAR_BYTES = 20 << 10  # Of the first-level cache, for a block. The rest is for what streams.
_SCRATCH_BYTES = 512 << 10
_BLOCKS = [1 << k for k in range(9)]


class ScanRows(ScanTemplate):
    @cached_property
    def lanes(self) -> int:
        return self.target.lanes(self.channels.largest.dtype)

    @cached_property
    def run(self) -> range:
        """The channels that the lanes lie along."""
        count = len(self.channels.extents)
        runs = (range(low, high) for high in range(count, 0, -1) for low in range(high))
        return min([*filter(self._can_take_lanes, runs), range(0)], key=self._cost)

    @cached_property
    def length(self) -> Size:
        return sz.product(self.channels.extents[c] for c in self.run)

    @cached_property
    def outers(self) -> Size:
        return sz.product(n for c, n in enumerate(self.channels.extents) if c not in self.run)

    def has_lanes(self, x: Value, run: range) -> bool:
        return any(c in run for c in self.channels.of(x))

    def is_scattered(self, x: Value, run: range) -> bool:
        """Whether the lanes are no neighbours in memory."""
        extents, lane = self.channels.extents, Symbol("lane", 0)
        point = [0] * run.start + [*unflatten(lane.size, extents[run.start : run.stop])]
        index = self.channels.index(x, (*point, *[0] * len(extents)), (0,) * x.rank)
        read = base_of(x).node is None and base_of(x) not in self.node.bodies[0].inputs
        if read:
            place = position(x, index)
        else:
            axis, trips = self.loop.axis, self.loop.trips or 0
            place = flatten(stacked(index, 0, axis), stacked(x.shape, trips, axis))
        return sz.stride(place, lane) not in (0, 1)

    def _can_take_lanes(self, run: range) -> bool:
        values = self.channels.values
        counts = {sum(c in run for c in self.channels.of(x)) for x in values}
        return counts <= {0, len(run)} and self._bytes(run, self.lanes) <= _SCRATCH_BYTES

    def _cost(self, run: range) -> float:
        """Instructions for one trip at one point. A lane that is no neighbour takes two."""
        body = self.node.bodies[0]
        if not run:
            return sum(math.prod(self.inner(x)) / self._widest(x) for x in self.channels.values)
        length = self.task.typical(sz.product(self.channels.extents[c] for c in run))
        vectors = math.ceil(length / self.lanes) / length if length else 1
        work = sum(
            math.prod(self.inner(x)) / (1 if self.has_lanes(x, run) else self._widest(x))
            for x in self.channels.values
        )
        views = (n for n in body.nodes if isinstance(n.op, View))
        streamed = [n.output for n in views if self.loop.index in sz.symbols(*n.op.sizes())]
        far = (x for x in (*streamed, *self.values.rows) if self.is_scattered(x, run))
        return work * vectors + 2 * sum(
            self.task.typical(sz.product(self.channels.inner(x))) for x in far
        )

    def _widest(self, x: Value) -> int:
        return min(self.lanes, max(self.inner(x), default=1))

    def _bytes(self, run: range, width: int) -> int:
        """Of the buffers of one vector."""
        own = (x for x in self.values.kept if x not in self.values.in_place)
        held = (*self.node.bodies[0].inputs, *own, *self.copied(run))
        return sum(
            self.task.typical(Value(self.inner(x), x.dtype).nbytes)
            * (width if self.has_lanes(x, run) else 1)
            for x in held
        )

    def copied(self, run: range) -> list[Value]:
        """What is the same on every trip and would be gathered: it is copied before the first."""
        fixed = ((x, x.node.inputs) for x in self.values.fixed if x.node and x.op == Copy())
        return [x for x, reads in fixed if any(self.is_scattered(y, run) for y in reads)]

    def width(self, knobs: Knobs) -> int:
        wanted = self.lanes * knobs["vectors"]
        return min(wanted, self.length) if isinstance(self.length, int) else wanted

    def choices(self) -> dict[str, list[int]]:
        return super().choices() | {"vectors": [1, 2, 4, 8], "block": _BLOCKS}

    def valid(self, knobs: Knobs) -> bool:
        return super().valid(knobs) and (
            knobs["block"] == knobs["vectors"] == 1
            or self._bytes(self.run, self.width(knobs)) * knobs["block"] <= _SCRATCH_BYTES
        )

    def guess(self) -> Knobs:
        knobs = super().guess() | {"vectors": 1, "block": 1}
        length, outers = map(self.task.typical, (self.length, self.outers))
        sums = any(isinstance(x.op, Reduce) for x in self.values.kept)

        def fits(**changes: int) -> bool:
            width, block = self.width(knobs | changes), (knobs | changes)["block"]
            busy = outers * math.ceil(length / width) >= knobs["threads"] * block
            return busy and self._bytes(self.run, width) * block <= _NEAR_BYTES

        # A sum is a chain, and it takes several at once to keep the adders busy.
        for vectors in (2, 4) if sums and (self.target.registers > 16 or not self.run) else (2,):
            whole = not self.run or length % (self.lanes * vectors) == 0
            if whole and fits(vectors=vectors):
                knobs["vectors"] = vectors
        return knobs | {"block": max((n for n in _BLOCKS if fits(block=n)), default=1)}

    def write(self, code: Builder, knobs: Knobs) -> None:
        def write(width: int) -> None:
            code.held.clear()
            _Vectors(self, code, width, knobs).write()

        width = self.width(knobs)
        try:
            with code.scoped():
                code.if_at_most(width, self.length, partial(write, width), partial(write, 1))
        except Divergent:
            write(1)


class _Vectors(Steps):
    template: ScanRows

    def __init__(self, template: ScanRows, code: Builder, width: int, knobs: Knobs) -> None:
        super().__init__(template, code)
        self.width, self.block, self.threads = width, knobs["block"], knobs["threads"]
        self.inner_width = template.lanes * knobs["vectors"]
        self.across = sz.ceildiv(template.length, width)
        self.vectors = template.outers * self.across
        self.member: Size = 0  # Which of the block's vectors the code is for.
        self.column: Size = 0  # Where in the run that starts.
        self.lane: Size = 0

    def write(self) -> None:
        code, template, vectors = self.code, self.template, self.vectors
        assert template.loop.trips is not None
        with shared(code, self.threads, self.threads) as thread:
            begin, count = portion(code, vectors, thread, self.threads)
            self.reserve()
            copied = template.copied(template.run)
            self.buffers |= {x: self.allocate(x) for x in copied}
            with code.loop(sz.ceildiv(count, self.block)) as block:
                members = code.name(
                    sz.minimum(count - block * self.block, self.block), 1, self.block
                )
                first = begin + block * self.block
                with self._members(first, members):
                    self.start()
                    for x in copied:
                        self.fill(x, x)
                with code.loop(template.loop.trips) as trip, self._members(first, members):
                    self.trip(trip)
                with self._members(first, members):
                    self.finish()

    @contextmanager
    def _members(self, first: Size, count: Size) -> Iterator[None]:
        """A loop over the vectors of a block. The last of a run moves back to end at its end."""
        code, template = self.code, self.template
        with code.loop(count) as self.member:
            vector = code.name(first + self.member, 0, self.vectors - 1)
            outer, column = unflatten(vector, (template.outers, self.across))
            last = template.length - self.width
            exact = template.length % self.width == 0
            column = column * self.width if exact else sz.minimum(column * self.width, last)
            self.column = code.name(column, 0, last)
            extents, run = self.channels.extents, template.run
            others = [1 if c in run else n for c, n in enumerate(extents)]
            pairs = zip(unflatten(outer, others), others, strict=True)
            self.point = tuple(code.name(i, 0, n - 1) for i, n in pairs)
            self.point = self._at(self.column)
            yield

    def _at(self, column: Size) -> Index:
        run = self.template.run
        within = unflatten(column, self.channels.extents[run.start : run.stop])
        return (*self.point[: run.start], *within, *self.point[run.stop :])

    def _width(self, x: Value) -> int:
        return self.width if self.template.has_lanes(x, self.template.run) else 1

    def _count(self, x: Value) -> int:
        return math.prod(self.template.inner(x)) * self._width(x)

    def _lasts(self, x: Value) -> bool:
        """Whether each vector of a block needs a buffer of its own."""
        return x not in self.values.kept or x in self.values.in_place

    def allocate(self, x: Value) -> Memory:
        return aligned_stack(
            self.code, x.dtype, self._count(x) * (self.block if self._lasts(x) else 1)
        )

    def slot(self, x: Value, place: Size) -> Size:
        start = self.member * self._count(x) if self._lasts(x) else 0
        return start + (place * self.width + self.lane if self._width(x) > 1 else place)

    def each(self, x: Value, visit: Visit) -> None:
        code, inner = self.code, self.template.inner(x)
        if self._width(x) == 1:
            axes: list[int | None] = [k for k in reversed(range(x.rank)) if inner[k] > 1]
            ways = [partial(self._along, x, axis, visit) for axis in axes or [None]]
            self._best(ways)
            return
        last = self.template.length - 1
        with ExitStack() as loops:
            index = tuple(loops.enter_context(code.loop(n)) for n in inner)
            with code.lanes(self.column, self.width, 0, last) as (column, self.lane):
                visit(self.channels.index(x, self._at(column), index), None)

    def compute(self, x: Value) -> None:
        usual = partial(super().compute, x)
        if not isinstance(x.op, Reduce) or self._width(x) > 1:
            usual()
        elif max(self.template.inner(x)) < self.template.lanes // 2:
            self._reduce_along(x)
        else:
            self._best([usual, partial(self._reduce_along, x)])

    def _best(self, ways: Sequence[Callable[[], None]]) -> None:
        """Writes the first of those with the fewest gathers."""
        code, found = self.code, []
        before = code.gathers
        for way in ways:
            code.gathers = before
            with code.block() as statements:
                way()
            found.append((code.gathers, statements))
            if code.gathers == before:
                break
        code.gathers, statements = min(found, key=lambda pair: pair[0])
        code.blocks[-1] += statements

    def _along(self, x: Value, axis: int | None, visit: Visit) -> None:
        """Vectors lie along an inner axis."""
        inner = self.template.inner(x)

        def body(at: Lanes) -> None:
            own = index if axis is None else with_axis(index, axis, at.column)
            visit(self.channels.index(x, self.point, own), at.fresh)

        with ExitStack() as loops:
            extents = (1 if k == axis else n for k, n in enumerate(inner))
            index = tuple(loops.enter_context(self.code.loop(n)) for n in extents)
            sweep(self.code, 1 if axis is None else inner[axis], self.inner_width, body)

    def _reduce_along(self, x: Value) -> None:
        """Vectors lie along what is reduced, and their lanes are combined at the end."""

        def store(index: Index, _: Term | None) -> None:
            self.code.store(self.buffers[x], self.position(x, index), self._folded(x, index))

        self._along(x, None, store)
        self.code.held[x] = partial(self.load, x)

    def _folded(self, x: Value, index: Index) -> Term:
        assert x.node and isinstance(x.op, Reduce)
        code, depth, combine = self.code, x.op.depth, COMBINE[x.op.function]
        window = self.template.inner(x.node.inputs[0])[-depth:]
        axis = max(range(depth), key=lambda k: (min(window[k], self.template.lanes), k))
        width = min(self.inner_width, window[axis])
        dtype = accumulator(x, math.prod(window) // width)
        totals = code.stack(dtype, width)
        with code.vector(width) as (_, lane):
            code.store(totals, lane, literal(code, identity(x.op.function, dtype), dtype))

        def add(at: Lanes) -> None:
            total = code.load(totals, at.lane)
            more = self.combined(x, total, (*index[:-depth], *with_axis(within, axis, at.column)))
            code.store(totals, at.lane, more if at.fresh is None else at.fresh.pick(more, total))

        with ExitStack() as loops:
            extents = (1 if k == axis else n for k, n in enumerate(window))
            within = [loops.enter_context(code.loop(n)) for n in extents]
            sweep(code, window[axis], width, add)
        return across_lanes(code, totals, width, combine).to(x.dtype)
