"""Reads the scheduled blocks as a nest of loops, whose indices are sizes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from ...frontend.te.parsing import Parser, key_of
from ...ir import Expr, Index, Size, Symbol
from ...ir import sizes as sz
from ...ir.indexing import flatten
from ...ops.expressions import implied
from ...ops.reductions import SHORT
from .stages import Axis, Declined, Output, Reduction, Stage, Stages

_SCRATCH_BYTES = 1 << 19  # For all temporaries. A kernel never allocates.


class Access(NamedTuple):
    buffer: str
    at: Index


@dataclass(frozen=True, eq=False)
class Step:
    """One block: it computes its stage's element at `indices`, where no guard is negative."""

    stage: Stage
    target: Access
    indices: dict[Axis, Size]
    guards: tuple[Size, ...]


class Reset(Step):
    """Starts a reduction."""


class Update(Step):
    """Takes one more element into a reduction."""


@dataclass(frozen=True, eq=False)
class Merge(Step):
    """Takes a partial result into a reduction, or with `replaces` copies a whole one."""

    source: Access
    replaces: bool


@dataclass(frozen=True)
class Temporary:
    """The part of a buffer that one trip of a loop writes."""

    name: str
    dtype: str
    origin: Index
    shape: tuple[int, ...]


@dataclass(eq=False)
class Loop:
    symbol: Symbol
    extent: int
    parallel: bool
    body: list[Loop | Step]
    temporaries: list[Temporary] = field(default_factory=list)

    @property
    def outline(self) -> str:
        """Equal for nests that give the same code, as many traces do."""
        parts = (
            x.outline if isinstance(x, Loop) else f"{x.target.buffer}{list(x.indices.values())}"
            for x in self.body
        )
        return f"{'parallel ' * self.parallel}{self.symbol} < {self.extent} ({', '.join(parts)})"

    def steps(self, outer: tuple[Loop, ...] = ()) -> Iterator[tuple[tuple[Loop, ...], Step]]:
        """Each with the loops around it."""
        for part in self.body:
            around = (*outer, self)
            yield from part.steps(around) if isinstance(part, Loop) else [(around, part)]


def nest_of(stages: Stages, module: Any) -> Loop:
    """A loop of one trip around all of a scheduled function."""
    reader = _Reader(stages)
    root = Loop(Symbol("root", 0, 0), 1, False, reader.read(module["main"].body.block.body))
    temporaries = _allocate(root, reader.reads)
    if sum(np.prod(x.shape) * np.dtype(x.dtype).itemsize for x in temporaries) > _SCRATCH_BYTES:
        raise Declined("its temporaries are too large")
    return root


def span(size: Size, outer: frozenset[Symbol]) -> tuple[Size, int]:
    """An index's least value and how many it spans, while only the `outer` loops stand still."""
    terms = sz.terms(size).items()
    fixed = {m: factor for m, factor in terms if m and all(x.symbols <= outer for x in m)}
    origin = Expr(fixed) if fixed else 0
    low, high = map(int, sz.interval(size - origin))
    return origin + low, high - low + 1


class _Reader:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.parser, self.numbers = stages, Parser({}), count()
        self.reads: dict[Step, set[str]] = {}

    def read(self, statement: Any) -> list[Loop | Step]:
        if isinstance(statement, tirx.SeqStmt):
            return [part for inner in statement.seq for part in self.read(inner)]
        if not isinstance(statement, tirx.For):
            return [self._step(statement)]
        first, extent = self.parser.size(statement.min), self.parser.size(statement.extent)
        if not isinstance(extent, int):
            raise Declined("the length of a loop varies")
        if extent == 1:
            self.parser.sizes[key_of(statement.loop_var)] = first
            return self.read(statement.body)
        symbol = Symbol(f"v{next(self.numbers)}", 0, extent - 1)
        self.parser.sizes[key_of(statement.loop_var)] = first + symbol.size
        parallel = statement.kind == tirx.ForKind.PARALLEL
        return [Loop(symbol, extent, parallel, self.read(statement.body))]

    def _step(self, realize: Any) -> Step:
        """TVM names what it derives from `s0`: blocks `s0_init`, buffers `s0_global`, `s0.rf`."""
        block, size = realize.block, self.parser.size
        if block.init is not None:
            raise Declined("a reduction has no loop")
        variables = [x.var for x in block.iter_vars]
        values = [size(x) for x in realize.iter_values]
        self.parser.sizes.update(zip(map(key_of, variables), values, strict=True))
        name = block.writes[0].source.name
        family = _family(name)
        stage = self.stages.all[int(family[1:])]
        target = Access(name, tuple(map(size, block.body.indices)))
        indices = dict(zip(stage.axes, target.at, strict=False))
        guards = implied(self.parser.tree(realize.predicate), True)
        common = stage, target, indices, tuple(x for x in guards if not sz.at_most(0, x))
        reads = {read.source.name: read for read in block.reads}
        summed = [x for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce]
        step: Step
        if not isinstance(stage, Reduction):
            step = Step(*common)
        elif block.name_hint.endswith("_init"):
            step = Reset(*common)
        elif partial := [x for x in reads if x != name and _family(x) == family]:
            index = tuple(size(part.min) for part in reads[partial[0]].region)
            step = Merge(*common, Access(partial[0], index), not summed)
        else:
            k = [size(x.var) for x in summed]
            if len(target.at) > len(stage.axes):
                k = self._factored(block.iter_vars, len(stage.axes), stage.window)
            indices.update(zip(stage.window, k, strict=True))
            step = Update(*common)
        self.reads[step] = set(reads)
        return step

    def _factored(self, variables: Sequence[Any], rank: int, window: Sequence[Axis]) -> list[Size]:
        """`AddRFactor` fuses the window's loops, splits that in `k..._0` and `k..._1`, and keeps
        one of the two as an axis."""
        halves = sorted((x for x in variables if "k" in x.var.name), key=lambda x: x.var.name)
        assert len(halves) + rank == len(variables)
        sizes = [[self.parser.size(x) for x in (half.var, half.dom.extent)] for half in halves]
        position, index = flatten(*zip(*sizes, strict=True)), list[Size]()
        for axis in reversed(window):
            position, entry = sz.divide(position, axis.stated)
            index.insert(0, entry)
        return index


def _family(buffer: str) -> str:
    return re.split("[._]", buffer)[0]


def _allocate(root: Loop, reads: dict[Step, set[str]]) -> list[Temporary]:
    """Gives each buffer to the innermost loop that is around all its uses."""
    steps, temporaries = list(root.steps()), []
    written = {s.target.buffer: s.stage for _, s in steps if not isinstance(s.stage, Output)}
    for name, stage in written.items():
        uses = [loops for loops, step in steps if name in (step.target.buffer, *reads[step])]
        around = [loop for loop in uses[0] if all(loop in loops for loops in uses)]
        outer = frozenset(loop.symbol for loop in around)
        indices = (step.target.at for _, step in steps if step.target.buffer == name)
        boxes = {tuple(span(i, outer) for i in index) for index in indices}
        if len(boxes) > 1:
            raise Declined("a temporary is written in two shapes")
        (box,) = boxes
        origin, shape = tuple(x for x, _ in box), tuple(n for _, n in box)
        temporaries.append(Temporary(name, _held_as(stage), origin, shape))
        around[-1].temporaries.append(temporaries[-1])
    return temporaries


def _held_as(stage: Stage) -> str:
    """A long sum of float32 would drift: see segments.py."""
    dtype = stage.element.value.dtype
    if not isinstance(stage, Reduction) or (stage.function, dtype) != ("sum", "float32"):
        return dtype
    return "float64" if np.prod([axis.stated for axis in stage.window]) > SHORT else dtype
