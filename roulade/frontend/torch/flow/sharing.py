"""Keeps it from showing that a container has been taken apart, and a copy put in its place.

It would show if another variable held the same container, and either were then changed. So both
are frozen in that case, and a change to one is refused.
"""

import sys
import traceback
from collections.abc import Iterable
from typing import Any

from ..mutation.heap import same_contents
from ..mutation.holders import holders_of
from .expressions import HOOKS
from .refusals import Refusal
from .session import current
from .snapshots import Snapshot


def rebuilt(form: Any, made: Any) -> Any:
    session = current()
    if not session.probes and not isinstance(made, tuple):
        copies = session.copies.setdefault(form, [])
        (session.frozen if copies is None else copies).extend(holders_of(made, ""))
    return made


def taken_apart(form: Any, container: Any) -> None:
    session = current()
    if session.probes or isinstance(container, tuple):
        return
    in_hand = [region.result for region in session.regions]
    if Snapshot([*_variables(), *in_hand]).references[id(container)] > 1:
        session.frozen += [*holders_of(container, ""), *(session.copies.get(form) or ())]
        session.copies[form] = None


def check() -> None:
    for holder in current().frozen:
        if not same_contents(holder.contents, holder.read()):
            raise Refusal(
                f"a {type(holder.owner).__name__} is changed that two variables may share, after a "
                "loop or a branch has chosen it: copy it first"
            )


def _variables() -> Iterable[Any]:
    """Those of all the model's functions that are running. A block has those of its function."""
    found = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if HOOKS in frame.f_code.co_freevars:
            variables = frame.f_locals
            steering = variables.get("__frame__", frame)
            found[id(steering)] = [x for name, x in variables.items() if not name.startswith("__")]
            found[id(steering)].append(getattr(steering, "result", None))
    return (x for values in found.values() for x in values)
