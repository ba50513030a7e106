"""Marks where a function binds its variables, for `bindings`."""

import ast
from collections.abc import Iterable

from .liveness import SCOPES, blocks, within_scope


class Mark(ast.Pass):
    """A statement that stands for a call of a hook on each of some variables."""

    def __init__(self, hook: str = "", names: Iterable[str] = ()) -> None:
        self.hook, self.names = hook, list(names)


def marked(body: list[ast.stmt]) -> list[ast.stmt]:
    done: list[ast.stmt] = []
    for node in body:
        for block in blocks(node):
            block[:] = marked(block)
        before, after = list[str](), list[str]()
        match node:
            case ast.For():
                node.body[:0] = _marks("rebound", _stored(node.target), node)
            case ast.With():
                targets = (x.optional_vars for x in node.items if x.optional_vars)
                node.body[:0] = _marks("rebound", _stored(*targets), node)
            case ast.Match():
                for case in node.cases:
                    case.body[:0] = _marks("rebound", _captured(case.pattern), node)
            case ast.Assign():
                after = _stored(*node.targets)
            case ast.AnnAssign(value=ast.expr()):
                after = _stored(node.target)
            case ast.AugAssign(ast.Name(name)):
                before = [name]
            case ast.Delete():
                before = after = deleted([node])
            case ast.Import() | ast.ImportFrom():
                after = [x.asname or x.name.partition(".")[0] for x in node.names]
            case _ if isinstance(node, SCOPES):
                after = [getattr(node, "name", "")]
        done += [*_marks("bound", before, node), node, *_marks("rebound", after, node)]
    return done


def deleted(body: Iterable[ast.stmt]) -> list[str]:
    nodes = (x for part in body for x in within_scope(part))
    return [x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Del)]


def _marks(hook: str, names: list[str], at: ast.stmt) -> list[ast.stmt]:
    return [ast.copy_location(Mark(hook, names), at)] if names else []


def _stored(*targets: ast.expr) -> list[str]:
    nodes = (x for target in targets for x in ast.walk(target))
    return [x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]


def _captured(pattern: ast.pattern) -> list[str]:
    found = (getattr(x, "name", None) or getattr(x, "rest", None) for x in ast.walk(pattern))
    return [name for name in found if name]
