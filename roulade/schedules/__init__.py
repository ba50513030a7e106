"""A schedule for any task: a template of loops for its kind, and a value for each of its knobs.

The default values need no search. Tuning starts from them, and tries others.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..codegen import Target
from ..partition import Task, groups_of
from ..partition.forms import digest_of
from .cpu import cpu_template
from .cpu.wavefront import Wavefront
from .gpu import grid_template
from .template import Knobs, Template
from .traced import Trace, Traced


def template_for(task: Task, target: Target) -> Template:
    return (grid_template if target.device else cpu_template)(task, target)


def group_templates(tasks: Iterable[Task], target: Target) -> list[Wavefront]:
    """For the groups of loops that call the tasks. On a GPU, loops take turns."""
    return [] if target.device else [Wavefront(group, target) for group in groups_of(tasks)]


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


def within_team(task: Task, chosen: Template, knobs: Knobs, team: Target) -> tuple[Template, Knobs]:
    """A chosen schedule, fitted to a team's threads, and to a `task` that is a block of its own.

    What tuning has changed stays changed, where it can. The kernel gets a name of its own.
    """
    if task is chosen.task and knobs.get("threads", 1) <= team.threads:
        return chosen, knobs
    template = template_for(replace(task), team)
    own, space = template.default(), template.space()
    if not isinstance(knobs, Trace):
        changed = knobs.items() - chosen.default().items()
        tuned = own | {name: n for name, n in changed if n in space.get(name, ())}
        own = tuned if template.valid(tuned) else own
    sizes = list(task.sizes.values())
    template.task.digest = digest_of([task.digest, sizes, team.threads, sorted(own.items())], [])
    return template, own


def writer_of(template: Template, knobs: Knobs) -> Template:
    """What builds a schedule of the template's task, which may be a trace."""
    return Traced(template) if isinstance(knobs, Trace) else template
