"""Writes the loops of a nest: the innermost in vectors, and a reduction's tile in registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import product, takewhile
from math import prod

from ...codegen import Target
from ...codegen.statements import Divergent, Variable
from ...ir import Size, Symbol
from ...ir import sizes as sz
from ...ops.reductions import COMBINE, identity
from ...ops.terms import literal
from ..cpu.shuffles import transposed
from ..segments import SEGMENT
from .nests import Loop, Merge, Step, Update, span
from .stages import Operand, Output, Reduction
from .steps import StepBuilder, Trips, Vector


def lanes_of(step: Step, target: Target) -> int:
    return target.lanes(step.stage.element.value.dtype)


def register_tile(
    loops: Sequence[Loop], step: Step, target: Target
) -> tuple[list[Loop], list[Loop]]:
    """The last loops around a step, if they fill a tile of registers: the sum's, and its own."""
    own, lanes = sz.symbols(*step.target.at), lanes_of(step, target)
    inner = list(takewhile(_is_plain, reversed(loops[1:])))
    tile = list(takewhile(lambda loop: loop.symbol in own, inner))
    summed = list(takewhile(lambda loop: loop.symbol not in own, inner[len(tile) :]))
    vectors = prod(-(-loop.extent // (lanes if loop is tile[0] else 1)) for loop in tile)
    fits = isinstance(step, Update | Merge) and not step.guards and vectors <= target.registers
    return (summed[::-1], tile[::-1]) if fits and summed else ([], [])


def has_squares(loops: Sequence[Loop], step: Step, target: Target) -> bool:
    """Whether the last two loops around a step transpose an operand, and are a vector long."""
    stage, index = step.stage, step.target.at
    if not isinstance(stage, Operand) or not stage.is_strided or step.guards or len(loops) < 3:
        return False
    return stage.element.value.dtype != "bool" and all(
        _is_plain(loop) and loop.extent >= lanes_of(step, target) and sz.stride(i, loop.symbol) == 1
        for loop, i in zip(loops[-2:], index[-2:], strict=True)
    )


def _is_plain(loop: Loop) -> bool:
    return len(loop.body) == 1 and not loop.parallel


class Writer:
    def __init__(self, code: StepBuilder, threads: int) -> None:
        self.code, self.target, self.threads = code, code.target, threads
        # Ways to write a loop with all that is in it. They may raise `Divergent`.
        self._wholes: dict[Loop, Callable[[Trips], None]] = {}

    def run(self, root: Loop) -> None:
        """Along a symbolic axis the nest runs again and again, on chunks of the stated length."""
        code = self.code
        for loops, step in root.steps():
            summed, tile = register_tile(loops, step, self.target)
            if _is_plain(loops[-1]) and loops[-1].symbol in sz.symbols(*step.target.at):
                self._wholes[loops[-1]] = partial(self._vectors, loops[-1], step)
            if summed:
                self._wholes[summed[0]] = partial(self._tile, summed, tile, step)
            if has_squares(loops, step, self.target):
                self._wholes[loops[-2]] = partial(self._squares, loops[-2], loops[-1], step)
        with ExitStack() as chunks:
            for axis in (x for x in code.stages.rows if not isinstance(x.extent, int)):
                chunk = chunks.enter_context(code.loop(sz.ceildiv(axis.extent, axis.stated)))
                code.offsets[axis] = code.name(chunk * axis.stated, 0, axis.extent - 1)
            self._body(root, {})

    def _body(self, loop: Loop, trips: Trips) -> None:
        for temporary in loop.temporaries:
            self.code.hold(temporary)
        for part in loop.body:
            if isinstance(part, Step):
                self._single(part, Vector(trips, loop.symbol, 1))
            elif not self._as_a_whole(part, trips):
                with self._trips(part) as i:
                    inner = trips | {part.symbol: i}
                    self._guarded(self._rows_left(part, inner), partial(self._body, part, inner))

    def _as_a_whole(self, loop: Loop, trips: Trips) -> bool:
        if loop not in self._wholes:
            return False
        try:
            with self.code.scoped():
                self._wholes[loop](trips)
        except Divergent:
            return False
        return True

    @contextmanager
    def _trips(self, loop: Loop) -> Iterator[Size]:
        """Where the last trips may have no rows, threads take the trips in turns."""
        code, threads = self.code, min(self.threads, loop.extent) if loop.parallel else 1
        with code.loop(threads, parallel=True) as thread:
            first, end = (loop.extent * n // threads for n in (thread, thread + 1))
            count = sz.ceildiv(loop.extent - thread, threads) if code.offsets else end - first
            with code.loop(count) as i:
                trip = thread + i * threads if code.offsets else first + i
                yield code.name(trip, 0, loop.extent - 1) if threads > 1 else i

    def _rows_left(self, loop: Loop, trips: Trips) -> list[Size]:
        """Sizes that are negative in a trip whose rows all lie past the end of a symbolic axis.

        What is skipped leaves junk in padded rows, on which an operator that can fail might.
        """
        steps = [step for _, step in loop.steps() if not isinstance(step.stage, Operand)]
        limits = []
        for axis, offset in () if self.code.stages.task.fallible else self.code.offsets.items():
            starts = {span(step.indices[axis], frozenset(trips))[0] for step in steps}
            if len(starts) == 1 and loop.symbol in sz.symbols(*starts):
                limits.append(axis.extent - 1 - offset - sz.substitute(starts.pop(), trips))
        return limits

    def _guarded(
        self, guards: Sequence[Size], yes: Callable[[], object], no: Callable[[], object] = list
    ) -> None:
        self.code.if_at_most(0, reduce(sz.minimum, [0, *guards]), yes, no)

    def _vectors(self, loop: Loop, step: Step, trips: Trips) -> None:
        lanes = lanes_of(step, self.target)
        whole, rest = divmod(loop.extent, lanes)
        if whole:
            with self.code.loop(whole) as i:
                self._single(step, Vector(trips | {loop.symbol: i * lanes}, loop.symbol, lanes))
        if rest:
            self._single(step, Vector(trips | {loop.symbol: whole * lanes}, loop.symbol, rest))

    def _single(self, step: Step, vector: Vector) -> None:
        """Writes a step for one vector if its guards hold in all lanes, and else lane by lane."""

        def write(clamps: bool) -> None:
            with self.code.entering(step, vector, clamps) as place:
                self.code.perform(place)

        def scalars() -> None:
            trips, loop, width = vector
            with self.code.loop(width) as i:
                self._single(step, Vector(trips | {loop: trips[loop] + i}, loop, 1))

        guards, whole = list(step.guards), partial(self._versions, step, [vector], write)
        if isinstance(step.stage, Output):  # It has no room for padding.
            guards, whole = guards + self.code.limits(step), partial(write, False)
        self._guarded(_in_all_lanes(guards, [vector]), whole, scalars if vector.width > 1 else list)

    def _versions(
        self, step: Step, vectors: Sequence[Vector], write: Callable[[bool], None]
    ) -> None:
        """A vector that may reach into the padding has to gather. One that does not, need not."""
        code, (_, loop, width), before = self.code, vectors[0], self.code.gathers
        with code.block() as clamped:
            write(True)
        limits = [x for x in code.limits(step) if width > 1 and loop in sz.symbols(x)]
        if code.gathers > before and limits:
            inside = _in_all_lanes(limits, vectors)
            self._guarded(inside, partial(write, False), lambda: code.blocks[-1].extend(clamped))
        else:
            code.blocks[-1] += clamped

    def _squares(self, rows: Loop, columns: Loop, step: Step, trips: Trips) -> None:
        """Reads vectors along the rows' loop, and turns them in registers. The last moves back."""
        code, lanes = self.code, lanes_of(step, self.target)
        with ExitStack() as squares:
            for loop in columns, rows:
                i = squares.enter_context(code.loop(-(-loop.extent // lanes)))
                last = loop.extent - lanes
                trips = trips | {loop.symbol: code.name(sz.minimum(i * lanes, last), 0, last)}
            lines, before = [], code.gathers
            for k in range(lanes):
                moved = trips | {columns.symbol: trips[columns.symbol] + k}
                with code.entering(step, Vector(moved, rows.symbol, lanes), True) as place:
                    lines.append(code.keep(code.element(place)))
            if code.gathers > before:
                raise Divergent
            for k, line in enumerate(transposed(lines, lanes, lanes)):
                moved = trips | {rows.symbol: trips[rows.symbol] + k}
                with code.entering(step, Vector(moved, columns.symbol, lanes), True) as place:
                    code.store(*code.cell(step.target, place.trips), line)

    def _tile(self, summed: list[Loop], tile: list[Loop], step: Step, trips: Trips) -> None:
        """The totals start from nothing, so a long sum in float32 is one of short segments."""
        code, stage, held = self.code, step.stage, self.code.held_as(step.target)
        assert isinstance(stage, Reduction)
        is_short = isinstance(step, Update) and prod(x.extent for x in summed) <= SEGMENT
        dtype = stage.element.value.dtype if is_short else held
        lanes, last = lanes_of(step, self.target), (tile or summed)[-1]
        trips, symbols = trips | {x.symbol: 0 for x in summed}, [x.symbol for x in tile]
        vectors = [
            Vector(
                trips | dict(zip(symbols, start, strict=True)),
                last.symbol,
                min(lanes, last.extent - start[-1]) if tile else 1,
            )
            for start in product(*(range(0, x.extent, lanes if x is last else 1) for x in tile))
        ]

        def write(clamps: bool) -> None:
            totals = [Variable(code, dtype, vector.width) for vector in vectors]
            for total in totals:
                total.set(literal(code, identity(stage.function, dtype), dtype))
            with ExitStack() as loops:
                k = {x.symbol: loops.enter_context(code.loop(x.extent)) for x in summed}
                for vector, total in zip(vectors, totals, strict=True):
                    with code.entering(step, vector._replace(trips=vector.trips | k), clamps) as at:
                        total.set(code.combined(at, total.get()))
            for vector, total in zip(vectors, totals, strict=True):
                with code.entering(step, vector, clamps) as at:
                    cell = code.cell(step.target, at.trips)
                    code.store(
                        *cell, COMBINE[stage.function](code.load(*cell), total.get().to(held))
                    )

        self._versions(step, vectors, write)


def _in_all_lanes(guards: Sequence[Size], vectors: Sequence[Vector]) -> list[Size]:
    """Sizes of which one is negative unless the guards hold throughout."""
    found: dict[Size, None] = {}
    for guard, (trips, loop, width) in product(guards, vectors):
        lane = Symbol("lane", 0, width - 1)
        inner = sz.substitute(
            guard, trips | {loop: trips[loop] + lane.size} if width > 1 else trips
        )
        if sz.stride(inner, lane) is None:
            raise Divergent
        found |= {sz.substitute(inner, {lane: end}): None for end in (0, width - 1)}
    return list(found)
