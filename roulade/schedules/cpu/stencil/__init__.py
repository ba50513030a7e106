"""The templates for reductions over sliding windows: pooling, and convolutions that are no matmul.

Both sum a tile of outputs in registers, so that neighbours share their loads. They differ in what
the lanes of a vector are: channels, or places along a line of one channel.
"""

from ....codegen import Target
from ....partition import Task
from .geometry import Stencil, sliding
from .interleaved import Interleaved
from .planar import Planar


def stencil_template(task: Task, target: Target) -> Stencil | None:
    factors = sliding(task)
    forms = [form(task, target, *factors) for form in (Planar, Interleaved)] if factors else []
    return next((form for form in forms if form.applies), None)
