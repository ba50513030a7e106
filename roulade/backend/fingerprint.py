"""The key under which the build cache keeps a library: a digest of all that shapes it."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tvm

import roulade_runtime

from ..cache import checksum
from ..codegen import Target
from ..codegen.devices import nvcc
from ..linker import compiler
from ..schedules import Knobs, Template

_PACKAGES = Path(__file__).parents[1], Path(roulade_runtime.__file__).parent
# Read on import, since the files may change while this process goes on with their old code.
_OWN_SOURCE = sorted(
    checksum(path)
    for package in _PACKAGES
    for pattern in ("*.py", "c/*.[ch]")
    for path in package.rglob(pattern)
)


def fingerprint(
    source: str,
    description: dict[str, Any],
    schedules: Iterable[tuple[Template, Knobs]],
    targets: Sequence[Target],
) -> str:
    """It takes what is cheap to generate as generated, and the kernels by what they are made of.

    The description has the digest of the weights.
    """
    kernels = [
        (type(t).__name__, t.task.digest, list(t.task.sizes.values()), t.task.looped, knobs)
        for t, knobs in schedules
    ]
    target = targets[0]
    command = [*compiler(target.platform).command, *([nvcc()] if target.device == "cuda" else [])]
    programs = [Path(found).stat() for word in command if (found := shutil.which(word))]
    tools = command, [(program.st_size, program.st_mtime_ns) for program in programs]
    versions = _OWN_SOURCE, tvm.__version__, os.confstr("CS_GNU_LIBC_VERSION"), tools
    # Measurements change no code. They have room in the description, and are written on export.
    tasks = [
        (task["name"], task["weight"], task["flops"]) for task in description["report"]["tasks"]
    ]
    unmeasured = {"tasks": tasks, "groups": None, "lower_levels": None}
    facts = description | {"report": description["report"] | unmeasured}
    parts = source, facts, kernels, repr(targets), versions
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:32]
