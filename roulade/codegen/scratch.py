"""Keeps large tiles off the stack, of which a caller's thread may have little.

Each thread of a call has scratch memory, as much as any kernel needs. A kernel's tiles lie there
side by side and never overlap, so that each is a variable of its own which LLVM knows to alias
nothing. A tile made within a parallel loop is that thread's. One made outside is the caller's, and
all threads share it, as they would on its stack.
"""

from collections.abc import Iterable
from typing import Any

ATTRIBUTE = "roulade.scratch_bytes"


def scratch_source(kernels: Iterable[Any]) -> str:
    """The C that tells c/runtime.c how much a thread needs for any of these TIR functions."""
    nbytes = max((int(kernel.attrs.get(ATTRIBUTE, 0)) for kernel in kernels), default=0)
    return f"\nint64_t roulade_scratch_bytes(void) {{ return {nbytes}; }}\n"
