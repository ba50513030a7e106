"""Schedules for a task, from the records of similar ones, and of its own earlier forms."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ..codegen import GENERATOR
from ..partition import Task
from ..schedules import Knobs, Template
from .records import TEMPLATE, Record, Store, best_of, extents_of, sizes_of, standing, was_tuned

NEAR = 4.0  # Unmeasured, a schedule is borrowed only within this factor in each extent.
_STARTING_POINTS = 2  # The most for one task.


def borrowed(template: Template, store: Store, within: float = math.inf) -> Iterator[Knobs]:
    """What tuning changed in similar tasks, applied to this one's default: the nearest first."""
    task, extents = template.task, extents_of(template.task)

    def gaps(record: Record) -> list[float]:
        pairs = zip(extents, record.extents, strict=False)
        return [max(a, b, 1) / max(1, min(a, b)) for a, b in pairs]

    for record in sorted(_winners(task, store), key=lambda record: math.prod(gaps(record))):
        if max(gaps(record), default=1) <= within and (knobs := _adapted(template, record)):
            yield knobs


def starting_points(template: Template, store: Store) -> list[Knobs]:
    """What won in an earlier version for a kernel like this one, and is yet to be measured."""
    task, known = template.task, [template.default(), *(r.knobs for r in store.of(template))]
    extents, points = extents_of(task), list[Knobs]()
    old = [r for r in _winners(task, store) if r.generator != GENERATOR and r.extents == extents]
    for record in old[:_STARTING_POINTS]:
        knobs = template.default() | _nearest(template, record)
        if template.valid(knobs) and knobs not in known + points:
            points.append(knobs)
    return points


def _winners(task: Task, store: Store) -> list[Record]:
    """The best knobs of each other task of the family that was tuned. Namesakes come first."""
    others = defaultdict[object, list[Record]](list)
    for record in store.family(task):
        if record.search == TEMPLATE:  # A trace's tiles fit no other extents.
            others[record.task, *record.sizes].append(record)
    others.pop((task.key, *sizes_of(task)), None)
    bests = (best_of(standing(records)) for records in others.values() if was_tuned(records))
    return sorted(filter(None, bests), key=lambda record: record.name != task.name)


def _nearest(template: Template, record: Record) -> Knobs:
    """For each of the record's knobs that the template has, the nearest value that it allows."""
    space = template.space()
    return {
        name: min(space[name], key=lambda value: abs(value - wanted))
        for name, wanted in record.knobs.items()
        if name in space
    }


def _adapted(template: Template, record: Record) -> Knobs | None:
    if record.knobs.keys() != template.space().keys():
        return None
    nearest = _nearest(template, record)
    # Knobs that tuning left alone may have been forced by the other task's sizes.
    changed = {k: v for k, v in nearest.items() if record.knobs[k] != record.default.get(k)}
    return next(filter(template.valid, (template.default() | changed, nearest)), None)
