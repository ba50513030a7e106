"""Builds kernels into libraries that a worker can run."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm import tirx

from roulade_runtime.threads import THREAD_LIMIT

from ..codegen import Target, link
from ..schedules import Knobs
from .operands import OperandFile
from .tuning import Budget
from .workers import Failure

KERNEL = "kernel"  # The name to build a kernel under.


@dataclass(eq=False)
class Candidate:
    """A kernel, and all that a worker needs to run it as the model would."""

    knobs: Knobs
    operands: list[OperandFile]
    sizes: list[int]
    threads: int
    looped: bool = False
    footprint: int = 0  # The bytes that the model reads from one run of the kernel to the next.
    library: str = ""
    slices: int = 1  # The most threads that it keeps busy.
    seconds: float = 0.0  # Spent on building and measuring it.

    @property
    def files(self) -> set[str]:
        return {self.library, *(operand.file for operand in self.operands)} - {"-"}

    def load(self, slot: int) -> str:
        """The command that loads it."""
        head = slot, self.library, self.threads, int(self.looped), self.footprint
        operands = (field for operand in self.operands for field in operand)
        words = *head, len(self.sizes), *self.sizes, len(self.operands), *operands
        return f"load {' '.join(map(str, words))}"


Recipe = Callable[[], tuple[Any, Candidate]]  # Gives a TIR function, and how to run it.


def build(
    recipes: Sequence[Recipe], target: Target, folder: Path, budget: Budget
) -> list[Candidate | Failure | None]:
    """A candidate for each recipe, or None where the time ran out.

    Python writes the kernels one by one, while LLVM and the linker work on other threads.
    """

    def finish(kernel: Any, candidate: Candidate) -> Candidate | Failure | None:
        if not budget.left:
            return None
        start = time.monotonic()
        try:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                library = link(Path(scratch), [kernel], _entry(candidate), target)
                candidate.library = library.replace(f"{scratch}.so").name
        except Exception as error:
            return None if budget.interrupted else _unbuilt(error)  # Ctrl-C ends the linker too.
        candidate.seconds += time.monotonic() - start
        return candidate

    results: list[Callable[[], Candidate | Failure | None]] = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        for recipe in recipes:
            start = time.monotonic()
            if not budget.left:
                results.append(_given(None))
                continue
            try:
                kernel, candidate = recipe()
            except Exception as error:  # A template's fault costs the one schedule.
                results.append(_given(_unbuilt(error)))
                continue
            candidate.slices, candidate.seconds = _slices(kernel), time.monotonic() - start
            results.append(threads.submit(finish, kernel, candidate).result)
    return [result() for result in results]


def _given(result: Failure | None) -> Callable[[], Failure | None]:
    return lambda: result


def _unbuilt(error: Exception) -> Failure:
    last_line = str(error).strip().rpartition("\n")[2]
    return Failure(f"it does not build: {type(error).__name__}: {last_line[:200]}")


def _slices(kernel: Any) -> int:
    extents = [1]

    def visit(loop: Any) -> None:
        if loop.kind == tirx.ForKind.PARALLEL:
            extents.append(getattr(loop.extent, "value", THREAD_LIMIT))

    tvm_ffi.structural_walk(kernel.body, (tirx.For, visit))
    return max(extents)


def _entry(candidate: Candidate) -> str:
    pointers = [f"operands[{k}]" for k in range(len(candidate.operands))]
    integers = [*(f"sizes[{k}]" for k in range(len(candidate.sizes))), "trip"]
    types = ["char *"] * len(pointers) + ["int64_t"] * len(integers)
    return f"""#include <stdint.h>
int {KERNEL}({", ".join(types)});
void roulade_call(char **operands, const int64_t *sizes, int64_t trip) {{
  {KERNEL}({", ".join(pointers + integers)});
}}
"""
