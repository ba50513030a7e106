"""A choice that only a call can make: both sides are traced, and what they leave is merged."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor
from torch.utils._sympy import functions

from ..diagnostics.lines import users_line
from . import markers
from .forms import Fixed, Form, Number, outline
from .refusals import Conflict, Refusal, reason_for
from .regions import Outputs, Region, assume, naming, require
from .session import current
from .snapshots import MISSING, Place
from .symbols import (
    Bool,
    Facts,
    both,
    either,
    expr_of,
    fake_mode,
    is_open,
    learn,
    negation,
    settled,
    shape_env,
)
from .values import truth_of

Arm: TypeAlias = Callable[[], Any]

_DIVISIONS = functions.FloorDiv, functions.Mod, functions.PythonMod
_DIVISIONS += functions.IntTrueDiv, functions.FloatTrueDiv  # type: ignore[assignment]
_FAKE = re.compile(r"FakeTensor\(\.\.\.[^()]*(\((?:[^()]|\([^()]*\))*\)[^()]*)?\)")


def branch(condition: Bool, yes: Arm, no: Arm, tidy: Arm = lambda: None) -> Any:
    """`yes() if condition else no()`. `tidy` unbinds the variables that are dead after either.

    A condition on the inputs' sizes alone is decided by the example, and becomes a guard.
    """
    if is_open(condition):
        condition = settled(condition)
    if not is_open(condition):
        return yes() if condition else no()
    _notice_first_trip(condition)
    with _Branch([yes, no, tidy]) as region:
        sides = [_Side(condition, yes, tidy), _Side(negation(condition), no, tidy)]
        failures = region.probe(sides)
        if not any(failures) and not region.is_logic():
            return region.record(*sides) if region.is_recorded else region.pretend(condition)
    if not any(failures):
        return _logic(region, *sides)
    taken, refused = sides if failures[1] else sides[::-1]
    fail_if(refused.condition, failures[1] or failures[0])
    return taken.arm()


def is_false(arm: Arm) -> bool:
    """Whether it gives False and does nothing else, so that it need not run at all."""
    with Region([arm]) as region, region.probing(), suppress(Exception, Refusal):
        calls = region.memory.calls
        return arm() is False and region.memory.calls == calls and not region.before.changes()
    return False


def fail_if(condition: Bool, error: Any) -> None:
    """In place of raising the error, which would end the call."""
    for caught in current().handlers:
        if isinstance(error, caught()):
            raise Refusal(f"whether a {type(error).__name__} is raised and caught depends on data")
    text = _FAKE.sub("a tensor", str(error))
    place = users_line(error) if error.__traceback__ else users_line()
    require(negation(condition), f"{type(error).__name__}{': ' * bool(text)}{text}\n  at {place}")


@dataclass
class _Side:
    condition: Bool
    arm: Arm
    tidy: Arm


class _Branch(Region):
    def __init__(self, roots: list[Any]) -> None:
        super().__init__(roots)
        self.scope.is_branch, self.outer_conditions = True, self.session.conditions
        self.form: Form = Fixed(MISSING)  # Of the arms' results.
        self.calls = 0  # Of PyTorch's, by the arms.
        self.divides = False
        self.sources = defaultdict[Place | None, list[Tensor]](list)  # For `pretend`.

    def probe(self, sides: list[_Side]) -> list[Any]:
        """Settles the forms. Gives, for each side, the error that it is sure to raise, or None."""
        failures: list[Any] = []
        for side in sides:
            with self.probing():
                markers.branch(side.condition)
                try:
                    with self._arm(side):
                        self._try(side, sides[0] if failures == [None] else None)
                    failures.append(None)
                except (Exception, Conflict) as error:
                    if error is not self.session.raised:
                        reason = reason_for(error)
                        raise Refusal(f"a test depends on data, and {reason}") from error
                    failures.append(error)
        return failures

    @contextmanager
    def _arm(self, side: _Side) -> Iterator[None]:
        with self.body(), self.given(side):
            assume(side.condition)
            yield

    def given(self, side: _Side) -> Any:
        parts = sympy.And.make_args(sympy.to_nnf(expr_of(side.condition), simplify=False))
        return self.session.given([*self.outer_conditions, *parts])

    def _try(self, side: _Side, earlier: _Side | None) -> None:
        start = self.memory.calls
        self.result = side.arm()
        self.calls += self.memory.calls - start
        side.tidy()
        changes = self.before.changes()
        values = [self.result, *(place.read() for place in changes)]
        self.divides |= any(isinstance(x, torch.SymBool) and _divides(x) for x in values)
        for place in (place for place in changes if place not in self.forms):
            with naming(place), self.given(earlier or side):
                self.forms[place] = outline(place.before() if earlier else place.read(), self.scope)
        if earlier:
            self.join(changes)
        with naming("its result"):
            self.form = self.form.join(self.result, self.scope)
        for place in self.forms:
            if id(place.holder.owner) in self.scope.opened:
                raise Conflict(f"{place} is both changed and replaced")
        if not self.is_recorded:
            for place, form in self.forms.items():
                olds = [place.before()] if earlier and place not in self.sources else []
                self.sources[place] += (x for v in (*olds, place.read()) for x in form.flatten(v))
            self.sources[None] += self.form.flatten(self.result)

    def pretend(self, condition: Bool) -> Any:
        """Leaves what `record` would, from the probes alone."""

        def built(form: Form, place: Place | None) -> Any:
            outputs = Outputs(torch.empty(0), [self.sources[place]] * len(form.specs()))
            outputs.condition = condition
            return form.build(outputs)

        for storage in self.written:
            self.memory.note_write(storage.owner)
        for place, form in self.forms.items():
            place.write(built(form, place))
        return built(self.form, None)

    def is_logic(self) -> bool:
        """Whether the arms only compare numbers, which is harmless whichever is taken."""
        forms = [self.form, *self.forms.values()]
        plain = (isinstance(x, Fixed) or _is_truth(x) for x in forms)
        return not self.calls and not self.divides and all(plain)

    def record(self, yes: _Side, no: _Side) -> Any:
        written = self.written
        saved = [markers.saved(storage.owner) for storage in written]
        token = markers.branch(yes.condition)
        first = self._results(yes, [storage.owner for storage in written])
        token = markers.otherwise(token, first)
        for storage, old in zip(written, saved, strict=True):
            storage.owner.copy_(old)
        self.undo()  # What was known about their values holds again.
        second = self._results(no, [storage.owner for storage in written])
        token = markers.end_branch(token, second)
        if self.written != written:
            raise Refusal("a branch writes to other tensors each time that it is traced")
        self.undo()
        outputs = Outputs(token, list(zip(first, second, strict=True)))
        outputs.condition = yes.condition
        outputs.overwrite(written)
        self.build(outputs)
        return self.form.build(outputs)

    def _results(self, side: _Side, written: list[Tensor]) -> list[Tensor]:
        with self._arm(side):
            self.result = side.arm()
            side.tidy()
            if not self.forms.keys() >= set(self.before.changes()):
                raise Refusal("a branch changes other variables each time that it is traced")
            return [*written, *self.flatten(), *self.form.flatten(self.result)]


def _logic(region: _Branch, yes: _Side, no: _Side) -> Any:
    places: list[Place] = list(region.forms)
    seen = []
    for side in yes, no:
        region.undo()
        facts = Facts(fake_mode())
        learn(shape_env(), expr_of(side.condition))
        with region.given(side):
            result = side.arm()
        facts.restore()
        side.tidy()
        seen.append([result, *(place.read() for place in places)])

    def merged(form: Form, a: Any, b: Any) -> Any:
        if isinstance(form, Fixed):
            return form.value
        if a is MISSING or b is MISSING:
            return b if a is MISSING else a
        return either(both(yes.condition, a), both(no.condition, b))

    result, *values = map(merged, [region.form, *region.forms.values()], *seen)
    for place, value in zip(places, values, strict=True):
        place.write(value)
    return result


def _is_truth(form: Form) -> bool:
    return isinstance(form, Number) and form.dtype == torch.bool


def _divides(condition: Bool) -> bool:
    return any(not x.args[1].is_number for x in expr_of(condition).atoms(*_DIVISIONS))


def _notice_first_trip(condition: Bool) -> None:
    """A test such as `t == 0` need not be made at every trip, if the first is taken apart."""
    expr = expr_of(condition)
    for region in current().regions:
        index = region.scope.index
        if index is not None and expr.free_symbols == {symbol := expr_of(index)}:
            later = shape_env()._maybe_evaluate_static(expr.subs(symbol, symbol + 1))
            region.first_trip_differs |= isinstance(later, sympy.logic.boolalg.BooleanAtom)


def tensor_truth(x: Tensor) -> Bool:
    if x.numel() != 1:
        return bool(x)
    return truth_of(x)
