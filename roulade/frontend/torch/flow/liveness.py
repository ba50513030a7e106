"""Which local variables may still be read, at each statement of a function.

A dead variable need not be carried by a loop, and may have another type on each side of a branch.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

Names: TypeAlias = frozenset[str]
Targets: TypeAlias = Mapping[type, Names]  # What is live where a break, continue or return leads.

LOOPS = (ast.For, ast.While)
EXITS = (ast.Break, ast.Continue, ast.Return)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CONSUMERS = {"all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"}


class Liveness:
    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.AST, Names] = {}
        self.between_trips: dict[ast.AST, Names] = {}
        self.targets: dict[ast.AST, Targets] = {}
        self.always = Names().union(*map(_read_later, body))
        self.at_start = self._block(body, Names(), {ast.Return: Names()})

    def on_exit(self, statements: Sequence[ast.stmt]) -> Names:
        """What is live once one of the statements has jumped out of them."""
        return Names().union(*(self.targets[x][kind] for x in statements for kind in exits(x)))

    def _block(self, body: Sequence[ast.stmt], live: Names, targets: Targets) -> Names:
        for statement in reversed(body):
            self.after[statement], self.targets[statement] = live, targets
            live = self._before(statement, live, targets)
        return live

    def _before(self, node: ast.stmt, live: Names, targets: Targets) -> Names:
        match node:
            case ast.Break() | ast.Continue() | ast.Return():
                return targets[type(node)] | read_by(node)
            case ast.Assign() | ast.AnnAssign(value=ast.expr()):
                written = getattr(node, "targets", None) or [node.target]  # type: ignore[union-attr]
                return live.difference(*map(_assigned, written)) | read_by(node)
            case ast.If():
                arms = (self._block(arm, live, targets) for arm in (node.body, node.orelse))
                return read_by(node.test).union(*arms)
            case ast.For() | ast.While():
                return self._loop(node, live, targets)
            case ast.With():
                return self._block(node.body, live, targets).union(*map(read_by, node.items))
        # Control may pass from anywhere in a `try` or `match` to any other part of it.
        live = live.union(read_by(node), *(targets[kind] for kind in exits(node)))
        if isinstance(node, ast.Try | ast.TryStar):
            self.always = self.always.union(*map(read_by, [*node.handlers, *node.finalbody]))
        for block in blocks(node):
            self._block(block, live, targets)
        return live

    def _loop(self, node: ast.For | ast.While, after: Names, targets: Targets) -> Names:
        own = node.target if isinstance(node, ast.For) else node.test
        head = after | self._block(node.orelse, after, targets) | read_by(own)
        for _ in range(2):  # The first round finds what is live at the head.
            inner = {**targets, ast.Break: after, ast.Continue: head}
            head |= self._block(node.body, head, inner) - _assigned(own)
        self.between_trips[node] = head
        return head | read_by(node.iter) if isinstance(node, ast.For) else head


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements in a statement, which run in its scope."""
    if isinstance(node, SCOPES):
        return []
    parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [
        x for part in parts for k in ("body", "orelse", "finalbody") if (x := vars(part).get(k))
    ]


def exits(node: ast.stmt) -> set[type]:
    """The kinds of jump that may leave the statement."""
    if isinstance(node, EXITS):
        return {type(node)}
    found: set[type] = set()
    for block in blocks(node):
        kinds = set().union(*map(exits, block))
        found |= kinds & {ast.Return} if isinstance(node, LOOPS) and block is node.body else kinds
    return found


def within_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but stays out of inner functions and classes."""
    yield node
    if not isinstance(node, SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from within_scope(child)


def read_by(node: ast.AST) -> Names:
    match node:
        case ast.Name(name, ast.Load() | ast.Del()):
            return Names([name])
        case ast.AugAssign(ast.Name(name), _, value):
            return read_by(value) | {name}
        case ast.Nonlocal(names):
            return Names(names)
    found = Names().union(*map(read_by, ast.iter_child_nodes(node)))
    if isinstance(node, COMPREHENSIONS):
        own = (_assigned(clause.target) for clause in node.generators)
        return found.difference(*own) | read_by(node.generators[0].iter)
    if isinstance(node, ast.Lambda):
        return found - {x.arg for x in node.args.args} | read_by(node.args)
    return found


def _read_later(node: ast.AST) -> Names:
    """What inner functions and generators read, which they may do at any time."""
    if isinstance(node, (*SCOPES, ast.GeneratorExp)):
        return read_by(node)
    match node:
        case ast.Call(ast.Name(name), [ast.GeneratorExp() as used]) if name in _CONSUMERS:
            node = used
        case ast.Assign([ast.Tuple()], ast.GeneratorExp() as used):
            node = used
    return Names().union(*map(_read_later, ast.iter_child_nodes(node)))


def _assigned(target: ast.AST) -> Names:
    match target:
        case ast.Name(name, ast.Store()):
            return Names([name])
        case ast.Tuple(parts) | ast.List(parts):
            return Names().union(*map(_assigned, parts))
    return Names()
