"""The two kinds of loop that templates are made of: across threads, and in vectors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from tvm import tirx

from ...codegen import Builder
from ...codegen.statements import Divergent, Memory, Variable, sequence
from ...ir import Shape, Size
from ...ir.sizes import at_most, ceildiv, maximum, minimum, product
from ...ops.terms import Term

# What a loop that runs in scalars counts for, in gathers.
_SCALAR_COST = 100
_BETWEEN_PAUSES = 16
LINE = 64  # Bytes.
_COUNTER_GAP = 16  # In int64: two cache lines.


class Lanes(NamedTuple):
    column: Size
    lane: Size
    fresh: Term | None  # Which lanes the vector before did not cover, or None for all.


@contextmanager
def shared(code: Builder, units: Size, threads: int, alternate: bool = False) -> Iterator[Size]:
    """A loop in which each thread takes one range, and the same one on every run.

    With `alternate`, every other run goes backwards, and starts on what is still in the cache.
    """
    with code.loop(1 if units == 1 else threads, parallel=True) as thread:
        begin, count = portion(code, units, thread, 1 if units == 1 else threads)
        with code.loop(count) as i:
            if alternate:
                i += code.name(code.trip % 2, 0, 1) * (count - 1 - 2 * i)
            yield code.name(begin + i, 0, units - 1)


@contextmanager
def balanced(code: Builder, units: Size, threads: int) -> Iterator[tuple[Size, Size]]:
    """A loop in which each two threads start at the two ends of a range, and stop where they meet.

    A core that is slower or shared then does less. Yields the unit, and 1 if going backwards.
    """
    counters = code.stack("int64", -(-threads // 2) * _COUNTER_GAP)
    with code.loop(-(-threads // 2)) as pair:
        code.store(counters, pair * _COUNTER_GAP, code.integer(0))
    with code.loop(threads, parallel=True) as thread:
        pair, backwards = thread // 2, code.name(thread % 2, 0, 1)
        begin = code.name(units * 2 * pair // threads, 0, units)
        count = code.name(units * minimum(2 * pair + 2, threads) // threads - begin, 0, units)
        counter = tirx.BufferLoad(counters.buffer, [code.integer(pair * _COUNTER_GAP).expr])
        taken = tirx.call_extern("int64", "roulade_take", tirx.address_of(counter))
        done, limit = Variable(code, "int64"), code.integer(count).expr
        done.set(code.integer(0))
        with code.block() as body:
            i = code.name(done.get(), 0, units - 1)
            yield code.name(begin + i + backwards * (count - 1 - 2 * i), 0, units - 1), backwards
            done.set(done.get() + 1)
        code.add(tirx.While(tirx.LT(taken, limit), sequence(body)))


def sweep(
    code: Builder,
    extent: Size,
    width: int,
    body: Callable[[Lanes], None],
    share: tuple[Size, int] = (0, 1),
    low: Size = 0,
    within: tuple[Size, Size] | None = None,
    pause: Callable[[], None] | None = None,
) -> None:
    """Runs `body` over `range(low, extent)` in vectors, or over one of so many shares of it.

    There is no loop for a remainder: the last vector moves back to end at the end. The range is
    cut where a concatenation changes its source, and runs in scalars if it still diverges.
    `within` is a range outside of which vectors are skipped. Two on each side of it may still run.
    `pause` is called after every few vectors, and after the last.
    """
    length = extent - low

    def run(width: int) -> None:
        begin, count = portion(code, ceildiv(length, width), *share)
        if within:
            begin = code.name(maximum(within[0] - low, 0) // width, 0, 1 << 48)
            count = ceildiv(maximum(minimum(within[1], extent) - low, 0), width) - begin
            count = code.name(maximum(count, 0), 0, 1 << 48)
        with pausing(code, count, pause) as i:
            first, exact = low + (begin + i) * width, length % width == 0
            start = first if exact else minimum(first, extent - width)
            with code.scoped(), code.lanes(start, width, low, extent - 1) as (j, lane):
                body(Lanes(j, lane, None if exact else code.integer(j) >= code.integer(first)))

    width = max(1, min(width, length)) if isinstance(length, int) else width
    try:
        with code.scoped():
            code.if_at_most(width, length, lambda: run(width), lambda: run(1))
    except Divergent as divergent:
        cut = divergent.cut
        if cut is None or not (at_most(low + 1, cut) and at_most(cut + 1, extent)):
            code.gathers += _SCALAR_COST
            run(1)
        else:
            sweep(code, cut, width, body, share, low, within, pause)
            sweep(code, extent, width, body, share, cut, within, pause)


def longest_run(
    code: Builder,
    shape: Shape,
    touch: Callable[[Size], object],
    within: Size | None = None,
    periods: Sequence[int] = (),
) -> tuple[Size, int]:
    """How many consecutive positions of `shape` to sweep at a time, and the gathers that takes.

    It is the longest run of trailing axes, dividing `within`, with the fewest gathers, or else one
    of the `periods` that divide the last axis. `touch` does the work for one position; what it
    writes is dropped.
    """
    total = product(shape)
    runs = dict.fromkeys(product(shape[axis:]) for axis in range(len(shape)))
    runs |= dict.fromkeys(n for n in periods if shape and shape[-1] % n == 0)
    best: tuple[Size, int] | None = None
    for run in runs:
        if run == 1 or (within is not None and within % run != 0):
            continue
        gathers = _gathers(code, total // run, run, touch)
        if best is None or gathers < best[1]:
            best = run, gathers
        if gathers == 0:
            break
    return best or (total if within is None else within, 0)


@contextmanager
def pausing(code: Builder, count: Size, pause: Callable[[], None] | None) -> Iterator[Size]:
    """A loop that calls `pause` after every few trips, and after the last."""
    if pause is None:
        with code.loop(count) as i:
            yield i
        return
    with code.loop(ceildiv(count, _BETWEEN_PAUSES)) as stretch:
        first = stretch * _BETWEEN_PAUSES
        with code.loop(minimum(_BETWEEN_PAUSES, count - first)) as i:
            yield code.name(first + i, 0, count - 1)
        pause()


def _gathers(code: Builder, count: Size, run: Size, touch: Callable[[Size], object]) -> int:
    def body(lanes: Lanes) -> None:
        touch(outer * run + lanes.column)

    before = code.gathers
    with code.block(), code.loop(count) as outer:
        sweep(code, run, 2, body)
    return code.gathers - before


def aligned_stack(code: Builder, dtype: str, count: int) -> Memory:
    """Room that starts on a cache line. TVM aligns it to 16 bytes, unless it is of vectors."""
    lines = code.stack("float32x16", -(-count * np.dtype(dtype).itemsize // LINE))
    return code.retyped(lines, dtype)


def portion(code: Builder, units: Size, share: Size, shares: int) -> tuple[Size, Size]:
    """The first unit of a share, and how many it has."""
    if units % shares == 0:
        return share * (units // shares), units // shares
    begin = code.name(units * share // shares, 0, units)
    return begin, code.name(units * (share + 1) // shares - begin, 0, units)
