"""Runs the `if`, `for` and `while` statements of one call of a rewritten function.

Each runs as Python would have run it for as long as that is possible, and cheap. A loop that cannot
be captured from its start is *peeled*: one trip is traced as it is, and the rest is tried again.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import count
from types import FunctionType
from typing import Any, TypeAlias

import torch

from ..diagnostics.lines import users_line
from .bindings import flag_for
from .branches import Arm, branch
from .loops import Counted, PythonLoop, Spoiled, capture, is_heavy
from .refusals import Conflict, Needless, Refusal
from .regions import assume, require
from .runs import Run
from .sequences import Deferred, count_of, counting, fixed, is_endless, is_long, run_of, whole
from .session import current
from .snapshots import MISSING, Reachable
from .subscripts import peeling
from .symbols import Bool, Int, both, guarded, is_open, negation, settled

Names: TypeAlias = Sequence[str]
Body: TypeAlias = Callable[..., None]

_MOST_PEELED = 8  # Trips, while the types of what a loop carries still change.
_MOST_PLAIN = 64  # Trips of a `while`, before it is captured even though Python can run it.
_MOST_GUARDED = 1024  # Trips of an unrolled loop that may have been left.


class Frame(Reachable):
    def __init__(self, variables: FunctionType, unsure: Names) -> None:
        """`variables` closes over all the locals. The `unsure` ones may be read while unbound."""
        names, cells = variables.__code__.co_freevars, variables.__closure__ or ()
        self.variables, self.cells = variables, tuple(zip(names, cells, strict=True))
        self.cells += tuple((name, flag_for(cell)) for name, cell in self.cells if name in unsure)
        self.result = MISSING
        self._resume()

    def _resume(self) -> None:
        self.skipping: Bool = False  # Whether any jump is under way,
        self.leaving: Bool = False  # or one that ends the innermost loop,
        self.returned: Bool = False  # or one that ends the function.

    def _unbind(self, dead: Names) -> None:
        for name, cell in self.cells:
            if name in dead:
                del cell.cell_contents

    def jump(self, kind: str, value: Any, dead: Names) -> None:
        self.skipping, self.leaving, self.returned = True, kind != "Continue", kind == "Return"
        if self.returned:
            self.result = value
        if current().regions:
            self._unbind(dead)

    def if_(self, condition: Bool, yes: Arm, no: Arm, dead: Names) -> None:
        if isinstance(condition, bool):
            (yes if condition else no)()
        else:
            branch(condition, yes, no, lambda: self._unbind(dead))

    def rest(self, block: Arm, dead: Names, dead_if_skipped: Names) -> None:
        """Runs what follows a statement that may have jumped."""

        def go_on() -> None:
            self._resume()
            self.result = MISSING
            block()

        def skip() -> None:
            self.skipping = True
            self._unbind(dead_if_skipped)

        if self.skipping is not True:
            self.if_(self.skipping, skip, go_on, dead)

    def for_(self, items: Any, body: Body, orelse: Arm | None, dead: Names, leaves: bool) -> None:
        trips, length = _Trips(self, body, dead), count_of(items)
        if isinstance(items, Deferred) and items.push:
            items.taken(not leaves).push(trips.consume)
        elif is_endless(items) or (length is not None and (is_long(length) or leaves)):
            trips.over_sequence(items, leaves)
        elif type(items) is range and items:
            trips.over_short(items)
        else:
            trips.unroll(whole(items))
        self._end_loop(orelse)

    def while_(
        self, test: Arm, counts: bool, body: Body, orelse: Arm | None, dead: Names, leaves: bool
    ) -> None:
        _Trips(self, lambda _: body(), dead).repeat(test, counts)
        self._end_loop(orelse)

    def has_returned(self) -> None:
        """Follows a loop that has no other way out."""
        self.skipping = self.leaving = self.returned = True

    def _end_loop(self, orelse: Arm | None) -> None:
        left, self.skipping, self.leaving = self.leaving, self.returned, self.returned
        if orelse:

            def finish() -> None:
                self._resume()
                orelse()

            self.if_(left, lambda: None, finish, ())


class _Trips(Reachable):
    """The trips of one loop."""

    def __init__(self, frame: Frame, body: Body, dead: Names) -> None:
        self.frame, self.body, self.dead = frame, body, dead

    def _trip(self, item: Any) -> Bool:
        """Gives whether the loop may go on."""
        frame = self.frame
        frame._resume()
        frame.result = MISSING
        self.body(item)
        frame.skipping = frame.leaving
        if current().regions:
            frame._unbind(self.dead)
        return negation(frame.leaving)

    def consume(self, item: Any) -> Bool:
        """Makes a trip, unless the loop has been left. Gives whether it has been now."""
        self.frame.if_(self.frame.leaving, lambda: None, lambda: self._only(item), self.dead)
        return self.frame.leaving

    def _only(self, item: Any) -> None:
        """What a branch gives is merged, so this gives nothing."""
        self._trip(item)

    def unroll(self, items: Any) -> None:
        unsure = 0
        for item in items:
            if (left := self.consume(item)) is True:
                return
            unsure += left is not False
            if unsure > _MOST_GUARDED:
                raise Refusal("where this loop ends depends on data, and its items are Python's")

    def over_short(self, items: range) -> None:
        """The first trip shows what the others would cost to trace one by one."""
        memory, rest = current().memory, items[1:]
        calls = memory.calls
        self.consume(items[0])
        if is_heavy(len(rest), memory.calls - calls):
            trip = _shifted(self, run_of(rest), 0)
            try:
                return self._capture(PythonLoop(len(rest), trip, [self], is_peeled=True))
            except Spoiled:
                raise
            except Refusal:
                pass
        self.unroll(rest)

    def over_sequence(self, items: Any, leaves: bool) -> None:
        length = len(items) if isinstance(items, list) else None
        try:
            run = run_of(items, not leaves)
        except Conflict as conflict:
            return self.unroll(whole(items, conflict.reason))
        self.over(run)
        if length is not None and len(items) != length:
            raise Refusal("the loop changes the list that it runs over")

    def over(self, run: Run, done: int = 0, failure: Refusal | None = None) -> None:
        while self.frame.leaving is not True:
            left = settled(run.count - done) if run.count is not None else None
            if (isinstance(left, int) and left < 2) or not _peels(failure, done):
                break
            try:
                return self._capture(
                    PythonLoop(left, _shifted(self, run, done), [self], is_peeled=done > 0)
                )
            except Spoiled:
                raise
            except Refusal as refusal:
                failure = refusal
            if left is not None and is_open(left) and is_open(more := settled(left > 0)):
                return self._peel_if(more, run, done, failure)
            if left is not None and not guarded(left > 0):
                return None
            with peeling() if isinstance(left, torch.SymInt) else nullcontext():
                self.consume(run.at(done))
            done += 1
        if self.frame.leaving is not True:
            self._finish(run, done, failure)

    def _peel_if(self, more: Bool, run: Run, done: int, failure: Refusal) -> None:
        def peel() -> None:
            self.consume(run.at(done))
            self.over(run, done + 1, failure)

        if done:
            fixed(run.count, failure)
        try:
            self._if_any(more, peel)
        except Refusal:
            if not isinstance(failure, Conflict):
                fixed(run.count, failure)
            raise

    def _if_any(self, starts: Bool, trips: Arm) -> None:
        """The first trip may set an object up, as a model does its cache, which then has no form in
        common with the one that no trip has touched. Each call must then make a trip.
        """
        try:
            return self.frame.if_(starts, trips, lambda: None, self.dead)
        except Refusal as refusal:
            if not isinstance(conflict := refusal.__cause__, Conflict):
                raise
        rule = f"the loop must make at least one trip, as {conflict.reason}"
        require(starts, f"{rule}\n  at {users_line()}")
        assume(starts)
        trips()

    def _finish(self, run: Run, done: int, failure: Refusal | None) -> None:
        if run.count is None:
            places: Any = count(done)
        else:
            places = range(done, fixed(run.count, failure) if failure else int(run.count))
        if failure and not isinstance(failure, Needless) and (run.count is None or len(places) > 1):
            current().note(failure)
        self.unroll(map(run.at, places))

    def _capture(self, loop: PythonLoop) -> None:
        self.frame._unbind(self.dead)
        loop.starts = settled(both(loop.starts, negation(self.frame.leaving)))
        capture(loop)

    def repeat(self, test: Arm, counts: bool, failures: int = 0) -> None:
        def goes_on() -> Bool:
            return settled(branch(self.frame.leaving, lambda: False, test))

        def trip(_: Int) -> Bool:
            may = self._trip(None)
            return may if counts else goes_on()

        failure: Refusal | None = None
        for done in count(failures):
            if (starts := goes_on()) is False:
                return
            is_due = starts is not True or (done in (0, 1, _MOST_PLAIN) and is_long(_MOST_PLAIN))
            if (is_due and _peels(failure, failures)) or done == _MOST_PLAIN:
                loop = PythonLoop(
                    None, trip, [self, test], starts, test if counts else None, done > 0
                )
                loop.insists = done >= _MOST_PLAIN
                try:
                    return self._capture(loop)
                except Counted as counted:
                    return self.over(counting(0, counted.trips, 1))
                except Spoiled:
                    raise
                except Needless:
                    pass
                except Refusal as refusal:
                    failure, failures = refusal, failures + 1
            if is_open(starts):
                return self._repeat_if(starts, test, counts, failure, failures)
            if failure and not _peels(failure, failures):
                current().note(failure)
                if starts is not True:
                    current().attempt.fixings.append(failure)
            if not starts:
                return
            self._trip(None)

    def _repeat_if(
        self, starts: Bool, test: Arm, counts: bool, failure: Refusal | None, failures: int
    ) -> None:
        def peel() -> None:
            self._trip(None)
            self.repeat(test, counts, max(failures, 1))

        if failure and (failures > 2 or not _peels(failure, failures)):
            reason = f"the loop cannot run any number of times, as {failure.reason}"
            raise Refusal(reason, failure.line)
        if failures > 1:
            return self.frame.if_(starts, peel, lambda: None, self.dead)
        self._if_any(starts, peel)


def _shifted(trips: _Trips, run: Run, done: int) -> Callable[[Int], Bool]:
    return lambda index: trips._trip(run.at(index + done))


def _peels(failure: Refusal | None, done: int) -> bool:
    """Whether to try again, after `done` trips. The first trip often differs in any way at all."""
    if isinstance(failure, Needless):
        return False
    return failure is None or done <= (_MOST_PEELED if isinstance(failure, Conflict) else 1)
