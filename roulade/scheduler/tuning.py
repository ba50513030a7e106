"""A budget for tuning, and how to spend it."""

import math
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ..errors import InputError

DEFAULT_SECONDS = 60.0
POLICIES = ("gradient", "round-robin")

# New work ends this share of `seconds` early, and work under way may end as much late.
_MARGIN = 0.03
_TRACKER = re.compile(r"([^/\s]+):([0-9]{1,5})/([^\s:]+)")


@dataclass(frozen=True)
class Tuning:
    """`trials` and `seconds` are new work, over all tasks: the first one reached ends it.

    With neither, the budget is 60 seconds. See docs/tuning.md.
    """

    trials: int | None = None
    seconds: float | None = None
    policy: str = "gradient"
    log_dir: str | os.PathLike[str] | None = None
    rpc: str | None = None
    seed: int = 0
    early_stop: bool = True

    def __post_init__(self) -> None:
        rules = {
            "trials": (self.trials is None or _amount(self.trials, Integral), "an integer >= 0"),
            "seconds": (self.seconds is None or _amount(self.seconds, Real), "a number >= 0"),
            "policy": (self.policy in POLICIES, '"gradient" or "round-robin"'),
            "log_dir": (isinstance(self.log_dir, str | os.PathLike | None), "a folder's path"),
            "rpc": (self.rpc is None or split_tracker(self.rpc), '"host:port/key"'),
            "seed": (_amount(self.seed, Integral), "an integer >= 0"),
            "early_stop": (isinstance(self.early_stop, bool), "True or False"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise InputError(f"Tuning's {name} must be {expected}, got {getattr(self, name)!r}")


def split_tracker(rpc: object) -> tuple[str, int, str] | None:
    """The host, port and key."""
    match = _TRACKER.fullmatch(rpc) if isinstance(rpc, str) else None
    if match is None or not 0 < int(match[2]) < 1 << 16:
        return None
    return match[1].strip("[]"), int(match[2]), match[3]


def _amount(number: Any, kind: type) -> bool:
    wrong = isinstance(number, bool) or not isinstance(number, kind)
    return not wrong and 0 <= number < math.inf


class Budget:
    """What is left of a `Tuning`. Its clock starts when it is made."""

    def __init__(self, tuning: Tuning) -> None:
        seconds = math.inf if tuning.trials is not None else DEFAULT_SECONDS
        self.seconds = seconds if tuning.seconds is None else float(tuning.seconds)
        self.trials = math.inf if tuning.trials is None else int(tuning.trials)
        self.spent = 0  # Trials.
        self.interrupted = False
        self._start = time.monotonic()
        self._held = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        """Seconds in which to start new work."""
        end = self.seconds * (1 - _MARGIN) - self._held
        return 0.0 if self.interrupted else max(0.0, end - self.elapsed)

    @property
    def overdue(self) -> bool:
        """Whether work under way must be given up."""
        return self.interrupted or self.elapsed > self.seconds * (1 + _MARGIN)

    def expected_left(self) -> float | None:
        """Seconds until either limit is reached, at the pace so far."""
        pace = self.elapsed / self.spent if self.spent else math.inf
        left = min(self.left, (self.trials - self.spent) * pace if self.trials else 0.0)
        return left if left < math.inf else None

    @contextmanager
    def holding_back(self, seconds: float) -> Iterator[None]:
        """Keeps so much for the work that comes afterwards, but a quarter of all at most."""
        before, self._held = self._held, self._held + min(seconds, self.seconds / 4)
        try:
            yield
        finally:
            self._held = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Building a model's library is not tuning."""
        start = time.monotonic()
        try:
            yield
        finally:
            self._start += time.monotonic() - start

    @contextmanager
    def ended_by_ctrl_c(self) -> Iterator[None]:
        """The first Ctrl-C ends the budget, and a second one raises as usual.

        An exception could not do that job: TVM's search turns those of its callbacks into others.
        """

        def interrupt(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if ours:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
