"""A budget for tuning, and how to spend it."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    trials: int | None = None
    seconds: float | None = None
    policy: str = "gradient"
    log_dir: str | os.PathLike[str] | None = None
    rpc: str | None = None
    seed: int = 0
    early_stop: bool = True
