"""A schedule for any task: a template of loops for its kind, and a value for each of its knobs.

The default values need no search. Tuning starts from them, and tries others.
"""

from collections.abc import Iterator

from ..codegen import Target
from ..partition import Task
from .cpu import cpu_template
from .gpu import grid_template
from .template import Knobs, Template
from .traced import Trace, Traced


def template_for(task: Task, target: Target) -> Template:
    return (grid_template if target.device else cpu_template)(task, target)


def specialized(task: Task, knobs: Knobs, target: Target) -> Iterator[tuple[Template, Knobs]]:
    """The kernels to build for a task's schedule.

    A default rests on more than the key, such as whether a kernel runs in a loop. So where the task
    keeps its default, each specialization keeps its own.
    """
    template = template_for(task, target)
    yield writer_of(template, knobs), knobs
    for other in (template_for(x, target) for x in task.specializations if x is not task):
        writer = writer_of(other, knobs)
        takes = knobs != template.default() and writer.valid(knobs)
        yield (writer, knobs) if takes else (other, other.default())


def writer_of(template: Template, knobs: Knobs) -> Template:
    """What builds a schedule of the template's task, which may be a trace."""
    return Traced(template) if isinstance(knobs, Trace) else template
