"""Copies a small matrix between a tensor and a tile, whichever of its axes lies in vectors."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from ....codegen import Builder
from ....ir import Size
from ....ir.sizes import ceildiv, minimum
from ....ops.terms import Term
from ..loops import sweep
from ..shuffles import transposed

Load: TypeAlias = Callable[[Size, Size], Term]  # From a row and a column.
Store: TypeAlias = Callable[[Size, Size, Size, Term], None]  # A row, a column, a lane and a term.


def in_vectors(code: Builder, extent: Size, touch: Callable[[Size], object]) -> bool:
    """Whether `touch` needs no gather along an axis, by a dry run."""
    before = code.gathers
    with code.block(), code.lanes(0, 2, 0, extent - 1) as (i, _):
        touch(i)
    return code.gathers == before


def transfer(
    code: Builder, lanes: int, rows: Size, columns: Size, load: Load, store: Store
) -> None:
    """`store` must take vectors along the columns."""

    def by_rows() -> None:
        with code.loop(rows) as r:
            sweep(code, columns, lanes, lambda at: store(r, at.column, at.lane, load(r, at.column)))

    def by_squares() -> None:
        with code.loop(ceildiv(rows, lanes)) as i, code.loop(ceildiv(columns, lanes)) as j:
            row = code.name(minimum(i * lanes, rows - lanes), 0, rows - 1)
            column = code.name(minimum(j * lanes, columns - lanes), 0, columns - 1)
            with code.lanes(row, lanes, 0, rows - 1) as (r, _):
                lines = [code.keep(load(r, column + k)) for k in range(lanes)]
            with code.lanes(column, lanes, 0, columns - 1) as (c, lane):
                for k, line in enumerate(transposed(lines, lanes, lanes)):
                    store(row + k, c, lane, line)

    if in_vectors(code, columns, partial(load, 0)) or not in_vectors(
        code, rows, lambda r: load(r, 0)
    ):
        by_rows()
    else:
        code.if_at_most(lanes, minimum(rows, columns), by_squares, by_rows)
