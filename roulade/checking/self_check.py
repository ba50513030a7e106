"""What `compile(check=True)` does with the library that it has built."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

from roulade_runtime.inputs import solve_sizes
from roulade_runtime.model import Model
from roulade_runtime.report import printable

from ..frontend.original import ARGUMENT, Feeds, Original
from .comparison import compare
from .inputs import made_up, positive, resized, shape_at, tamed, varied
from .isolation import isolated
from .plan import Plan, Sizes
from .streams import as_offline

_CALLS_WITH_STATE = 10  # A model settles within 8.
_ENOUGH_SECONDS = 2.0  # After which a model with state gets no more than two calls in a row.
_PATIENCE_SECONDS = 15.0

log = logging.getLogger("roulade.check")


class Skipped(Exception):
    """There is nothing to compare."""


def difference(original: Original, model: Model, plan: Plan) -> str:
    """What differs, or ""."""
    work = partial(_difference, original, as_offline(model), plan)
    return guarded(work, model, original.engine, plan.is_unbounded, original.may_crash)


def guarded(
    work: Callable[[], str], model: Model, engine: str, is_unbounded: bool, may_crash: bool
) -> str:
    """What `work` finds, or "" if it cannot be done."""
    try:
        description = model.contexts.description
        if description["device"] and is_unbounded:
            raise Skipped("a call on a GPU cannot be given a time limit")
        # A driver does not survive a fork.
        if (may_crash or is_unbounded) and not description["device"]:
            found = isolated(work, _PATIENCE_SECONDS)
        else:
            found = work()
    except Exception as error:  # The library is built, and nothing here may take it from the user.
        log.info("the library was not checked: %r", error)
        return ""
    log.info("the library was checked against %s", engine)
    return found


def _difference(original: Original, model: Model, plan: Plan) -> str:
    description = model.description
    symbols, inputs = list(plan.program.sizes), description["inputs"]
    given, sizes = original.example, dict(plan.program.sizes)
    if given is not None:
        shapes = [given[spec["name"]].shape for spec in inputs]
        sizes = dict(zip(symbols, solve_sizes(description, shapes), strict=True))
    first = plan.affordable(sizes, sum(task.flops * task.weight for task in model.report.tasks))
    if first is None:
        raise Skipped("a call is too large")
    example = given or positive(made_up(description, {s.name: n for s, n in first.items()}))

    def at(sizes: Sizes) -> Feeds:
        values = [sizes[symbol] for symbol in symbols]
        return tamed({x["name"]: resized(example[x["name"]], shape_at(x, values)) for x in inputs})

    for each in first, *plan.others(first):
        # State that tracing cannot see shows at the second call.
        has_state = description["state"] and not model.report.stream
        count = _CALLS_WITH_STATE if has_state else 2 if each is first else 1
        found = compare(original, model.clone(), _calls(at(each), count), plan.precision)
        where = "".join(f", {symbol.name} = {size}" for symbol, size in each.items())
        if wrong := found.wrong:
            name, call = wrong[0].name, wrong[0].call
            what = "argument" if name.startswith(ARGUMENT) else "result"
            said = f"the {what} {name.removeprefix(ARGUMENT)!r} {wrong[0].remark}"
            return printable(f"at call {call}{where}: {said}")
        if each is first and not found.calls:
            raise Skipped(f"{original.engine} does not run it: {found.failure!r}")
        # Only the user's own example is known to be valid.
        if given and each == sizes and found.refusal and not found.answered:
            return printable(f"at call 1{where}: it refuses the example: {found.refusal}")
    return ""


def _calls(feeds: Feeds, count: int) -> Iterator[Feeds]:
    end = time.monotonic() + _ENOUGH_SECONDS
    for number in range(count):
        if number < 2 or time.monotonic() < end:
            yield varied(feeds, number) if number else feeds
