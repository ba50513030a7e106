"""Keeps large tiles off the stack, of which a caller's thread may have little.

Each thread of a call has scratch memory, as much as any kernel needs. A kernel's tiles lie there
side by side and never overlap, so that each is a variable of its own which LLVM knows to alias
nothing. A tile made within a parallel loop is that thread's. One made outside is the caller's, and
all threads share it, as they would on its stack.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx

ATTRIBUTE = "roulade.scratch_bytes"

_LINE = 64
_REGISTER_BYTES = 256  # A tile of this size is mostly a variable, which takes no memory at all.
_SMALL_BYTES = 4 << 10  # LLVM may keep such a tile in registers too, if it is on the stack.
_STACK_BYTES = 16 << 10  # For all the small tiles of a kernel.


class Scratch:
    """Places the tiles of one kernel."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._on_stack = 0
        self._base: Any = None  # Of the thread whose code is being written, once it needs one.

    def takes(self, nbytes: int) -> bool:
        """Whether a new tile belongs here. If not, it counts as being on the stack."""
        if nbytes <= _REGISTER_BYTES:
            return False
        if nbytes > _SMALL_BYTES or self._on_stack + nbytes > _STACK_BYTES:
            return True
        self._on_stack += nbytes
        return False

    def place(self, buffer: Any, dtype: str, nbytes: int) -> list[Any]:
        """The statements that give a buffer memory of its own, which starts on a cache line."""
        if self._base is None:
            self._base = tirx.Var("scratch", ir.PointerType(ir.PrimType("uint8")))
        pointer = tirx.Var("tile", ir.PointerType(ir.PrimType(dtype)))
        offset = tirx.IntImm("int64", self.nbytes)
        address = tirx.call_intrin(pointer.ty, "tirx.handle_add_byte_offset", self._base, offset)
        self.nbytes += -(-nbytes // _LINE) * _LINE
        return [
            tirx.Bind(pointer, address),
            tirx.AttrStmt(pointer, "storage_alignment", _LINE, tirx.Evaluate(0)),
            tirx.DeclBuffer(buffer, data=pointer),
        ]

    def prologue(self) -> list[Any]:
        """What a thread's code begins with. Asking later would cost a loop its vector registers."""
        if self._base is None:
            return []
        return [tirx.Bind(self._base, tirx.call_extern(self._base.ty, "roulade_scratch"))]

    @contextmanager
    def other_thread(self, body: list[Any]) -> Iterator[None]:
        """Within this, `body` is written, which any thread may run."""
        outer, self._base = self._base, None
        try:
            yield
            body[:0] = self.prologue()
        finally:
            self._base = outer


def scratch_source(kernels: Iterable[Any]) -> str:
    """The C that tells c/runtime.c how much a thread needs for any of these TIR functions."""
    nbytes = max((int(kernel.attrs.get(ATTRIBUTE, 0)) for kernel in kernels), default=0)
    return f"\nint64_t roulade_scratch_bytes(void) {{ return {nbytes}; }}\n"
