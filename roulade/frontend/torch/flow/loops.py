"""A loop whose body is traced for any trip, with a symbol for its index.

What the loop carries is found by probing. The first probe starts from the values as they are, and
each further one from forms that cover all that the earlier ones left behind. Once a probe widens
no form, they cover every trip, by induction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..diagnostics.lines import users_line
from ..mutation.holders import Cell
from . import markers
from .forms import Number
from .memory import STALE, Origin
from .refusals import Conflict, Needless, Refusal, reason_for
from .regions import Outputs, Region, index_below
from .runs import has_runs
from .session import current
from .snapshots import MISSING, Place
from .symbols import (
    Bool,
    Int,
    both,
    expr_of,
    guarded,
    is_open,
    limits,
    linear,
    number_of,
    settled,
    surely,
)

SHORT = 16  # A loop with fewer trips is unrolled, and left to `roll`.
_MOST_PROBES = 12
_HEAVY, _FEW = 150, 4  # Calls of PyTorch's in a trip, and trips. Capturing traces 3 of them.


@dataclass
class PythonLoop:
    trips: Int | None
    trip: Callable[[Int], Bool]  # Runs the body, and gives whether it may go on.
    roots: list[Any]
    starts: Bool = True
    test: Callable[[], Bool] | None = None  # Of a `while`, if it may only be counting.
    is_peeled: bool = False
    insists: bool = False  # Whether to capture it even though Python could run it.


def is_heavy(trips: int, calls: int) -> bool:
    """Whether even a short loop is captured: each trip calls a whole model."""
    return trips >= _FEW and calls >= _HEAVY and not current().attempt.unrolls


class Counted(Refusal):
    """The test of a `while` loop says how many trips it makes."""

    def __init__(self, trips: Int) -> None:
        self.trips = trips


def capture(loop: PythonLoop) -> None:
    """Raises a `Refusal`, with nothing changed, if it cannot."""
    with _Capture(loop) as region:
        try:
            region.settle()
        except (Needless, Counted):
            raise
        except (Exception, Refusal) as error:
            kind = Conflict if isinstance(error, Conflict) else Refusal
            raise kind(reason_for(error)) from error
        try:
            region.record()
        except Refusal as refusal:
            raise Spoiled(refusal.reason, refusal.line) from refusal


class Spoiled(Refusal):
    """A loop was given up while it was being recorded."""


class _Capture(Region):
    def __init__(self, loop: PythonLoop) -> None:
        super().__init__(loop.roots)
        self.loop, self.scope.promotes = loop, loop.is_peeled
        self.leaves = loop.trips is None or loop.starts is not True
        self.origins: list[Origin] = []  # For each slot, what earlier trips may have left in it.
        self.calls = 0  # Of PyTorch's, in the latest probe.
        self.raised_flags: list[Place] = []  # The variables that every trip leaves True.
        self.test: Any = None  # At the head of the latest probe, as a line in its index.

    def settle(self) -> None:
        for count in range(_MOST_PROBES):
            with self.probing():
                is_settled = self._probe(is_first=count == 0)
            if is_settled:
                return self._review()
        raise Refusal("what it carries does not settle")

    def _probe(self, is_first: bool) -> bool:
        written = self.written
        first = self._first()
        self.origins = [Origin() for _ in first]
        self._enter(first)
        versions = {storage: storage.version for storage in written}
        with self.body():
            calls, goes_on = self.memory.calls, self._trip()
            self.calls = self.memory.calls - calls
            # A variable that is written and then bound anew is carried in its storage's place.
            for storage in (x for x in written if x.version == versions[x]):
                storage.version = self.accesses.written.pop(storage)
            if is_first:
                self._check_worth(goes_on)
            left, self.leaves = self.leaves, self.leaves or goes_on is not True
            is_settled = not self._widen() and (written, left) == (self.written, self.leaves)
            if is_settled:
                variables = (x for x in self.forms if isinstance(x.holder, Cell))
                self.raised_flags = [x for x in variables if x.read() is True]
                for origin, x in zip(self.origins, self._carried(goes_on), strict=True):
                    origin.sources.add(self.memory.storage(x))
            if any(x in self.accesses.read or not x.born for x in self._newly_stale()):
                raise Refusal(STALE)
        return is_settled

    def _first(self) -> list[Tensor]:
        self.stale = set(self.memory.stale)
        return self._carried(self.loop.starts)

    def _newly_stale(self) -> set[Any]:
        return {x for x in self.memory.stale - self.stale if x.born < self.accesses.start}

    def _carried(self, goes_on: Bool) -> list[Tensor]:
        flag = Number(torch.bool).flatten(goes_on) if self.leaves else []
        return [*flag, *(storage.owner for storage in self.written), *self.flatten()]

    def _enter(self, first: list[Tensor]) -> Tensor:
        trips = self.loop.trips
        token = markers.loop(trips, self.leaves, first)
        self.scope.index = index = index_below(token, trips)
        if trips is not None:
            limits()[expr_of(index)] = expr_of(trips)
        heads = Outputs(token, list(zip(first, self.origins, strict=True)))
        heads.index, heads.is_head, heads.taken = index, True, int(self.leaves)
        heads.overwrite(self.written)
        self.build(heads)
        self.accesses.read.clear()
        return token

    def _trip(self) -> Bool:
        index, test = self.scope.index, self.loop.test
        if test and self.session.probes:
            self.test = is_open(now := test()) and linear(expr_of(now), expr_of(index))
        goes_on = self.loop.trip(index)
        return settled(both(goes_on, test()) if test else goes_on)

    def _widen(self) -> bool:
        changes = self.before.changes()
        is_wider = self.join(place for place in changes if not self._is_replaced(place))
        # A container that is changed and then replaced is carried as the variable that holds it.
        for place in filter(self._is_replaced, changes):
            if self.forms.pop(place, None) is None:
                raise Conflict(f"{place} is both changed and replaced")
            is_wider = True
        for place in self.forms:
            if getattr(place.holder.owner, "maxlen", None) and has_runs(place.holder.owner):
                raise Conflict(f"{place} has yet to fill")
        return is_wider

    def _is_replaced(self, place: Place) -> bool:
        return id(place.holder.owner) in self.scope.opened

    def _check_worth(self, goes_on: Bool) -> None:
        loop = self.loop
        if goes_on is False:
            raise Conflict("it makes one trip")
        is_fixed = isinstance(loop.trips, int | None) and loop.starts is True and goes_on is True
        if is_fixed and not self.accesses.varies:
            raise Needless("no input affects it")
        self.is_plain = is_fixed and not loop.insists
        if self.is_plain and loop.trips is None and not loop.test:
            raise Needless("Python can run it")

    def _review(self) -> None:
        trips = self.loop.trips
        if self.test and self.test[1] < 0 and self._is_older(self.test[0]):
            rest, step = number_of(self.test[0]), -self.test[1]
            raise Counted(torch.sym_max(rest // step + 1, 0))
        if trips is None and self.is_plain:
            raise Needless("Python can run it")
        is_short = isinstance(trips, int) and trips < SHORT and not is_heavy(trips, self.calls)
        if is_short and not self.leaves:
            raise Needless("it is short")
        if trips is None or self.loop.is_peeled or is_open(trips):
            return
        if self.first_trip_differs:
            raise Conflict("its first trip differs")
        for place, form in self.forms.items():
            is_variable = isinstance(place.holder, Cell) and place.before() is MISSING
            if is_variable and form.specs() and not guarded(trips > 0):
                raise Conflict(f"{place} has no value unless it makes a trip")

    def _is_older(self, expr: Any) -> bool:
        return all(x in self.scope.older_symbols for x in expr.free_symbols)

    def record(self) -> None:
        trips, written = self.loop.trips, self.written
        token, first, last = torch.empty(0), self._first(), list[Any](self.origins)
        if self.is_recorded:
            if isinstance(trips, int) and not self.leaves:
                self.session.attempt.fixed_loops[users_line()] = None
            token = self._enter(first)
            with self.body():
                goes_on = self._trip()
                if self.written != written or not self.forms.keys() >= set(self.before.changes()):
                    raise Refusal("a loop changes other things each time that it is traced")
                last = self._carried(goes_on)
            token = markers.end_loop(token, last)
            self.undo()
        runs = self.loop.starts is True and (trips is None or surely(trips > 0))
        results = Outputs(
            token, [[b] if runs else [a, b] for a, b in zip(first, last, strict=True)]
        )
        results.index = markers.size(token, markers.INDEX, 0) if self.leaves else trips
        results.is_exact, results.taken = not self.leaves, int(self.leaves)
        results.overwrite(written)
        self.build(results)
        for place in self.raised_flags if runs else ():
            place.write(True)
