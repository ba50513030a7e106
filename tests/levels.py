"""Builds and opens libraries for several x86-64 levels."""

import os
from itertools import count
from unittest.mock import patch

from roulade import load, pipeline
from roulade.cache import Builds
from roulade.codegen import make_target, make_targets
from roulade.scheduler import Choice
from roulade.schedules import template_for

LEVELS = V4, V3, V2, V1 = ["x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64"]
_numbers = count()


def runnable(levels=LEVELS):
    return [level for level in levels if not make_target(level).lacking]


def at_level(model, level, folder, **options):
    """A process chooses once for each file, so it gets a new one."""
    model.export(path := folder / f"capped{next(_numbers)}.so")
    with patch.dict(os.environ, ROULADE_MAX_LEVEL=level):
        return load(path, **options)


def built_for(program, levels, knobs, weights=None):
    """`knobs` picks a schedule from a template."""
    targets = make_targets(levels, 2)
    lowered = pipeline.lower_levels({"": program}, weights, targets)
    scheduled = [
        pipeline.ScheduledModel(
            own, {x: Choice(knobs(template_for(x, target))) for x in tasks}, target
        )
        for (own, tasks), target in zip(lowered, targets, strict=True)
    ]
    return pipeline.build_levels(scheduled, ("graph", ""), Builds(None))


def weight_bytes(model):
    return model.description["weights"]["bytes"]
