"""Which tensors of the state have a value.

A model whose first calls differ goes through phases, and a tensor may have a value in only some of
them: `self.hidden` starts as None. Setting such a tensor moves on to a phase that reads it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

PHASE = "#phase of "  # The name of the tensor that holds the phase, before the number of phases.
Specs = Sequence[Mapping[str, Any]]


def names_of(specs: Specs) -> dict[str, int]:
    """The places of the tensors that a user sees. "#" begins the name of any other."""
    return {spec["name"]: k for k, spec in enumerate(specs) if not spec["name"].startswith("#")}


def phases_of(specs: Specs) -> tuple[int | None, list[set[int]]]:
    """The place of the tensor that holds the phase, and the tensors that each phase has."""
    place = next((k for k, spec in enumerate(specs) if spec["name"].startswith(PHASE)), None)
    count = 1 if place is None else int(specs[place]["name"].removeprefix(PHASE))
    seen = names_of(specs).values()
    return place, [{k for k in seen if p in specs[k].get("phases", [p])} for p in range(count)]


def phase_with(held: list[set[int]], now: int, tensor: int) -> int:
    """Where setting a tensor leads: to the phase that has it, and is most like the present one."""
    having = (phase for phase, tensors in enumerate(held) if tensor in tensors)
    return min(having, key=lambda p: (p != now, len(held[now] - held[p]), len(held[p]), -p))
