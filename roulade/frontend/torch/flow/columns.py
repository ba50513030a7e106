"""Packs the items of a list into columns: tensors with a row for each item.

Where one extent differs from item to item, there are two: those extents, and the items
concatenated along that axis. A `form` here is one of `forms`, which use this for their lists.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .refusals import Conflict
from .runs import Run, Spec
from .session import current
from .symbols import Int
from .values import scalar


def column_specs(form: Any, rows: Int | None = None) -> list[Spec]:
    return [column for spec in form.specs() for column in spec.columns(rows)]


def columns_of(items: Sequence[Any], form: Any) -> list[Tensor]:
    specs = column_specs(form)
    if len(items) > 1 and all(x is None for x in items):  # Made to be filled in.
        return _repeated(None, len(items), form)
    parts = [_recast(x, form) if type(x) is Run else _row(x, form) for x in items]
    if len(parts) < 2:
        return parts[0] if parts else [spec.blank() for spec in specs]
    pairs = zip(specs, zip(*parts, strict=True), strict=True)
    return [current().memory.link(torch.cat(xs, spec.ragged[0]), xs) for spec, xs in pairs]


def joined(stacked: Tensor, axis: int) -> Tensor:
    """The rows, concatenated along one of their axes."""
    return stacked.movedim(0, axis).flatten(axis, axis + 1)


def _row(item: Any, form: Any) -> list[Tensor]:
    columns = []
    for spec, x in zip(form.specs(), form.flatten(item), strict=True):
        lengths = [scalar(x.shape[axis], torch.int64)[None] for axis in spec.ragged]
        columns += [*lengths, x] if lengths else [x[None]]
    return columns


def _repeated(item: Any, count: Int, form: Any) -> list[Tensor]:
    if any(spec.ragged for spec in form.specs()):
        raise Conflict("a list repeats an item, and the shapes of the others vary")
    return [x.expand(count, *x.shape[1:]) for x in _row(item, form)]


def _recast(run: Run, form: Any) -> list[Tensor]:
    """The run's columns, for a form that is at least as wide as its own."""
    table = run.pack()
    if not table.columns:  # Nothing differs from item to item.
        return _repeated(table.at(0), run.count, form)
    if len(table.form.specs()) != len(form.specs()):
        raise Conflict("the items of a list are not all alike")
    given, columns = iter(table.columns), []
    for own, spec in zip(table.form.specs(), form.specs(), strict=True):
        if own.ragged:
            columns += [next(given), next(given)]
        elif spec.ragged:
            x, (axis,) = next(given), spec.ragged
            lengths = torch.full(x.shape[:1], x.shape[axis + 1], dtype=torch.int64)
            columns += [lengths, current().memory.link(joined(x, axis), [x])]
        else:
            columns.append(next(given).to(spec.dtype))
    return columns
