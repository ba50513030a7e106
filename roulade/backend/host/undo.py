"""Keeps the undo log to the writes that need it: those after which the call can still fail."""

from collections.abc import Sequence

from .statements import (
    Branch,
    Call,
    Check,
    Limit,
    ReadSize,
    Remember,
    Reserve,
    Statement,
    Synchronize,
    While,
    walk,
)


def commit_early(statements: Sequence[Statement]) -> list[Statement]:
    """Past the last statement that can fail, the call is sure to succeed, and writes need no log.

    A device reports a kernel's failure late, so that is also the place to wait for it.
    """
    failing = [k for k, statement in enumerate(statements) if _may_fail(statement)]
    end = failing[-1] + 1 if failing else 0
    before, after = list(statements[:end]), _unlogged(statements[end:])
    if before and isinstance(last := before[-1], Branch):
        before[-1] = Branch(last.condition, commit_early(last.yes), commit_early(last.no))
    return [*before, Synchronize(), *after]


def _may_fail(statement: Statement) -> bool:
    return any(
        isinstance(inner, Reserve | Limit | Check | ReadSize)
        or (isinstance(inner, Call) and inner.task.fallible is not None)
        for inner in walk([statement])
    )


def _unlogged(statements: Sequence[Statement]) -> list[Statement]:
    kept: list[Statement] = []
    for statement in statements:
        if isinstance(statement, While):
            kept.append(While(statement.condition, _unlogged(statement.body)))
        elif isinstance(statement, Branch):
            kept.append(Branch(statement.condition, *map(_unlogged, statement[1:])))
        elif not isinstance(statement, Remember):
            kept.append(statement)
    return kept
