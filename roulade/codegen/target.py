"""The machine that code is generated for."""

import os
import platform
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm.target import codegen

from ..errors import InputError, UnsupportedError

THREAD_LIMIT = 256  # As in c/runtime.h.


@dataclass(frozen=True)
class Target:
    spec: str  # A TVM target, as JSON.
    threads: int

    @cached_property
    def tvm(self) -> Any:
        return tvm.target.Target(self.spec)

    @cached_property
    def features(self) -> frozenset[str]:
        """The instruction sets that the code may use, by LLVM's names."""
        return frozenset(map(str, codegen.llvm_get_cpu_features(self.tvm)))

    @cached_property
    def vector_bytes(self) -> int:
        return max(16, int(codegen.llvm_get_vector_width(self.tvm)) // 8)

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if "sse2" in self.features and "avx512f" not in self.features else 32

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // max(4, np.dtype(dtype).itemsize)


def make_target(target: Any = "cpu", threads: int | None = None) -> Target:
    if threads is None:
        threads = min(len(os.sched_getaffinity(0)), THREAD_LIMIT)
    if not isinstance(threads, int) or not 1 <= threads <= THREAD_LIMIT:
        raise InputError(f"threads must be an integer from 1 to {THREAD_LIMIT}, got {threads!r}")
    if isinstance(target, str) and target == "cpu":
        target = {"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()}
    try:
        parsed = tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f'target must be "cpu" or a TVM target, got {target!r}') from error
    triple = str(parsed.attrs.get("mtriple", platform.machine()))
    if parsed.kind.name != "llvm" or not triple.startswith(platform.machine()):
        raise UnsupportedError(f"the target {target!r} is not supported: only this kind of CPU is")
    return Target(str(parsed), threads)
