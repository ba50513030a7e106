"""Writes a nest of loops as a kernel. The elements come from the operators, as in any template.

The innermost loop runs in vectors, and a reduction keeps its innermost tile in registers.
A padded row computes the last real one again, and stores nothing in an output.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import product, takewhile
from math import prod
from typing import NamedTuple, TypeAlias

from ...codegen import Builder, Target
from ...codegen.statements import Divergent, Memory, Variable
from ...ir import Index, Size, Symbol, Value
from ...ir import sizes as sz
from ...ir.indexing import flatten
from ...ops.reductions import COMBINE, identity
from ...ops.terms import Term, literal
from ..segments import SEGMENT
from .nests import Access, Loop, Merge, Reset, Step, Temporary, Update, span
from .stages import Axis, Element, Operand, Output, Reduction, Stage, Stages

Trips: TypeAlias = dict[Symbol, Size]  # The index of each loop so far.


class Vector(NamedTuple):
    """Neighbouring trips of a loop, from the one in `trips` on."""

    trips: Trips
    loop: Symbol
    width: int


class Place(NamedTuple):
    """Where a step is being written."""

    step: Step
    trips: Trips
    inside: dict[Symbol, Size]  # The index of each axis in the task's own tensors.


def register_tile(loops: Sequence[Loop], step: Step, target: Target) -> tuple[int, int]:
    """How many of the last loops sum into one tile, and how many of those are the tile's own."""
    own, lanes = sz.symbols(*step.target.index), target.lanes(step.stage.element.value.dtype)
    inner = list(takewhile(lambda x: len(x.body) == 1 and not x.parallel, reversed(loops[1:])))
    tile = list(takewhile(lambda loop: loop.symbol in own, inner))
    summed = list(takewhile(lambda loop: loop.symbol not in own, inner[len(tile) :]))
    vectors = prod(-(-loop.extent // (lanes if loop is tile[0] else 1)) for loop in tile)
    if not isinstance(step, Update | Merge) or step.guards or vectors > target.registers:
        return 0, 0
    return (len(summed) + len(tile), len(tile)) if summed else (0, 0)


class Writer(Builder):
    def __init__(self, stages: Stages, target: Target, threads: int, panel: int) -> None:
        """`panel` is how many columns of a packed weight lie side by side."""
        super().__init__(stages.task.graph, stages.task.symbols)
        self.stages, self.target, self.threads, self.panel = stages, target, threads, panel
        self._names = {stage: f"s{number}" for number, stage in enumerate(stages.all)}
        self._held: dict[str, tuple[Memory, Temporary]] = {}
        self._offsets: dict[Axis, Size] = {}  # Where the chunk starts, along symbolic rows.
        self._tiles: dict[Loop, tuple[Sequence[Loop], Sequence[Loop], Step]] = {}
        self._place: Place | None = None

    def run(self, root: Loop) -> None:
        for loops, step in root.steps():
            count, own = register_tile(loops, step, self.target)
            if count:
                split = len(loops) - own
                self._tiles[loops[-count]] = loops[-count:split], loops[split:], step
        with ExitStack() as chunks:
            for axis in (x for x in self.stages.rows if not isinstance(x.extent, int)):
                chunk = chunks.enter_context(self.loop(sz.ceildiv(axis.extent, axis.stated)))
                self._offsets[axis] = self.name(chunk * axis.stated, 0, axis.extent - 1)
            self._body(root, {})

    def read(self, value: Value, index: Index) -> Term:
        if place := self._place:
            element = Element(value, flatten(index, value.shape))
            stage, column = self.stages.find(element, place.step.stage, place.inside) or (None, 0)
            if stage and stage is self.stages.weight:
                return self._weight(stage, place)
            if stage and (name := self._names[stage]) in self._held:
                own = self.stages.rows if isinstance(stage, Reduction) else stage.axes
                at = {axis: sz.substitute(place.step.indices[axis], place.trips) for axis in own}
                index = tuple(at.get(axis, column) for axis in stage.axes)
                return self.load(*self._cell(Access(name, index), place.trips)).to(value.dtype)
        return super().read(value, index)

    def _weight(self, stage: Stage, place: Place) -> Term:
        *others, last = stage.axes
        column = sz.substitute(place.step.indices[last], place.trips)
        row = flatten([place.inside[x.symbol] for x in others], [x.extent for x in others])
        panel, column = sz.divide(column, self.panel)
        panel_rows = sz.product(axis.extent for axis in others)
        position = (panel * panel_rows + row) * self.panel + column
        return self.load(self.memory[stage.element.value], position)

    def _cell(self, access: Access, trips: Trips) -> tuple[Memory, Size]:
        memory, temporary = self._held[access.buffer]
        pairs = zip(access.index, temporary.origin, strict=True)
        index = [sz.substitute(i, trips) - sz.substitute(start, trips) for i, start in pairs]
        return memory, flatten(index, temporary.shape)

    def _body(self, loop: Loop, trips: Trips) -> None:
        for x in loop.temporaries:
            self._held[x.name] = self.stack(x.dtype, prod(x.shape)), x
        for part in loop.body:
            if isinstance(part, Step):
                self._single(part, Vector(trips, loop.symbol, 1))
            elif part not in self._tiles or not self._attempt(partial(self._tile, part, trips)):
                self._loop(part, trips)

    def _attempt(self, write: Callable[[], None]) -> bool:
        """Writes nothing if the lanes of a vector would part."""
        try:
            with self.block() as statements:
                write()
        except Divergent:
            return False
        self.blocks[-1] += statements
        return True

    def _loop(self, loop: Loop, trips: Trips) -> None:
        (step, *others) = loop.body
        is_innermost = isinstance(step, Step) and not others and not loop.parallel
        if is_innermost and self._attempt(partial(self._vectors, loop, trips)):
            return
        with self._trips(loop) as i:
            inner = trips | {loop.symbol: i}
            self._guarded(self._rows_left(loop, inner), partial(self._body, loop, inner))

    @contextmanager
    def _trips(self, loop: Loop) -> Iterator[Size]:
        """Where the last trips may have no rows, threads take the trips in turns."""
        threads = min(self.threads, loop.extent) if loop.parallel else 1
        with self.loop(threads, parallel=True) as thread:
            first, end = (loop.extent * n // threads for n in (thread, thread + 1))
            count = sz.ceildiv(loop.extent - thread, threads) if self._offsets else end - first
            with self.loop(count) as i:
                trip = thread + i * threads if self._offsets else first + i
                yield self.name(trip, 0, loop.extent - 1) if threads > 1 else i

    def _rows_left(self, loop: Loop, trips: Trips) -> list[Size]:
        """Sizes that are negative in a trip whose rows all lie past the end of a symbolic axis.

        What is skipped leaves junk in padded rows, on which an operator that can fail might.
        """
        steps = [step for _, step in loop.steps() if not isinstance(step.stage, Operand)]
        limits = []
        for axis, offset in () if self.stages.task.fallible else self._offsets.items():
            starts = {span(step.indices[axis], frozenset(trips))[0] for step in steps}
            if len(starts) == 1 and loop.symbol in sz.symbols(*starts):
                limits.append(axis.extent - 1 - offset - sz.substitute(starts.pop(), trips))
        return limits

    def _guarded(
        self, guards: Sequence[Size], yes: Callable[[], object], no: Callable[[], object] = list
    ) -> None:
        self.if_at_most(0, reduce(sz.minimum, guards, 0), yes, no)

    def _vectors(self, loop: Loop, trips: Trips) -> None:
        (step,) = loop.body
        assert isinstance(step, Step)
        if loop.symbol not in sz.symbols(*step.target.index):
            raise Divergent
        lanes = self.target.lanes(step.stage.element.value.dtype)
        whole, rest = divmod(loop.extent, lanes)
        if whole:
            with self.loop(whole) as i:
                self._single(step, Vector(trips | {loop.symbol: i * lanes}, loop.symbol, lanes))
        if rest:
            self._single(step, Vector(trips | {loop.symbol: whole * lanes}, loop.symbol, rest))

    def _single(self, step: Step, vector: Vector) -> None:
        """Writes a step for one vector if its guards hold in all lanes, and else lane by lane."""

        def write(clamps: bool) -> None:
            with self._entering(step, vector, clamps) as place:
                self._store(place)

        def scalars() -> None:
            trips, loop, width = vector
            with self.loop(width) as i:
                self._single(step, Vector(trips | {loop: trips[loop] + i}, loop, 1))

        guards, is_output = list(step.guards), isinstance(step.stage, Output)
        guards += self._limits(step) if is_output else []
        whole = partial(self._versions, step, [vector], write)
        self._guarded(
            self._in_all_lanes(guards, [vector]),
            partial(write, False) if is_output else whole,
            scalars if vector.width > 1 else list,
        )

    def _limits(self, step: Step) -> list[Size]:
        """For each padded axis, a size that is negative in its padding."""
        padded = (axis for axis in step.indices if self._is_padded(axis))
        return [x.extent - 1 - self._offsets.get(x, 0) - step.indices[x] for x in padded]

    def _is_padded(self, axis: Axis) -> bool:
        return axis in self.stages.rows and axis.stated != axis.extent

    def _in_all_lanes(self, guards: Sequence[Size], vectors: Sequence[Vector]) -> list[Size]:
        """Sizes that are negative unless the guards hold throughout."""
        found: dict[Size, None] = {}
        for guard, (trips, loop, width) in product(guards, vectors):
            if width == 1:
                found[sz.substitute(guard, trips)] = None
                continue
            lane = Symbol("lane", 0, width - 1)
            inner = sz.substitute(guard, trips | {loop: trips[loop] + lane.size})
            if sz.stride(inner, lane) is None:
                raise Divergent
            found |= {sz.substitute(inner, {lane: end}): None for end in (0, width - 1)}
        return list(found)

    def _versions(
        self, step: Step, vectors: Sequence[Vector], write: Callable[[bool], None]
    ) -> None:
        """A vector that may reach into the padding has to gather. One that does not, need not."""
        before = self.gathers
        with self.block() as clamped:
            write(True)
        loop = vectors[0].loop
        limits = [x for x in self._limits(step) if vectors[0].width > 1 and loop in sz.symbols(x)]
        inside = self._in_all_lanes(limits, vectors) if self.gathers > before else []
        if inside:
            self._guarded(inside, partial(write, False), lambda: self.blocks[-1].extend(clamped))
        else:
            self.blocks[-1] += clamped

    @contextmanager
    def _entering(self, step: Step, vector: Vector, clamps: bool) -> Iterator[Place]:
        """Without `clamps`, the vector lies inside the axes that it runs along."""
        trips, loop, width = vector
        strides = {x: sz.stride(i, loop) if width > 1 else 0 for x, i in step.indices.items()}

        def index(axis: Axis, trips: Trips) -> Size:
            return self._offsets.get(axis, 0) + sz.substitute(step.indices[axis], trips)

        # Only an index with its true range lets a view's divisions cancel.
        ranged = [x for x in step.indices if x.stated != x.extent]
        along = next((x for x in ranged if strides[x] == 1 and not clamps), None)
        bounds = (index(along, trips), 0, along.extent - 1) if along else (0, 0, width - 1)
        with self.lanes(bounds[0], width, *bounds[1:]) as (j, lane):
            trips = trips | {loop: trips[loop] + lane} if width > 1 else trips
            inside = {axis.symbol: index(axis, trips) for axis in step.indices}
            for axis in ranged:
                i, last = inside[axis.symbol], axis.extent - 1
                if axis is along:
                    inside[axis.symbol] = j
                elif self._is_padded(axis) or strides[axis] == 0:
                    inside[axis.symbol] = self.name(sz.minimum(i, last), 0, last)
            self._place = Place(step, trips, inside)
            try:
                yield self._place
            finally:
                self._place = None

    def _store(self, place: Place) -> None:
        step, stage = place.step, place.step.stage
        if isinstance(stage, Output):
            self.write(*stage.element.at(place.inside))
            return
        memory, position = self._cell(step.target, place.trips)
        if not isinstance(stage, Reduction):
            term = self.read_flat(*stage.element.at(place.inside))
        elif isinstance(step, Reset) or (isinstance(step, Merge) and step.replaces):
            term = self._first(place, memory.dtype)
        else:
            term = self._combined(place, self.load(memory, position))
        self.store(memory, position, term)

    def _first(self, place: Place, dtype: str) -> Term:
        step = place.step
        if isinstance(step, Merge):
            return self.load(*self._cell(step.source, place.trips))
        assert isinstance(step.stage, Reduction)
        return literal(self, identity(step.stage.function, dtype), dtype)

    def _combined(self, place: Place, total: Term) -> Term:
        step, stage = place.step, place.step.stage
        assert isinstance(stage, Reduction)
        if isinstance(step, Merge):
            terms = [self.load(*self._cell(step.source, place.trips))]
        else:
            terms = [self.read_flat(*factor.at(place.inside)) for factor in stage.factors]
        first, *second = (self.keep(term.to(total.dtype)) for term in terms)
        return first.fma(*second, total) if second else COMBINE[stage.function](total, first)

    def _tile(self, outermost: Loop, trips: Trips) -> None:
        """The totals start from nothing, so a long sum in float32 is one of short segments."""
        summed, tile, step = self._tiles[outermost]
        stage = step.stage
        assert isinstance(stage, Reduction)
        is_short = isinstance(step, Update) and prod(x.extent for x in summed) <= SEGMENT
        held = self._held[step.target.buffer][0].dtype
        dtype = stage.element.value.dtype if is_short else held
        lanes, last = self.target.lanes(stage.element.value.dtype), (tile or summed)[-1]
        symbols = [x.symbol for x in tile]
        starts = product(*(range(0, x.extent, lanes if x is last else 1) for x in tile))
        vectors = [
            Vector(
                trips | {x.symbol: 0 for x in summed} | dict(zip(symbols, start, strict=True)),
                last.symbol,
                min(lanes, last.extent - start[-1]) if tile else 1,
            )
            for start in starts
        ]

        def write(clamps: bool) -> None:
            totals = [Variable(self, dtype, vector.width) for vector in vectors]
            for total in totals:
                total.set(literal(self, identity(stage.function, dtype), dtype))
            with ExitStack() as loops:
                k = {x.symbol: loops.enter_context(self.loop(x.extent)) for x in summed}
                for vector, total in zip(vectors, totals, strict=True):
                    with self._entering(
                        step, vector._replace(trips=vector.trips | k), clamps
                    ) as at:
                        total.set(self._combined(at, total.get()))
            for vector, total in zip(vectors, totals, strict=True):
                with self._entering(step, vector, clamps) as at:
                    address = self._cell(step.target, at.trips)
                    whole = COMBINE[stage.function](self.load(*address), total.get().to(held))
                    self.store(*address, whole)

        self._versions(step, vectors, write)
