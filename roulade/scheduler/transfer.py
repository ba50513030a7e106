"""Schedules for a task, from the records of similar ones."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ..schedules import Knobs, Template
from .records import Record, Store, best_of, extents_of, latest, sizes_of

NEAR = 4.0  # Unmeasured, a schedule is borrowed only within this factor in each extent.


def borrowed(template: Template, store: Store, within: float = math.inf) -> Iterator[Knobs]:
    """What tuning changed in similar tasks, applied to this one's default: the nearest first."""
    task, others = template.task, defaultdict[object, list[Record]](list)
    for record in store.family(task):
        others[record.task, *record.sizes].append(record)
    others.pop((task.key, *sizes_of(task)), None)
    bests = (best_of(latest(records)) for records in others.values() if was_tuned(records))
    extents = extents_of(task)

    def gaps(record: Record) -> list[float]:
        pairs = zip(extents, record.extents, strict=False)
        return [max(a, b, 1) / max(1, min(a, b)) for a, b in pairs]

    for record in sorted(filter(None, bests), key=lambda record: math.prod(gaps(record))):
        if max(gaps(record), default=1) <= within and (knobs := _adapted(template, record)):
            yield knobs


def was_tuned(records: list[Record]) -> bool:
    return any(record.latency and record.knobs != record.default for record in records)


def _adapted(template: Template, record: Record) -> Knobs | None:
    space = template.space()
    if record.knobs.keys() != space.keys():
        return None
    nearest = {
        name: min(space[name], key=lambda value: abs(value - wanted))
        for name, wanted in record.knobs.items()
    }
    # Knobs that tuning left alone may have been forced by the other task's sizes.
    changed = {k: v for k, v in nearest.items() if record.knobs[k] != record.default.get(k)}
    return next(filter(template.valid, (template.default() | changed, nearest)), None)
