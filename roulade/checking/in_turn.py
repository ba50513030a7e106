"""Checks what a PyTorch model's methods leave for each other, by calling them in turn."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from roulade_runtime.model import Model
from roulade_runtime.report import printable

from ..frontend import open_in_turn
from ..frontend.original import Original
from .comparison import compare
from .inputs import varied
from .plan import Plan
from .self_check import Skipped, guarded

_ROUNDS = 3


def difference_in_turn(methods: Mapping[str, tuple[Original, Plan]], model: Model) -> str:
    """What differs, or "". Each method gets its example, in the order in which they were given."""
    plans = [plan for _, plan in methods.values()]
    is_unbounded = any(plan.is_unbounded for plan in plans)
    return guarded(partial(_difference, methods, model), model, "PyTorch", is_unbounded, False)


def _difference(methods: Mapping[str, tuple[Original, Plan]], model: Model) -> str:
    operations = sum(task.flops * task.weight for task in model.report.tasks)
    if any(plan.affordable(plan.program.sizes, operations) is None for _, plan in methods.values()):
        raise Skipped("a call is too large")
    originals, twin = {name: original for name, (original, _) in methods.items()}, model.clone()
    original, library = open_in_turn(originals, {name: twin.method(name) for name in methods})
    example = original.example or {}
    calls = [example, *(varied(example, number) for number in range(1, _ROUNDS))]
    precision = max((plan.precision for _, plan in methods.values()), key=lambda x: x.close)
    found = compare(original, cast(Any, library), calls, precision)
    for wrong in found.wrong[:1]:
        said = f"the result {wrong.name.removeprefix('output.')!r} {wrong.remark}"
        return printable(f"when its methods are called in turn, in round {wrong.call}: {said}")
    if found.refusal and not found.answered:
        return printable(f"when its methods are called in turn: it refuses: {found.refusal}")
    return ""
