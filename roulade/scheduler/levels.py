"""Shares one budget among the x86-64 levels of a library, whose tasks are tuned apart."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..codegen import Target
from ..errors import warn
from .tuning import DEFAULT_SECONDS, Tuning


def budgets_for(targets: Sequence[Target], tuning: Tuning | None) -> list[Tuning | None]:
    """An equal share for each that can be measured, or for each if none can, to be refused."""
    if tuning is None or len(targets) == 1:
        return [tuning] * len(targets)
    tuned = [x for x in targets if tuning.rpc or not x.lacking] or list(targets)
    for target in (x for x in targets if x not in tuned):
        warn(f"{target.level} is not tuned, since this machine lacks {', '.join(target.lacking)}.")
    trials, count = tuning.trials, len(tuned)
    seconds = DEFAULT_SECONDS if trials is tuning.seconds is None else tuning.seconds
    shares = {
        target: replace(
            tuning,
            trials=None if trials is None else (trials + count - 1 - k) // count,
            seconds=None if seconds is None else seconds / count,
            log_dir=None if tuning.log_dir is None else Path(tuning.log_dir, target.level),
        )
        for k, target in enumerate(tuned)
    }
    return [shares.get(target) for target in targets]
