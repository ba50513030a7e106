"""A schedule for any task: a template of loops for its kind, and a value for each of its knobs.

The default values need no search. Tuning starts from them, and tries others.
"""

from ..codegen import Target
from ..partition import Task
from .cpu import cpu_template
from .gpu import grid_template
from .template import Knobs, Template


def template_for(task: Task, target: Target) -> Template:
    return (grid_template if target.device else cpu_template)(task, target)
