"""Running totals along an axis."""

from ..ir import Value
from .elementwise import apply, cast
from .loops import scan
from .reductions import STEPS, identity, running_dtype, widened
from .terms import is_float
from .views import full, move_axis


def cumulative(
    function: str, x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    """A running "sum", "prod", "max" or "min". An exclusive one leaves each element itself out."""
    rows = move_axis(x, axis, 0)
    dtype = running_dtype(rows, 0) if function == "prod" else widened(x).dtype
    if function == "sum" and is_float(dtype):
        dtype = "float64"  # As in PyTorch.

    def step(total: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        after = apply(STEPS[function], total[0], cast(row[0], dtype))
        return [after], [cast(total[0] if exclusive else after, x.dtype)]

    start = full(rows.shape[1:], identity(function, dtype), dtype)
    return move_axis(scan(step, [start], [rows], rows.shape[0], reverse)[1][0], 0, axis)
