"""What a command gives back."""

from enum import IntEnum
from typing import Any, NamedTuple

from roulade_runtime.report import Report


class Exit(IntEnum):
    OK = 0
    MISMATCH = 1
    USAGE = 2
    MODEL = 3
    UNSUPPORTED = 4
    ENVIRONMENT = 5
    BUG = 70  # EX_SOFTWARE. Python's own 1 would pass for a mismatch.


class Outcome(NamedTuple):
    facts: dict[str, Any]  # For --json.
    text: str
    code: Exit = Exit.OK


def facts_of(report: Report) -> dict[str, Any]:
    return report.to_json() | {"estimated_latency": report.estimated_latency}
