"""Scans and small cells: one launch for all the trips.

A `team` of work items has one point of the channels. A team of one keeps its state in registers. A
larger one keeps it in shared memory, and waits at a barrier after each value.
"""

import math
from functools import cached_property

from ...codegen.grid import GridBuilder
from ...codegen.statements import Memory, Variable
from ...ir import Index, Size, Value
from ...ir.indexing import unflatten
from ...ir.sizes import ceildiv, product
from ...ops.elementwise import Elementwise
from ...ops.reductions import COMBINE, REDUCTIONS, identity
from ...ops.terms import Term, literal
from ..scans import ScanTemplate, Steps, Visit
from ..template import Knobs
from .prefix import prefixes
from .template import BUSY_GROUPS, WARP, GridTemplate, powers

_PRIVATE_BYTES = 1 << 10  # About what an item's registers hold.
_RUN = 8  # Consecutive trips that one item takes, where the trips are shared out.


class GridScan(GridTemplate, ScanTemplate):
    @cached_property
    def points(self) -> Size:
        return product(self.channels.extents)

    @cached_property
    def total(self) -> str | None:
        """The function of which the state is a running total, if that is all that it is.

        Sharing out the trips changes the order of a sum, so only exact and wide ones count.
        """
        (body,), values = self.node.bodies, self.values
        x, after = body.inputs[0], body.outputs[0]
        if len(body.inputs) > 1 or math.prod(self.inner(x)) > 1 or not after.node:
            return None
        function = REDUCTIONS.get(after.op.function) if isinstance(after.op, Elementwise) else None
        others = [y for y in after.node.inputs if y is not x]
        if len(others) != 1 or others[0] in values.recurrent:
            return None
        return (
            None if function in ("sum", "prod") and x.dtype in ("float16", "float32") else function
        )

    def choices(self) -> dict[str, list[int]]:
        held = (*self.node.bodies[0].inputs, *self.values.kept)
        widest = max(math.prod(self.inner(x)) for x in held)
        teams = powers(self.target.group_items, widest)
        return super().choices() | {"team": teams, "in_time": [0, 1] if self.total else [0]}

    def valid(self, knobs: Knobs) -> bool:
        if not super().valid(knobs) or knobs["team"] > knobs["items"]:
            return False
        shared = self.point_bytes * (knobs["items"] // knobs["team"])
        return knobs["team"] == 1 or (shared <= self.target.shared_bytes and not knobs["in_time"])

    def guess(self) -> Knobs:
        space, points = self.space(), self.task.typical(self.points)
        trips, most = self.task.typical(self.loop.trips or 0), space["items"][-1]
        if self.total and points < BUSY_GROUPS * WARP and trips >= WARP * _RUN:
            return {"items": most, "team": 1, "in_time": 1}
        # Small groups reach more multiprocessors.
        alone = {"items": space["items"][0], "team": 1, "in_time": 0}
        team = space["team"][-1]
        together = alone | {"items": max(team, alone["items"]), "team": team}
        enough = self.point_bytes <= _PRIVATE_BYTES and points >= team
        return alone if enough or not self.valid(together) else together

    def write_grid(self, code: GridBuilder, knobs: Knobs) -> None:
        if knobs["in_time"]:
            _InTime(self, code, knobs["items"]).write()
        else:
            _Teams(self, code, knobs["items"], knobs["team"]).write()


class _Teams(Steps):
    template: GridScan
    code: GridBuilder

    def __init__(self, template: GridScan, code: GridBuilder, items: int, team: int) -> None:
        super().__init__(template, code)
        self.team, self.together, points = team, items // team, template.points
        group, item = code.launch(ceildiv(points, self.together), items)
        self.member, self.rank = item // team, item % team
        # Teams beyond the end repeat the last point, so that they come to the barriers.
        place = group * self.together + self.member
        clamped = code.clamped(place, points)
        self.point, self.excess = unflatten(clamped, self.channels.extents), place - clamped

    def write(self) -> None:
        self.reserve()
        self.start()
        with self.code.loop(self.template.loop.trips or 0) as trip:
            self.trip(trip)
        self.finish()

    def allocate(self, x: Value) -> Memory:
        count = math.prod(self.template.inner(x))
        if self.team == 1:
            return self.code.stack(x.dtype, count)
        return self.code.shared(x.dtype, count * self.together)

    def slot(self, x: Value, place: Size) -> Size:
        return place + (self.team > 1) * self.member * math.prod(self.template.inner(x))

    def each(self, x: Value, visit: Visit) -> None:
        self._visit(x, visit)
        self._wait()

    def write_if_zero(self, distance: Size, x: Value, store: Visit) -> None:
        self.code.if_at_most(distance + self.excess, 0, lambda: self._visit(x, store))
        self._wait()

    def _visit(self, x: Value, visit: Visit) -> None:
        inner = self.template.inner(x)
        with self.code.strided(math.prod(inner), self.rank, self.team) as place:
            visit(self.channels.index(x, self.point, unflatten(place, inner)), None)

    def _wait(self) -> None:
        if self.team > 1:
            self.code.barrier()


class _InTime(Steps):
    """A work group has one running total, and each item a run of the trips.

    An item goes through its run twice: for the run's own total, and then from all that precedes it.
    """

    template: GridScan
    code: GridBuilder

    def __init__(self, template: GridScan, code: GridBuilder, items: int) -> None:
        super().__init__(template, code)
        group, self.item = code.launch(template.points, items)
        self.items, self.point = items, unflatten(group, self.channels.extents)

    def write(self) -> None:
        code, function, (x,) = self.code, self.template.total, self.body.inputs
        assert function
        self.reserve()
        self.start()
        state, combine = self.buffers[x], COMBINE[function]
        nothing, so_far = (
            literal(code, identity(function, x.dtype), x.dtype),
            Variable(code, x.dtype),
        )
        so_far.set(code.load(state, 0))
        trips = self.template.loop.trips or 0

        def run(first: Term, writes: bool) -> None:
            code.store(state, 0, first)
            start = (tile * self.items + self.item) * _RUN
            with code.loop(_RUN) as i, code.below(start + i, trips) as count:
                self.trip(count, writes)

        with code.loop(ceildiv(trips, self.items * _RUN)) as tile:
            run(nothing, writes=False)
            own = code.load(state, 0)
            before, whole = prefixes(code, self.item, self.items, own, function)
            run(combine(so_far.get(), before), writes=True)
            so_far.set(combine(so_far.get(), whole))
        code.store(state, 0, so_far.get())
        code.if_at_most(self.item, 0, self.finish)

    def allocate(self, x: Value) -> Memory:
        return self.code.stack(x.dtype, math.prod(self.template.inner(x)))

    def slot(self, x: Value, place: Size) -> Size:
        return place

    def each(self, x: Value, visit: Visit) -> None:
        inner: Index = self.template.inner(x)
        with self.code.loop(product(inner)) as place:
            visit(self.channels.index(x, self.point, unflatten(place, inner)), None)
