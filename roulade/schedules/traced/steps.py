"""Writes one step of a nest, for one vector. The operators compute the elements, as in a template.

A padded row computes the last real one again, so it reads nothing out of bounds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import NamedTuple, TypeAlias

from tvm import tirx

from ...codegen import Builder, Target
from ...codegen.statements import Memory
from ...ir import Index, Size, Symbol, Value
from ...ir import sizes as sz
from ...ir.indexing import flatten
from ...ops import scalar
from ...ops.reductions import COMBINE, identity
from ...ops.terms import Term, literal
from .nests import Access, Merge, Reset, Step, Temporary
from .stages import Axis, Element, Output, Reduction, Stage, Stages

Trips: TypeAlias = dict[Symbol, Size]  # The index of each loop so far.

_CURRENT_ROUNDING = 4  # The last operand of AVX-512's intrinsics.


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


class StepBuilder(Builder):
    def __init__(self, stages: Stages, target: Target, panel: int) -> None:
        """`panel` is how many columns of a packed weight lie side by side."""
        super().__init__(stages.task.graph, stages.task.symbols)
        self.stages, self.target, self._panel = stages, target, panel
        self.offsets: dict[Axis, Size] = {}  # Where the chunk starts, along symbolic rows.
        self._held: dict[str, tuple[Memory, Temporary]] = {}
        self._place: Place | None = None

    def hold(self, temporary: Temporary) -> None:
        self._held[temporary.name] = self.stack(temporary.dtype, prod(temporary.shape)), temporary

    def held_as(self, access: Access) -> str:
        return self._held[access.buffer][1].dtype

    def cell(self, access: Access, trips: Trips) -> tuple[Memory, Size]:
        memory, temporary = self._held[access.buffer]
        pairs = zip(access.at, temporary.origin, strict=True)
        index = [sz.substitute(i, trips) - sz.substitute(start, trips) for i, start in pairs]
        return memory, flatten(index, temporary.shape)

    def limits(self, step: Step) -> list[Size]:
        """For each padded axis, a size that is negative in its padding."""
        padded = filter(self._is_padded, step.indices)
        return [x.extent - 1 - self.offsets.get(x, 0) - step.indices[x] for x in padded]

    def _is_padded(self, axis: Axis) -> bool:
        return axis in self.stages.rows and axis.stated != axis.extent

    @contextmanager
    def entering(self, step: Step, vector: Vector, clamps: bool) -> Iterator[Place]:
        """Without `clamps`, the vector lies inside the axes that it runs along."""
        trips, loop, width = vector
        strides = {x: sz.stride(i, loop) if width > 1 else 0 for x, i in step.indices.items()}

        def index(axis: Axis, trips: Trips) -> Size:
            return self.offsets.get(axis, 0) + sz.substitute(step.indices[axis], trips)

        # Only an index with its true range lets a view's divisions cancel.
        ranged = [x for x in step.indices if x.stated != x.extent]
        along = next((x for x in ranged if strides[x] == 1 and not clamps), None)
        start, last = (index(along, trips), along.extent - 1) if along else (0, width - 1)
        with self.lanes(start, width, 0, last) as (j, lane):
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

    def read(self, value: Value, index: Index) -> Term:
        if place := self._place:
            element = Element(value, flatten(index, value.shape))
            stage, column = self.stages.find(element, place.step.stage, place.inside) or (None, 0)
            if (weight := self.stages.weight) and stage is weight:
                return self._weight(weight, place)
            if stage and (name := self.stages.name(stage)) in self._held:
                own = self.stages.rows if isinstance(stage, Reduction) else stage.axes
                index = tuple(place.step.indices[x] if x in own else column for x in stage.axes)
                return self.load(*self.cell(Access(name, index), place.trips)).to(value.dtype)
        return super().read(value, index)

    def _weight(self, stage: Stage, place: Place) -> Term:
        *others, last = stage.axes
        shape = [axis.extent for axis in others]
        row = flatten([place.inside[axis.symbol] for axis in others], shape)
        panel, column = sz.divide(sz.substitute(place.step.indices[last], place.trips), self._panel)
        position = (panel * sz.product(shape) + row) * self._panel + column
        return self.load(self.memory[stage.element.value], position)

    def element(self, place: Place) -> Term:
        return self.read_flat(*place.step.stage.element.at(place.inside))

    def perform(self, place: Place) -> None:
        step, stage = place.step, place.step.stage
        if isinstance(stage, Output):
            self.write(*stage.element.at(place.inside))
            return
        memory, position = self.cell(step.target, place.trips)
        if not isinstance(stage, Reduction):
            term = self.element(place)
        elif isinstance(step, Reset):
            term = literal(self, identity(stage.function, memory.dtype), memory.dtype)
        elif isinstance(step, Merge) and step.replaces:
            term = self.load(*self.cell(step.source, place.trips))
        else:
            term = self.combined(place, self.load(memory, position))
        self.store(memory, position, term)

    def combined(self, place: Place, total: Term) -> Term:
        """A reduction's total after the step."""
        step, stage = place.step, place.step.stage
        assert isinstance(stage, Reduction)
        if isinstance(step, Merge):
            terms = [self.load(*self.cell(step.source, place.trips))]
        else:
            terms = [self.read_flat(*factor.at(place.inside)) for factor in stage.factors]
        first, *second = (self.keep(term.to(total.dtype)) for term in terms)
        if second:
            return first.fma(second[0], total)
        if stage.function in ("max", "min") and total.dtype == "float32":
            return _extreme(stage.function, total, first, self.target)
        return COMBINE[stage.function](total, first)


def _extreme(function: str, total: Term, term: Term, target: Target) -> Term:
    """Two or three instructions, where LLVM makes four of `COMBINE`.

    The CPU's own maximum gives its second operand if either is NaN. So only a total that is NaN
    needs care: a mask keeps it, or else its bits are all set, which is a NaN too.
    """
    if "avx512f" in target.features and total.lanes == 16:
        rounding = literal(total.scope, _CURRENT_ROUNDING, "int32").expr
        name = f"llvm.x86.avx512.{function}.ps.512"
        larger = total.apply(
            lambda a, b: tirx.call_llvm_pure_intrin(a.ty, name, a, b, rounding), term
        )
        return total.equals(total).pick(larger, total)
    stays = total > term if function == "max" else total < term
    ones = literal(total.scope, -1, "int32").view("float32")
    return scalar.is_nan(total).pick(ones, stays.pick(total, term))
