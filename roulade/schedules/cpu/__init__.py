"""The templates for CPUs."""

from ...codegen import Target
from ...ops.custom import Scheduled
from ...ops.primitive import Kind
from ...ops.updates import Update
from ...partition import Task
from ..template import Template
from .attention import Attend
from .matmul import matmul_template
from .opaque import InPlace, Opaque
from .rows import Rows
from .scan import ScanRows
from .stencil import stencil_template
from .transpose import Transpose
from .user import User


def cpu_template(task: Task, target: Target) -> Template:
    if task.kind is Kind.MATMUL:
        return matmul_template(task, target)
    if task.kind is Kind.ATTENTION:
        return Attend(task, target)
    if task.kind is Kind.SCAN:
        return ScanRows(task, target)
    if isinstance(task.anchor.op, Update):
        return InPlace(task, target)
    if task.kind is Kind.OPAQUE:
        return (User if isinstance(task.anchor.op, Scheduled) else Opaque)(task, target)
    if stencil := stencil_template(task, target):
        return stencil
    transpose = Transpose(task, target)
    return transpose if transpose.axes else Rows(task, target)
