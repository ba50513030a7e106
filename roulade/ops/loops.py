"""Building loops from Python functions."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import TypeAlias

from ..errors import ModelError, UnsupportedError
from ..ir import Graph, Loop, Shape, Size, Symbol, Type, Value, building, emit
from ..ir.sizes import maximum, minimum, symbols
from .appends import only_appended, take_appends, unreshaped
from .arithmetic import known_size
from .checks import require_equal
from .counters import Counter, Induction, first_guesses
from .elementwise import as_value, cast
from .flow import as_condition, check_alike, data_dim, induction_symbol, inner_sizes, new_size
from .primitive import constant
from .trip_counts import limits_of, trips_of
from .views import full, reshape, select, unsqueeze

# The next carried values, and this trip's rows.
_Trip: TypeAlias = tuple[Sequence[Value], Sequence[Value]]
ScanBody: TypeAlias = Callable[[list[Value], list[Value]], _Trip]  # Of the carried and the scanned.
IndexedBody: TypeAlias = Callable[[Size, list[Value]], _Trip]  # Of the index and the carried.

# Each loop that is searched for counters builds those inside it about three times.
_SEARCHED_DEPTH = 4
_depth = ContextVar("depth", default=0)


def scan(
    step: ScanBody,
    carried: Sequence[Value],
    scan_inputs: Sequence[Value],
    trips: Size,
    reverse: bool = False,
) -> tuple[list[Value], list[Value]]:
    """A `Loop` over the rows of some tensors. Gives the last carried, and the scan outputs."""
    for x in scan_inputs:
        require_equal(x.shape[0], trips, f"a loop of {trips} trips cannot scan {x.type}")
    if trips == 1:
        after, rows = step(list(carried), [select(x, 0, 0) for x in scan_inputs])
        return list(after), [unsqueeze(row, 0) for row in rows]
    body, varying = _body(step, carried, [Type(x.shape[1:], x.dtype) for x in scan_inputs])
    _check_contained(body, body.outputs[len(carried) :], varying)
    results = emit(
        Loop(trips, len(carried), reverse, varying=varying), [*carried, *scan_inputs], [body]
    )
    return results[: len(carried)], results[len(carried) :]


def for_loop(
    step: IndexedBody, carried: Sequence[Value], trips: Size | None, conditional: bool = False
) -> tuple[list[Value], list[Value]]:
    """A `Loop` whose body has its index as a size. Gives the last carried, and the scan outputs.

        for t in range(trips):
            if conditional and not carried[0]:
                break
            carried, rows = step(t, carried)

    `trips` is at least 0. A conditional loop may have None, and carries a bool scalar first.
    The body gets counters as sizes and constants as constants, and a loop whose condition only
    counts is a counted one. To find these, and extents that change, `step` is called several times.
    """
    if conditional:
        step = partial(_running, step)
        if known_size(carried[0]) == 0:
            trips, conditional = 0, False
    loop = _Loop(step, list(carried), trips, conditional)
    depth = _depth.set(_depth.get() + 1)
    try:
        return (loop.with_counters() if _depth.get() <= _SEARCHED_DEPTH else loop).emit()
    finally:
        _depth.reset(depth)


def _running(step: IndexedBody, trip: Size, carried: list[Value]) -> _Trip:
    return step(trip, [constant(True), *carried[1:]])


@dataclass(frozen=True)
class _Loop:
    """A loop that is not emitted yet."""

    step: IndexedBody
    carried: list[Value]
    trips: Size | None
    conditional: bool
    counters: Mapping[int, Counter] = field(default_factory=dict)  # By place among the carried.

    def with_counters(self) -> "_Loop":
        """This loop at its simplest. It stays as it is if its first trip cannot be compiled."""
        guesses = first_guesses(self.carried)
        if self.conditional:
            guesses.pop(0, None)
        loop = replace(self, counters=guesses) if guesses else self
        try:
            return loop._settled(narrow=True)
        except (ModelError, UnsupportedError):
            if not guesses:
                raise
            return self

    def emit(self) -> tuple[list[Value], list[Value]]:
        if self.trips == 1 and not self.conditional:
            after, rows = self.step(0, self.carried)
            return list(after), [unsqueeze(row, 0) for row in rows]
        body, index, varying = self._built
        count = len(self.carried)
        if any(index in symbols(*row.shape) for row in body.outputs[count:]):
            raise UnsupportedError("a loop cannot stack results whose shape changes between trips")
        _check_contained(body, body.outputs[count:], varying)
        if self.trips is None and known_size(self.carried[0]) == known_size(body.outputs[0]) == 1:
            raise ModelError("a loop never ends")
        if self.trips == 0:  # The body was built only for its types.
            return self.carried, [full((0, *x.shape), 0, x.dtype) for x in body.outputs[count:]]
        appends = {
            x.place: x for x in take_appends(body, varying, {index, *inner_sizes(body, varying)})
        }
        kept = [k for k in range(count) if k not in appends]
        rows = body.outputs[count:] + [unreshaped(x.part) for x in appends.values()]
        body.inputs, body.outputs = (
            [body.inputs[k] for k in kept],
            [body.outputs[k] for k in kept] + rows,
        )
        varying = tuple(n for n in varying if any(n in x.shape for x in body.inputs))
        ran = new_size() if self.conditional and rows else None
        loop = Loop(self.trips, len(kept), False, self.conditional, ran, varying, index)
        results = emit(loop, [self.carried[k] for k in kept], [body])
        last, scan_outputs = dict(zip(kept, results, strict=False)), results[len(kept) :]
        for k, appended in reversed(appends.items()):
            last[k] = appended.whole(self.carried[k], scan_outputs.pop())
        for k, counter in self.counters.items():
            if not (self.conditional and any(counter.steps)):
                last[k] = counter.at(self.trips or 0)
        return [last[k] for k in range(count)], scan_outputs

    @cached_property
    def _built(self) -> tuple[Graph, Symbol, Shape]:
        index = induction_symbol(self.trips)

        def step(values: list[Value], _: list[Value]) -> _Trip:
            for k, counter in self.counters.items():
                values[k] = counter.at(index.size)
            return self.step(index.size, values)

        body, varying = _body(step, self.carried, [])
        return body, index, varying

    def _settled(self, narrow: bool) -> "_Loop":
        """The loop once its guesses are borne out. Counters may have `narrow` types."""
        if self.trips == 1 and not self.conditional:
            return self
        body, index, varying = self._built
        inner = inner_sizes(body, varying)
        induction = Induction(self.carried, self.counters, body, index, inner, narrow)
        if (guesses := induction.next_guesses()) != self.counters:
            return replace(self, counters=guesses)._settled(narrow)
        moving = {k: x for k, x in induction.from_data.items() if any(x.steps)}
        limits = limits_of(body.outputs[0], induction) if self.conditional else None
        limits = limits if limits is None or self.trips is None else [*limits, self.trips]
        least = reduce(minimum, limits) if limits else self.trips
        if not induction.never_wraps(None if least is None else maximum(least, 1)):
            return self._settled(narrow=False)
        loop = replace(self, counters={**guesses, **moving}) if moving else self
        if not limits:
            return loop
        trips = trips_of(self.carried[0], limits, induction)
        if isinstance(trips, Value):  # The limits that are sizes still bound the index.
            sizes = (maximum(limit, 1) for limit in limits if induction.arithmetic.is_known(limit))
            trips = reduce(minimum, sizes, data_dim(trips))
        trips = trips if self.trips is None else minimum(trips, self.trips)
        return replace(loop, trips=trips, conditional=False)


def while_loop(
    step: Callable[[Value, list[Value]], tuple[Value, Sequence[Value], Sequence[Value]]],
    start: Value,
    carried: Sequence[Value],
    limit: Value | Size | None = None,
) -> tuple[list[Value], list[Value]]:
    """Runs while a condition holds, which is `start` at first, and at most `limit` times.

    `step(trip, carried)` gives the next condition, the next carried values, and this trip's rows.
    The result is the last carried values, and the scan outputs.
    """
    bound = reshape(limit, ()) if isinstance(limit, Value) else None

    def goes_on(condition: Value, trip: Size) -> Value:
        condition = as_condition(condition)
        return condition if bound is None else condition & (cast(bound, "int64") > trip)

    def tested(trip: Size, values: list[Value]) -> _Trip:
        condition, after, rows = step(as_value(trip, "int64"), values[1:])
        return [goes_on(condition, trip + 1), *after], rows

    trips = None if isinstance(limit, Value) else limit
    last, scan_outputs = for_loop(tested, [goes_on(start, 0), *carried], trips, conditional=True)
    return last[1:], scan_outputs


def _body(step: ScanBody, carried: Sequence[Value], scanned: Sequence[Type]) -> tuple[Graph, Shape]:
    """A loop's body, and the extents that change from trip to trip, each of which takes a retry."""
    types, varying = [x.type for x in carried], list[Size]()
    while True:
        body = Graph([Value(*type_) for type_ in (*types, *scanned)])
        with building(body):
            after, rows = step(body.inputs[: len(types)], body.inputs[len(types) :])
        check_alike(after, carried, "one trip of a loop and the next carry")
        body.outputs = [*after, *rows]
        if not (fresh := _changing(body, len(types), varying)):
            return body, tuple(varying)
        for k, (shape, dtype) in enumerate(types):
            types[k] = Type(tuple(fresh.get((k, axis), n) for axis, n in enumerate(shape)), dtype)
        varying += dict.fromkeys(fresh.values())


def _changing(body: Graph, count: int, varying: Sequence[Size]) -> dict[tuple[int, int], Size]:
    """New symbols for carried extents, by place and axis.

    Extents that are equal before a trip and after it share one, as the caches of a model's layers
    do, and so need no checks. A tensor that may become a scan output keeps its own.
    """
    unread = only_appended(body, count)
    groups = defaultdict[tuple[Size, Size, int | None], list[tuple[int, int]]](list)
    for k, (x, after) in enumerate(zip(body.inputs[:count], body.outputs, strict=False)):
        for axis, (n, m) in enumerate(zip(x.shape, after.shape, strict=True)):
            if n != m or n in varying:
                groups[n, m, k if k in unread else None].append((k, axis))
    fresh, unclaimed = dict[tuple[int, int], Size](), set(varying)
    for (n, _, _), places in groups.items():
        if n in unclaimed:
            unclaimed.remove(n)
        else:
            fresh |= dict.fromkeys(places, new_size())
    return fresh


def _check_contained(body: Graph, results: Sequence[Value], varying: Sequence[Size] = ()) -> None:
    inner = inner_sizes(body, varying)
    if any(not inner.isdisjoint(symbols(*x.shape)) for x in results):
        raise UnsupportedError("a size that depends on data cannot leave its loop")
