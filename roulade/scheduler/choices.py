"""The schedule that each task is built with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..codegen import Target
from ..errors import UnsupportedError
from ..partition import Task
from ..schedules import Knobs, template_for
from .tuning import Tuning


@dataclass(frozen=True)
class Choice:
    knobs: Knobs
    source: str = "default"
    latency: float | None = None
    trials: int = 0


def choose_schedules(
    tasks: Sequence[Task],
    target: Target,
    tuning: Tuning | None,
    cache_dir: str | os.PathLike[str] | None,
) -> dict[Task, Choice]:
    if tuning is not None:
        raise UnsupportedError("tuning is not supported")
    return {task: Choice(template_for(task, target).default()) for task in tasks}
