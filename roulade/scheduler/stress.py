"""The last check of a winner: on awkward operands, it must do what the incumbent does.

A model's tensors start wherever a view does, and its data may be anything.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..schedules import Template
from .candidates import Candidate
from .measuring import outcome
from .operands import Operands, mismatch
from .workers import Failure, Worker

_FAR = 1 << 20  # An index that is out of range.


def stress(
    worker: Worker,
    template: Template,
    operands: Operands,
    incumbent: Candidate,
    challenger: Candidate,
    latency: float,
) -> None:
    """Raises a `Failure` if they differ."""
    for name, spoil in _cases(template):
        old, new = (
            replace(x, operands=operands.awkward(x.operands, spoil))
            for x in (incumbent, challenger)
        )
        try:
            expected_fault, expected = outcome(worker, old, latency)
        except Failure:  # Such operands make a loop endless, whatever its schedule.
            continue
        try:
            fault, found = outcome(worker, new, latency)
            if bool(fault) != bool(expected_fault):
                raise Failure("it reports a fault" if fault else "it misses a fault")
            if not fault and (wrong := mismatch(template.task, expected, found)):
                raise Failure(wrong)
        except Failure as failure:
            worker.stop()  # It may have written anywhere.
            raise Failure(f"{name}: {failure}") from failure


def _cases(template: Template) -> Iterator[tuple[str, Callable[[np.ndarray], None]]]:
    task = template.task
    yield "at unaligned addresses", _unchanged
    # Skipping zeros, Winograd's method and sums in integers each spread a NaN in their own way.
    if template.saving == 1 and not task.pattern:
        yield "with NaN and infinity", _not_finite
    if task.fallible:
        yield "with an index out of range", _out_of_range


def _unchanged(data: np.ndarray) -> None:
    pass


def _not_finite(data: np.ndarray) -> None:
    """So few that most results stay finite."""
    if data.dtype.kind == "f" and data.size:
        data[[0, data.size // 2, -1]] = np.inf, -np.inf, np.nan


def _out_of_range(data: np.ndarray) -> None:
    if data.dtype.kind in "iu":
        data[-1:] = min(_FAR, np.iinfo(data.dtype).max)
