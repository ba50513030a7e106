"""A schedule for any task: a template of loops for its kind, and a value for each of its knobs.

The default values need no search. Tuning starts from them, and tries others.
"""

from ..codegen import Target
from ..ops.primitive import Kind
from ..partition import Task
from .opaque import Opaque
from .product import Product
from .rows import Rows
from .template import Knobs, Template


def template_for(task: Task, target: Target) -> Template:
    kinds: dict[Kind, type[Template]] = {Kind.PRODUCT: Product, Kind.OPAQUE: Opaque}
    return kinds.get(task.kind, Rows)(task, target)
