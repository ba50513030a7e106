"""Rewrites expressions, so that they ask `hooks` wherever Python would need a concrete value."""

import ast
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from .liveness import SCOPES

HOOKS = "__roulade__"
_ITEM = "__item__"
_COMPARISONS = {ast.Is: "is_", ast.IsNot: "is_not", ast.In: "in_", ast.NotIn: "not_in"}


def filled(template: str, at: ast.AST, **parts: Any) -> Any:
    """The statement in `template`, on the first line of `at`, with trees in place of names."""

    class Filling(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

    (tree,) = ast.parse(template).body
    for node in ast.walk(tree):
        node.lineno = node.end_lineno = at.lineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]
    return Filling().visit(tree)


def hook(name: str, at: ast.AST, *args: ast.expr) -> ast.expr:
    call = filled(f"{HOOKS}.{name}()", at).value
    call.args = list(args)
    return call


def thunk(body: ast.expr, parameter: str = "") -> ast.expr:
    return filled(f"lambda {parameter}: BODY", body, BODY=body).value


def unpackable(value: ast.expr, target: ast.expr) -> ast.expr:
    """`value`, made ready to be assigned to `target`."""
    depth = _depth(target)
    return hook("unpacked", value, value, ast.Constant(depth)) if depth else value


class Expressions(ast.NodeTransformer):
    """Inner functions stay as they are: each is rewritten when it is called."""

    def __init__(self, first_parameter: str | None, unsure: Iterable[str]) -> None:
        """The `unsure` variables may have a flag. See `bindings`."""
        self.first_parameter, self.unsure = first_parameter, set(unsure) - {"__class__"}

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, SCOPES) else super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_checked = node.id in self.unsure and isinstance(node.ctx, ast.Load)
        return ast.copy_location(hook("bound", node, thunk(node)), node) if is_checked else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value, name = self.visit(node.value), node.target.id
        variable = thunk(filled(name, node).value)
        return hook("rebound", node, variable, node) if name in self.unsure else node

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and _can_defer(node):
            return self._logical(node, self.test)
        return hook("truth", node, self.visit(node))

    def loop_test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp) and _can_defer(node):
            return self._logical(node, lambda x: hook("unguarded", x, self.loop_test(x)))
        return self.test(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        if _can_defer(node):
            return self._logical(node, self.visit)
        node.values = [hook("whole", x, self.visit(x)) for x in node.values]
        return node

    def _logical(self, node: ast.BoolOp, rewrite: Callable[[ast.expr], ast.expr]) -> ast.expr:
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        if name == "and_" and all(map(_is_flag, node.values[1:])):
            name = "and_flags"
        operands = list(map(rewrite, node.values))
        return reduce(lambda rest, x: hook(name, x, x, thunk(rest)), reversed(operands))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return hook("not_", node, self.test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        can_defer = _can_defer(node)
        test, yes, no = self.test(node.test), self.visit(node.body), self.visit(node.orelse)
        if can_defer:
            return hook("choose", node, test, thunk(yes), thunk(no))
        return ast.copy_location(ast.IfExp(test, yes, no), node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) > 1:
            return self._chain(node) if _can_defer(node) else self.generic_visit(node)
        return _compared(node.ops[0], self.visit(node.left), self.visit(node.comparators[0]))

    def _chain(self, node: ast.Compare) -> ast.expr:
        """`a < b < c` is `a < b and b < c`, with each operand computed once."""
        operands = [self.visit(x) for x in (node.left, *node.comparators)]
        names = [filled(f"__operand_{k}__", node).value for k in range(len(operands))]
        result = None
        for k, op in reversed(list(enumerate(node.ops))):
            link = _compared(op, names[k], names[k + 1])
            body = hook("and_", node, link, thunk(result)) if result else link
            result = filled("F(X)", node, F=thunk(body, names[k + 1].id), X=operands[k + 1]).value
        assert result
        return filled("F(X)", node, F=thunk(result, names[0].id), X=operands[0]).value

    def visit_Call(self, node: ast.Call) -> Any:
        name = getattr(node.func, "id", None)
        if name == "super" and not node.args and self.first_parameter:
            return filled(f"super(__class__, {self.first_parameter})", node).value
        self.generic_visit(node)
        for argument in node.args:
            if isinstance(argument, ast.Starred) and name != "zip":
                argument.value = hook("whole", node, argument.value)
        node.func = ast.copy_location(hook("callee", node, node.func), node.func)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List):
            return hook("times", node, node.left, node.right)
        node.left, node.right = (hook("present", x, x) for x in (node.left, node.right))
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        node.value = hook("operand", node, self.visit(node.value))
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.withitem:
        self.generic_visit(node)
        node.context_expr = hook("context", node.context_expr, node.context_expr)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        node.value = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            node.value = hook("spread", node, node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or node.attr.startswith("__"):
            return node
        return hook("attribute", node, node.value, ast.Constant(node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        node.value = hook("subscripted", node, node.value)
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        """Each clause is a function from an item to the results that come of it."""
        # A function that is made in a comprehension shares its variables with the other items'.
        late = any(isinstance(x, ast.Lambda) for x in ast.walk(node))
        if late or not _can_defer(node) or any(x.is_async for x in node.generators):
            return self.generic_visit(node)
        name = "listed" if isinstance(node, ast.ListComp) else "generated"
        results = filled("(X,)", node.elt, X=self.visit(node.elt)).value
        for clause in reversed(node.generators):
            for test in map(self.test, reversed(clause.ifs)):
                results = hook(
                    "choose", test, test, thunk(results), thunk(filled("()", test).value)
                )
            results = hook(name, node, self.visit(clause.iter), _binding(clause.target, results))
        return results

    visit_GeneratorExp = visit_ListComp

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        node.iter = hook("whole", node.iter, self.visit(node.iter))
        node.ifs = [self.test(x) for x in node.ifs]
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        node.value = hook("whole", node, self.visit(node.value))
        return node


def _compared(op: ast.cmpop, a: ast.expr, b: ast.expr) -> ast.expr:
    if type(op) in _COMPARISONS:
        return hook(_COMPARISONS[type(op)], a, a, b)
    return ast.copy_location(ast.Compare(hook("operand", a, a), [op], [hook("operand", b, b)]), a)


def _binding(target: ast.expr, body: ast.expr) -> ast.expr:
    """A function of one item, which it assigns to `target`."""
    if isinstance(target, ast.Name):
        return thunk(hook("present", target, body), target.id)
    item = unpackable(filled(_ITEM, target).value, target)
    return thunk(filled("[B for T in [I]][0]", target, B=body, T=target, I=item).value, _ITEM)


def _depth(target: ast.expr) -> int:
    if not isinstance(target, ast.Tuple | ast.List):
        return 0
    return 1 + max(map(_depth, target.elts), default=0)


def _is_flag(node: ast.expr) -> bool:
    """Whether it only looks something up, as `mask is None` and `not is_compiling()` do."""
    match node:
        case ast.UnaryOp(ast.Not(), x) | ast.Attribute(x) | ast.Call(ast.Name() as x, [], []):
            return _is_flag(x)
        case ast.Compare(x, [ast.Is() | ast.IsNot()], [ast.Constant()]):
            return _is_flag(x)
    return isinstance(node, ast.Name | ast.Constant)


def _can_defer(node: ast.expr) -> bool:
    """Whether its parts mean the same inside a lambda."""
    tied = ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await
    return not any(isinstance(x, tied) for x in ast.walk(node))
