"""The templates for GPUs. Each serves both CUDA and OpenCL."""

from ...codegen import Target
from ...codegen.devices import MOST_PARAMETERS
from ...errors import UnsupportedError
from ...ops.contraction import Contract
from ...ops.lookups import Scatter
from ...ops.ordering import ArgSelect, ArgSort, Compact
from ...ops.primitive import Kind
from ...ops.updates import Update
from ...partition import Task
from ..template import Template
from .matmul import GridMatmul
from .opaque import GridCompact, GridScatter, GridSort, GridUpdate
from .rows import GridRows
from .scan import GridScan

_BY_ANCHOR: dict[type, type[Template]] = {
    Contract: GridMatmul,
    Scatter: GridScatter,
    ArgSelect: GridSort,
    Compact: GridCompact,
    ArgSort: GridSort,
    Update: GridUpdate,
}


def grid_template(task: Task, target: Target) -> Template:
    where = f" (in {task.anchor.origin})" if task.anchor.origin else ""
    count = len(task.graph.inputs) + len(task.graph.outputs) + len(task.symbols)
    if count > (most := MOST_PARAMETERS[str(target.device)]):
        raise UnsupportedError(
            f"{task.anchor.op.name}{where} has {count} operands, results and sizes, "
            f"and a kernel for {target.device} can take {most}"
        )
    if task.kind in (Kind.ELEMENTWISE, Kind.REDUCE):
        return GridRows(task, target)
    if task.kind is Kind.SCAN:
        return GridScan(task, target)
    if type(task.anchor.op) not in _BY_ANCHOR:
        raise UnsupportedError(f"{task.anchor.op.name}{where} has no schedule for {target.device}")
    return _BY_ANCHOR[type(task.anchor.op)](task, target)
