"""The part of a planar stencil's input that one unit of work reads, laid out in a tile."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from ....codegen import Builder
from ....codegen.statements import Memory
from ....ir import Index, Size
from ....ir.indexing import flatten
from ....ir.sizes import at_most
from ....ops.terms import Term, literal
from ..loops import Lanes, aligned_stack, sweep
from ..shuffles import shuffled
from .geometry import Stencil


@dataclass
class StagedInput:
    """Its layout is [*the base's outer axes, phase, place in that phase]."""

    stencil: Stencil
    line: int | None
    steps: list[list[int]]
    sides: Mapping[int | None, int]  # Of the unit, along the lines and along the last axis.

    def __post_init__(self) -> None:
        stencil = self.stencil
        self.lanes = stencil.target.lanes(stencil.dtype)
        self.entry = stencil.taps.entry_of(stencil.last) or 0
        self.stride = self.steps[self.entry][stencil.last]
        *self.box, length = map(stencil.task.typical, self._spans(self.sides))
        self.phase = -(-length // (self.stride * self.lanes)) * self.lanes
        self.whole = at_most(stencil.taps.base.shape[self.entry], length)
        self.whole &= at_most(stencil.shape[stencil.last], self.sides[stencil.last])
        # A line is copied in whole vectors, which may reach beyond the part that is wanted.
        self.margin = 0 if self.whole and self._origin == 0 else 2 * self.lanes
        self.pitch = self.stride * self.phase + 2 * self.margin
        self.count = (math.prod(self.box) + (self.stride > 1)) * self.pitch
        self.nbytes = self.count * np.dtype(stencil.dtype).itemsize

    @property
    def _origin(self) -> Size:
        """Where a line starts in the base, whichever line it is."""
        moving = self.steps[self.entry][: self.stencil.last]
        return 1 if any(moving) else self.stencil.taps.at((0,) * len(self.steps[0]))[self.entry]

    def _spans(self, sides: Mapping[int | None, Size]) -> list[Size]:
        """How far along each axis of the base so many outputs read."""
        extents = dict([*sides.items(), *self.stencil.window.items()])
        return [
            1 + sum(step * (extents.get(k, 1) - 1) for k, step in enumerate(steps))
            for steps in self.steps[: self.entry + 1]
        ]

    def allocate(self, code: Builder) -> Memory:
        """It is cleared, since what lay there might be denormals, which are slow to sum."""
        memory = aligned_stack(code, self.stencil.dtype, self.count)
        with code.loop(self.count // self.lanes) as i, code.vector(self.lanes) as (_, lane):
            code.store(memory, i * self.lanes + lane, literal(code, 0, memory.dtype))
        return memory

    def fill(
        self, code: Builder, memory: Memory, corner: Index, lines: Size, columns: Size
    ) -> None:
        base, origin = self.stencil.taps.base, self.stencil.taps.at(corner)
        *spans, length = self._spans({self.line: lines, self.stencil.last: columns})
        first, ahead = origin[self.entry], self.pitch if self.stride > 1 else 0

        def copy(at: Lanes) -> None:
            element = code.read(base, (*outer, at.column, *origin[self.entry + 1 :]))
            code.store(memory, line + ahead + at.column - first, element)

        with self._lines(code, spans) as (places, line):
            outer = [code.name(origin[k] + i, 0, base.shape[k] - 1) for k, i in enumerate(places)]
            within = (first, first + length) if self.margin else None
            sweep(code, base.shape[self.entry], self.lanes, copy, within=within)
        # A load that spans recent stores waits for them. So all lines come first, each one place
        # further on than it belongs, and are then moved back as they are split.
        if ahead:
            with self._lines(code, spans) as (_, line):
                self._split(code, memory, line + ahead, line)

    @contextmanager
    def _lines(self, code: Builder, spans: list[Size]) -> Iterator[tuple[list[Size], Size]]:
        with ExitStack() as loops:
            places = [loops.enter_context(code.loop(n)) for n in spans]
            yield places, flatten(places, self.box) * self.pitch + self.margin

    def _split(self, code: Builder, memory: Memory, source: Size, line: Size) -> None:
        stride, lanes = self.stride, self.lanes
        with code.loop(self.phase // lanes) as i, code.vector(self.lanes) as (_, lane):
            places = (source + (i * stride + k) * lanes + lane for k in range(stride))
            vectors = [code.keep(code.load(memory, place)) for place in places]
            for phase in range(stride):
                picked = shuffled(vectors, range(phase, stride * lanes, stride))
                code.store(memory, line + phase * self.phase + i * lanes + lane, picked)

    def load(self, code: Builder, memory: Memory, corner: Index, index: Index) -> Term:
        """The taps for a vector of outputs from `index` on."""
        offsets = [i - j for i, j in zip(index, corner, strict=True)]
        *outer, column = (
            sum(step * i for step, i in zip(steps, offsets, strict=True))
            for steps in self.steps[: self.entry + 1]
        )
        line = flatten(outer, self.box) * self.pitch + self.margin
        first = line + column % self.stride * self.phase + column // self.stride
        with code.vector(self.lanes) as (_, lane):
            return code.keep(code.load(memory, first + lane))
