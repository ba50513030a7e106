"""What a command gives back."""

from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from roulade_runtime.containers import Archive, images
from roulade_runtime.description import describe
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


def platform_facts(library: Path) -> dict[str, Any]:
    with library.open("rb") as file:
        found = images(file)
        return {
            "system": describe(found[0])["system"],
            "architectures": [describe(image)["architecture"] for image in found],
            "static": isinstance(found[0], Archive),
        }
