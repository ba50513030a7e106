"""The schedule that each task is built with."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..codegen import Target
from ..errors import UnsupportedError
from ..partition import Task
from ..schedules import Knobs, Template, Wavefront, group_templates, template_for
from ..schedules.cpu.user import User
from .inference import Inference
from .records import TEMPLATE, Store, best_of, cpu_model, was_tuned
from .transfer import NEAR, borrowed
from .tuning import Budget, Tuning


@dataclass(frozen=True)
class Choice:
    knobs: Knobs
    source: str = "default"
    latency: float | None = None
    trials: int = 0
    search: str | None = field(default=None, compare=False)  # That found it, if any did.


def choose_schedules(
    tasks: Sequence[Task],
    target: Target,
    tuning: Tuning | None,
    cache_dir: str | os.PathLike[str] | None,
    build: Callable[[dict[Task, Choice]], Sequence[Inference]] | None = None,
) -> dict[Task, Choice]:
    """Tunes the tasks if there is a budget, and then takes the best that the records know.

    The groups of loops that call the tasks get choices too, one for each key.
    `build` makes the tasks' models with some choices, for tuning to time them as a whole.
    """
    if tuning is not None and target.architecture == "wasm32":
        raise UnsupportedError("wasm32 cannot be tuned, since its engine compiles the code again")
    if tuning is not None and tuning.rpc is None and target.lacking:
        raise UnsupportedError(
            f"the target needs {', '.join(target.lacking)}, which this machine lacks, so it cannot "
            "be tuned here: give Tuning(rpc=...) with servers that have it"
        )
    templates = [template_for(task, target) for task in tasks]
    store, trials = Store(cache_dir, target, cpu_model()), dict[str, int]()
    groups = list({t.task.key: t for t in group_templates(tasks, target)}.values())

    def rebuild(records: Store | None, changes: Mapping[str, Knobs]) -> Sequence[Inference]:
        if build is None or (tuning and tuning.rpc):
            return ()
        choices = {
            t.task: _recall(t, records, 0) if records else Choice(t.default()) for t in templates
        }
        for group in groups:
            knobs = changes.get(group.task.key)
            choices[group.task] = Choice(knobs) if knobs else _recall(group, records or store, 0)
        return build(choices)

    if tuning is not None and templates:
        budget = Budget(tuning)
        with budget.ended_by_ctrl_c():
            from .rounds import tune  # Takes seconds, which a compile that does not tune is spared.

            store, trials = tune(templates, tuning, budget, cache_dir, rebuild, groups)
    return {t.task: _recall(t, store, trials.get(t.task.key, 0)) for t in (*templates, *groups)}


def _recall(template: Template, store: Store, trials: int) -> Choice:
    records, is_users = store.of(template), isinstance(template, User)
    untuned = "user" if is_users else "default"
    if best := best_of(records):
        source = "tuned" if was_tuned(records) else untuned
        search = None if best.knobs == best.default else best.search
        return Choice(best.knobs, source, best.latency, trials, search)
    # A width at which loops gain by running side by side is near one at which they lose.
    borrows = not (is_users or isinstance(template, Wavefront))
    if borrows and (knobs := next(borrowed(template, store, NEAR), None)):
        return Choice(knobs, "transferred", trials=trials, search=TEMPLATE)
    return Choice(template.default(), untuned, trials=trials)
