"""Rewrites a function so that its statements are steered by a `Frame`, as AutoGraph does.

The body of each `if`, `for` and `while` becomes an inner function, which the frame can run any
number of times. `break`, `continue` and `return` set flags, and what follows them is a branch on
those flags. Every line keeps its number.
"""

import ast
from collections.abc import Sequence
from itertools import count
from types import CodeType
from typing import Any

from .expressions import HOOKS, Expressions, filled, hook, thunk, unpackable
from .liveness import EXITS, LOOPS, Liveness, Names, blocks, exits, within_scope
from .marks import Mark, deleted, marked
from .sources import Definition, compiled_like

CONSUMER = "__consumer__"  # Takes what a generator yields, and says whether it has had enough.
_FRAME, _BLOCK = "__frame__", "__block_"
_INTROSPECTION = {"locals", "eval", "exec"}


def rewritten(code: CodeType, tree: Definition, pushing: bool = False) -> CodeType | None:
    """With `pushing`, a generator becomes a function that calls `CONSUMER`, if it can."""
    nodes = [x for part in _body(tree) for x in within_scope(part)]
    if any(_introspects(x) for x in nodes) or (pushing and not _can_push(nodes)):
        return None
    body = _Pushing().visit(ast.Module(_body(tree), [])).body if pushing else _body(tree)
    body = marked(body)
    nodes = [x for part in body for x in within_scope(part)]
    is_method = "__class__" in code.co_freevars and code.co_argcount
    first = [*tree.args.posonlyargs, *tree.args.args][0].arg if is_method else None
    function = filled(f"def {getattr(tree, 'name', 'function')}(): pass", tree)
    function.args = tree.args
    if any(isinstance(x, (ast.If, *LOOPS)) for x in nodes) and not any(map(_needs_python, nodes)):
        function.body = _Structured(first, code, body).function(tree)
    else:
        function.body = _Plain(first, code.co_freevars).visit(ast.Module(body, [])).body
    function.body.insert(0, filled(f"nonlocal {HOOKS}", tree))  # Marks the code as rewritten.
    like = code.replace(co_name=function.name)
    return _named(compiled_like(like, function, [HOOKS, CONSUMER]), code)


class _Plain(Expressions):
    """Leaves control flow to Python, for a function whose blocks cannot become functions."""

    def visit_Mark(self, node: Mark) -> Any:
        calls = [f"{HOOKS}.{node.hook}(lambda: {x})" for x in node.names if x in self.unsure]
        return filled(", ".join(calls) or "pass", node)

    def visit_If(self, node: ast.If | ast.While) -> Any:
        test, node.test = self.test(node.test), ast.Constant(True)
        self.generic_visit(node)
        node.test = test
        return node

    visit_While = visit_If

    def visit_For(self, node: ast.For) -> Any:
        self.generic_visit(node)
        node.iter = hook("whole", node, node.iter)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        for target in node.targets:
            node.value = unpackable(node.value, target)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return filled("pass", node)
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_Assert(self, node: ast.Assert) -> Any:
        error = filled("AssertionError(M)" if node.msg else "AssertionError()", node, M=node.msg)
        failure = self.visit_Raise(ast.copy_location(ast.Raise(error.value), node)).exc
        check = hook("assert_", node, self.test(node.test), thunk(failure))
        return filled("if __debug__: CHECK", node, CHECK=check)

    def visit_Raise(self, node: ast.Raise) -> Any:
        self.generic_visit(node)
        if node.exc:
            node.exc = hook("raised", node, thunk(node.exc))
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        node.subject = hook("matched", node, self.visit(node.subject))
        for case in node.cases:
            case.guard = case.guard and self.test(case.guard)
            case.body = self.block(case.body)
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        reraises = [isinstance(x.body[-1], ast.Raise) for x in node.handlers]
        caught = [x.type or filled("BaseException", x).value for x in node.handlers]
        caught = [kind for kind, again in zip(caught, reraises, strict=True) if not again]
        node.body, node.orelse = self.attempt(node.body, node.orelse)
        if caught:
            kinds = thunk(ast.copy_location(ast.Tuple(caught, ast.Load()), node))
            guarded = filled("with C: pass", node, C=hook("catching", node, kinds))
            guarded.body, node.body = node.body, [guarded]
        for handler in node.handlers:
            handler.body = [filled(f"{HOOKS}.handling()", handler), *self.block(handler.body)]
        node.finalbody = self.block(node.finalbody)
        return node

    def visit_With(self, node: ast.With) -> Any:
        node.items, node.body = [self.visit(x) for x in node.items], self.block(node.body)
        return node

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        return [self.visit(x) for x in body]

    def attempt(self, body: list[ast.stmt], orelse: list[ast.stmt]) -> tuple[Any, Any]:
        return self.block(body), self.block(orelse)


class _Structured(_Plain):
    def __init__(self, first: str | None, code: CodeType, body: list[ast.stmt]) -> None:
        super().__init__(first, code.co_freevars)
        self.body = _folded([*body, filled("return", body[-1])])
        self.liveness, self.serial = Liveness(self.body), count()
        nodes = [x for part in body for x in within_scope(part)]
        names = (*code.co_varnames, *code.co_cellvars, "__yielded__")
        self.locals = [name for name in dict.fromkeys(names) if name.isidentifier()]
        self.outer = [name for x in nodes if isinstance(x, ast.Nonlocal) for name in x.names]
        self.globals = [name for x in nodes if isinstance(x, ast.Global) for name in x.names]
        given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        early = (self.liveness.at_start | self.liveness.always).difference(given)
        self.flagged = tuple(x for x in self.locals if x in early.union(deleted(body)))
        self.unsure.update(self.flagged)

    def function(self, at: ast.AST) -> list[ast.stmt]:
        variables = ", ".join(self.locals)
        return [
            *self._declarations(self.outer, at),
            filled(f"if False: del {variables}", at),  # Makes them this function's.
            filled(f"{_FRAME} = {HOOKS}.Frame(lambda: ({variables}), {self.flagged})", at),
            *self.block(self.body),
            filled(f"return {_FRAME}.result", at),
        ]

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for k, statement in enumerate(body):
            jumps = exits(statement)
            rest = self._unless_skipped(body[: k + 1], body[k + 1 :]) if jumps else []
            result = self.visit(statement)
            done += [*result, *rest] if isinstance(result, list) else [result, *rest]
            if jumps:
                break
        return done

    def attempt(self, body: list[ast.stmt], orelse: list[ast.stmt]) -> tuple[Any, Any]:
        if not any(map(exits, body)):
            return super().attempt(body, orelse)
        rest = self._unless_skipped(body, orelse)
        return self.block(body), rest

    def _unless_skipped(self, past: Sequence[ast.stmt], rest: Sequence[ast.stmt]) -> list[Any]:
        if not rest:
            return []
        skipped = self.liveness.on_exit(past)
        dead = self._dead(skipped | self.liveness.on_exit(rest) | self.liveness.after[rest[-1]])
        definition = self._definition(rest, rest[0])
        call = f"{_FRAME}.rest({definition.name}, {dead}, {self._dead(skipped)})"
        return [definition, filled(call, past[-1])]

    def visit_If(self, node: Any) -> Any:
        dead = self._dead(self.liveness.after[node] | self.liveness.on_exit([node]))
        yes, no = self._definition(node.body, node), self._definition(node.orelse, node)
        call = f"{_FRAME}.if_(TEST, {yes.name}, {no.name}, {dead})"
        return [yes, no, filled(call, node, TEST=self.test(node.test))]

    def visit_For(self, node: ast.For) -> Any:
        assignment = filled("T = __item__", node, T=node.target)
        definitions, arguments = self._loop(node, "__item__")
        definitions[0].body.insert(len(self._declarations([], node)) + 1, self.visit(assignment))
        call = f"{_FRAME}.for_(ITEMS, {arguments})"
        return [
            *definitions,
            filled(call, node, ITEMS=hook("iterable", node, self.visit(node.iter))),
        ]

    def visit_While(self, node: Any) -> Any:
        only_counts = _only_counts(node.test)
        definitions, arguments = self._loop(node)
        test = self._definition([], node)
        test.body.append(filled("return TEST", node, TEST=self.loop_test(node.test)))
        call = f"{_FRAME}.while_({test.name}, {only_counts}, {arguments})"
        is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        only_returns = is_endless and not any(ast.Break in exits(x) for x in node.body)
        after = [filled(f"{_FRAME}.has_returned()", node)] * only_returns
        return [*definitions, test, filled(call, node), *after]

    def _loop(self, node: ast.For | ast.While, parameter: str = "") -> tuple[list[Any], str]:
        live = self.liveness.between_trips[node] | self.liveness.on_exit([node])
        leaves = bool(set().union(*map(exits, node.body)) - {ast.Continue})
        body = self._definition(node.body, node, parameter)
        orelse = [self._definition(node.orelse, node)] if node.orelse else []
        name = orelse[0].name if orelse else None
        return [body, *orelse], f"{body.name}, {name}, {self._dead(live)}, {leaves}"

    def visit_Break(self, node: ast.Break | ast.Continue | ast.Return) -> Any:
        dead = self._dead(self.liveness.on_exit([node]))
        value = self.visit(getattr(node, "value", None) or ast.Constant(None))
        return filled(f"{_FRAME}.jump({type(node).__name__!r}, VALUE, {dead})", node, VALUE=value)

    visit_Continue = visit_Return = visit_Break

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Any:
        return filled("pass", node)

    visit_Nonlocal = visit_Global

    def _definition(self, body: Sequence[ast.stmt], at: ast.AST, parameter: str = "") -> Any:
        definition = filled(f"def {_BLOCK}{next(self.serial)}__({parameter}): pass", at)
        definition.body = [
            *self._declarations([HOOKS, *self.outer, *self.locals], at),
            *self.block(body),
        ]
        return definition

    def _declarations(self, outer: list[str], at: ast.AST) -> list[ast.stmt]:
        declared = {"global": self.globals, "nonlocal": outer}
        return [filled(f"{word} {', '.join(x)}", at) for word, x in declared.items() if x]

    def _dead(self, live: Names) -> str:
        """A private name is spelt otherwise in the code than in the tree, and counts as live."""
        kept = live | self.liveness.always | {self.first_parameter}  # Which `super()` reads.
        return repr(tuple(x for x in self.locals if x not in kept and "__" not in x[1:-1]))


class _Pushing(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> Any:
        if not isinstance(node.value, ast.Yield | ast.YieldFrom):
            return node
        value = node.value.value or filled("None", node).value
        if isinstance(node.value, ast.Yield):
            return filled(f"if {CONSUMER}(X): return", node, X=value)
        return filled(f"for __yielded__ in X:\n if {CONSUMER}(__yielded__): return", node, X=value)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return node


def _body(tree: Definition) -> list[ast.stmt]:
    return [filled("return X", tree, X=tree.body)] if isinstance(tree, ast.Lambda) else tree.body


def _folded(body: list[ast.stmt]) -> list[ast.stmt]:
    """Moves what follows `if ...: break` and its like into the `else`, which saves a branch."""
    for k, node in enumerate(body):
        rest = body[k + 1 :]
        if isinstance(node, ast.If) and rest and _always_jumps(node.body):
            node.orelse, body = [*node.orelse, *rest], body[: k + 1]
        elif isinstance(node, ast.If) and rest and _always_jumps(node.orelse):
            node.body, body = [*node.body, *rest], body[: k + 1]
        for block in blocks(node):
            block[:] = _folded(block)
        if len(body) == k + 1 or isinstance(node, EXITS):
            return body[: k + 1]
    return body


def _always_jumps(body: Sequence[ast.stmt]) -> bool:
    return bool(body) and isinstance(body[-1], EXITS)


def _needs_python(node: ast.AST) -> bool:
    """Whether the node works only where Python itself runs the function's control flow."""
    if isinstance(node, ast.Try):  # Its `finally` runs while the flags say to skip.
        return any(isinstance(x, (*LOOPS, *EXITS)) for s in node.finalbody for x in ast.walk(s))
    return isinstance(node, ast.Yield | ast.YieldFrom | ast.TryStar)


def _can_push(nodes: list[ast.AST]) -> bool:
    """Nothing is sent to the generator, and it catches none of its consumer's errors."""
    yields = {x for x in nodes if isinstance(x, ast.Yield | ast.YieldFrom)}
    alone = {x.value for x in nodes if isinstance(x, ast.Expr)}
    tried = {x for node in nodes if isinstance(node, ast.Try) for x in ast.walk(node)}
    return yields <= alone - tried


def _introspects(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name), args):
            return name in _INTROSPECTION or (name in ("vars", "dir") and not args)
    return False


def _only_counts(test: ast.expr) -> bool:
    """Whether the test is one comparison that has no effect, and cannot fail."""
    for node in ast.walk(test):
        match node:
            case ast.Call(ast.Name("len") | ast.Attribute(attr="size")):
                pass
            case ast.Subscript(ast.Attribute(attr="shape")):
                pass
            case ast.Call() | ast.Subscript() | ast.NamedExpr():
                return False
    return isinstance(test, ast.Compare)


def _named(code: CodeType, original: CodeType) -> CodeType:
    """In a traceback, a block has the name of the function that it is part of."""
    constants = tuple(
        _named(x, original) if isinstance(x, CodeType) and _BLOCK in x.co_name else x
        for x in code.co_consts
    )
    return code.replace(
        co_name=original.co_name, co_qualname=original.co_qualname, co_consts=constants
    )
