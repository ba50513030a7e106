"""A schedule for any task: a template of loops for its kind, and a value for each of its knobs.

The default values need no search. Tuning starts from them, and tries others.
"""

from ..codegen import Target
from ..ops.custom import Scheduled
from ..ops.primitive import Kind
from ..partition import Task
from .gpu import grid_template
from .integers import Integers
from .opaque import Opaque
from .product import Product
from .rows import Rows
from .sparse import Sparse
from .template import Knobs, Template
from .transpose import Transpose
from .user import User
from .winograd import Winograd

_WINOGRAD_FROM = 0.2  # The density above which it saves a convolution more than skipping zeros.


def template_for(task: Task, target: Target) -> Template:
    if target.device:
        return grid_template(task, target)
    if task.kind is Kind.MATMUL:
        return _product(task, target)
    if task.kind is Kind.OPAQUE:
        return (User if isinstance(task.anchor.op, Scheduled) else Opaque)(task, target)
    transpose = Transpose(task, target)
    return transpose if transpose.axes else Rows(task, target)


def _product(task: Task, target: Target) -> Template:
    forms: list[Sparse | Winograd | Integers] = [Sparse(task, target), Winograd(task, target)]
    if task.pattern and task.pattern.density > _WINOGRAD_FROM:
        forms.reverse()
    forms.append(Integers(task, target))
    return next((form for form in forms if form.applies), Product(task, target))
