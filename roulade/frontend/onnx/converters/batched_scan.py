"""The Scan of opset 8, which scans each row of a batch by itself, and to a length of its own."""

from collections.abc import Sequence
from typing import TypeAlias

from .... import ops
from ....errors import ModelError
from ....ir import Value
from ..importer import Body
from ..partial_evaluation import in_loop
from ..registry import converts, tensor
from .indexing import reverse_sequence

Values: TypeAlias = list[Value]


@converts("Scan", before=9)
def batched_scan(
    lengths: Value | None = None,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    """Past its length, a row keeps its state and gives zeros."""
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"it cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    states = len(inputs) - num_scan_inputs
    batch, trips = inputs[states].shape[:2]
    ends = ops.full((batch,), 0, "int64") + trips if lengths is None else lengths
    ends = ops.bounded(ends, trips + 1, wrap=False)
    scanned = [
        reverse_sequence(x, ends, batch_axis=0, time_axis=1) if backwards else x
        for x, backwards in zip(inputs[states:], directions or [0] * num_scan_inputs, strict=True)
    ]

    def step(carried: Values, slices: Values) -> tuple[Values, Values]:
        *given, active = slices
        with in_loop():
            results = [tensor(item) for item in body(*carried, *given)]
        pairs = zip(results[:states], carried, strict=True)
        after = [ops.where(active, new, old) for new, old in pairs]
        return after, [ops.where(active, row, 0) for row in results[states:]]

    def scan_row(_: Values, row: Values) -> tuple[Values, Values]:
        last, scan_outputs = ops.scan(step, row[:states], row[states:], trips)
        return [], [*last, *scan_outputs]

    active = ops.arange(trips) < ops.unsqueeze(ends, 1)
    return tuple(ops.scan(scan_row, [], [*inputs[:states], *scanned, active], batch)[1])
