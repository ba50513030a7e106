"""Words a model's rules about sizes as rules, for the report's conditions and for errors."""

from dataclasses import replace

from ...ir import Expr, Graph, Require, Size
from ...ir import sizes as sz
from ...ops.flow import depends_on_data


def state_rules(graph: Graph) -> None:
    """An operator's message says what went wrong. This puts what must hold in front of it."""
    rules = [(node, node.op) for node in graph.nodes if isinstance(node.op, Require)]
    guards = {rule.guard for _, rule in rules}
    for node, rule in rules:
        if isinstance(rule.guard, Expr) and not depends_on_data(rule.guard):
            text = _equation(rule.guard) if -rule.guard in guards else _inequality(rule.guard)
            node.op = replace(rule, message=f"{text} must hold: {rule.message}")


def _equation(guard: Expr) -> str:
    leading = next(iter(guard.terms.values()))
    return " == ".join(_sides(guard if leading > 0 else -guard))


def _inequality(guard: Size) -> str:
    """A count of windows, `a // b + c >= 0`, comes down to `a + b * c >= 0`."""
    terms = dict(sz.terms(guard))
    constant = terms.pop((), 0)
    match list(terms.items()):
        case [((sz.Binary(operator="//", a=a, b=int(b)),), 1)]:
            return _inequality(a + b * constant)
    return " >= ".join(_sides(guard))


def _sides(guard: Size) -> tuple[str, str]:
    added = {monomial: factor for monomial, factor in sz.terms(guard).items() if factor > 0}
    left = Expr(added) if any(added) else added.get((), 0)
    return str(left), str(left - guard)
