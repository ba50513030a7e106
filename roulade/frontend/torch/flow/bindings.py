"""Whether a variable is bound, where that depends on data.

A variable that only one side of a branch binds still needs a value on the other side, and gets
zeros. So each variable that may be read before it is bound has a *flag*: one more variable, which
loops and branches merge as they do any other. Binding sets it, and reading checks it.

Rewritten code names a variable by a lambda that reads it, whose closure is that variable's cell.
"""

from collections.abc import Callable
from types import CellType
from typing import Any, TypeAlias

from .branches import fail_if
from .session import running
from .symbols import is_open, negation

Variable: TypeAlias = Callable[[], Any]


def flag_for(cell: CellType) -> CellType:
    flag = CellType(_has_value(cell))
    if session := running():
        session.flags[id(cell)] = cell, flag
    return flag


def rebound(variable: Variable, value: Any = None) -> Any:
    """Follows what binds or deletes it. `value` is that of a `:=`."""
    if flag := _flag_of(variable):
        flag.cell_contents = _has_value(_cell_of(variable))
    return value


def bound(variable: Variable) -> Any:
    """Its value."""
    if not (flag := _flag_of(variable)) or not _has_value(flag) or flag.cell_contents is True:
        return variable()
    (name,) = variable.__code__.co_freevars
    error = UnboundLocalError(f"the variable {name!r} is read before it has a value")
    if not _has_value(_cell_of(variable)):
        if session := running():
            session.raised = error  # The model's own error, which tracing has not caused.
        raise error
    if is_open(is_bound := flag.cell_contents):
        fail_if(negation(is_bound), error)
    return variable()


def _cell_of(variable: Variable) -> CellType:
    assert variable.__closure__
    return variable.__closure__[0]


def _flag_of(variable: Variable) -> CellType | None:
    found = (session := running()) and session.flags.get(id(_cell_of(variable)))
    return found[1] if found else None


def _has_value(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
