"""Cuts a long sum of floats into segments, each of which is summed from zero.

An addition rounds by a share of the total so far, so one running sum of a million like numbers ends
1% off. A segment's error is only that of a short sum, and adding the segments up costs next to
nothing. A short sum stays whole. Where the length is symbolic, that is decided as the kernel runs,
and both cases share the code of the sum.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from ..codegen import Builder
from ..ir import Size, Value
from ..ir.sizes import at_most, ceildiv, maximum, minimum
from ..ops.reductions import SHORT, Reduce
from ..ops.terms import is_float

SEGMENT = 512
FLOAT32_LENGTH = 256  # The most elements that one lane adds in float32. More take float64.

Span: TypeAlias = tuple[Size, Size]  # A start and a count.


class Segments:
    def __init__(self, code: Builder, length: Size, dtype: str) -> None:
        excess = maximum(length - SHORT, 0) if is_float(dtype) else 0
        self._code, self._long = code, code.name(minimum(excess, 1), 0, 1)

    @property
    def may_be_long(self) -> bool:
        return self._long != 0

    def if_long(self, write: Callable[[], object]) -> None:
        self._code.if_at_most(1, self._long, write)

    @contextmanager
    def spans(self, extent: Size, length: int) -> Iterator[Span]:
        """A loop over `range(extent)` in spans of `length`. For a short sum it has one trip."""
        code, long = self._code, self._long
        if long == 0 or at_most(extent, length):
            yield 0, extent
            return
        with code.loop(code.name(1 + long * (ceildiv(extent, length) - 1), 1, 1 << 48)) as i:
            count = long * minimum(length, extent - i * length) + (1 - long) * extent
            yield i * length, code.name(count, minimum(extent, 1), extent)


def accumulator(result: Value, length: Size) -> str:
    """The dtype in which a reduction combines so many elements, where it has no segments."""
    assert isinstance(result.op, Reduce)
    drifts = result.op.function == "sum" and not at_most(length, FLOAT32_LENGTH)
    return "float64" if drifts and result.dtype == "float32" else result.dtype
