"""PyTorch's symbolic numbers: what is known about them, and for how long.

A number is *open* if no example gives it a value, as with a loop's index or an `.item()`. PyTorch
calls these unbacked. It takes all that it learns about them for true ever after, whereas what a
branch or a loop's body shows holds only in there. `Facts` makes it forget.
"""

import math
import operator
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.symbol import SymT, symbol_is_type

from ....ir import Size, Symbol
from ....ir import sizes as sz

Int: TypeAlias = Any  # An int or a SymInt.
Bool: TypeAlias = Any  # A bool or a SymBool.

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (bool, int, float, *SYMBOLIC)
_OPEN = (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT)
_TABLES = ("axioms", "replacements", "var_to_range", "divisible", "unbacked_renamings")
_CACHES = [x for x in vars(ShapeEnv).values() if hasattr(x, "cache_clear")]


def fake_mode() -> Any:
    return torch._guards.TracingContext.get().fake_mode


def shape_env() -> Any:
    return fake_mode().shape_env


def expr_of(x: Any) -> Any:
    return x.node.expr if isinstance(x, SYMBOLIC) else sympy.sympify(x)


def open_symbols(x: Any) -> set[Any]:
    found = x.node.expr.free_symbols if isinstance(x, SYMBOLIC) else ()
    return {symbol for symbol in found if symbol_is_type(symbol, _OPEN)}


def is_open(x: Any) -> bool:
    return bool(open_symbols(x))


def settled(x: Any) -> Any:
    """A plain number in place of a symbolic one that has only one value."""
    if isinstance(x, torch.SymBool):
        return True if surely(x) else False if surely(torch.sym_not(x)) else x
    if isinstance(x, SYMBOLIC) and x.node.expr.is_number:
        return x.node.pytype(x.node.expr)
    return x


def guarded(condition: Bool) -> bool:
    """Whether it is proven, or depends only on the inputs' sizes and holds for the example's.

    The trace then serves those sizes alone.
    """
    condition = settled(condition)
    if isinstance(condition, bool):
        return condition
    return not is_open(condition) and bool(condition.node.guard_bool("", 0))


def same_number(a: Any, b: Any) -> bool:
    return bool(sympy.expand(expr_of(a) - expr_of(b)) == 0)


def negation(x: Bool) -> Bool:
    return torch.sym_not(x)


def both(a: Bool, b: Bool) -> Bool:
    return b if a is True else a if b is True else False if False in map(_plain, (a, b)) else a & b


def either(a: Bool, b: Bool) -> Bool:
    return b if a is False else a if b is False else True if True in map(_plain, (a, b)) else a | b


def _plain(x: Bool) -> bool | None:
    return x if isinstance(x, bool) else None


class _Numbers(PythonReferenceAnalysis):
    """PyTorch's own leaves these as expressions."""

    int_truediv = staticmethod(operator.truediv)
    trunc_to_int = staticmethod(lambda x, dtype: math.trunc(x))


def number_of(expr: Any) -> Any:
    """The number that a SymPy expression stands for."""
    env = shape_env()
    makers = {True: env.create_symintnode, False: env.create_symfloatnode}
    given = {x: makers[bool(x.is_integer)](x, hint=None) for x in expr.free_symbols}
    return sympy_interp(_Numbers, given, expr)


def retraced(n: Int) -> Int:
    """The graph has no node for a number that was computed in a probe."""
    mode: Any = get_proxy_mode()
    if isinstance(n, int) or not mode or n in mode.tracer.symnode_tracker:
        return n
    return number_of(n.node.expr)


def surely(condition: Bool) -> bool:
    """Whether it is proven. PyTorch bounds a symbol only by numbers; `ir.sizes` also by sizes."""
    if isinstance(condition, bool):
        return condition
    expr = condition.node.expr
    if isinstance(expr, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
        try:
            if sz.at_most(_size(expr.lts) + isinstance(expr, sympy.Lt | sympy.Gt), _size(expr.gts)):
                return True
        except NotImplementedError:
            pass
    return statically_known_true(condition)


def _size(expr: Any) -> Size:
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol and expr.is_integer:
        bounds, limit = shape_env().var_to_range[expr], limits().get(expr)
        low, high = (float(x) for x in (bounds.lower, bounds.upper))
        top = _size(limit) - 1 if limit is not None else int(high) if math.isfinite(high) else None
        return Symbol(str(expr), int(max(low, -(2**63))), top).size
    operators: dict[Any, Any] = {sympy.Add: "+", sympy.Mul: "*", Min: "min", Max: "max"}
    if isinstance(expr, FloorDiv) and sz.at_most(1, divisor := _size(expr.args[1])):
        return _size(expr.args[0]) // divisor
    if type(expr) not in operators:
        raise NotImplementedError
    return reduce(sz.ALGEBRA[operators[type(expr)]], map(_size, expr.args))


def limits() -> dict[Any, Any]:
    """For the index of each loop, the number of trips."""
    return vars(shape_env()).setdefault("roulade_limits", {})


def learn(env: Any, expr: Any) -> None:
    """Takes a condition for true, with no check. It fixes no symbol, and bounds no input."""
    if isinstance(expr, sympy.And):
        for part in expr.args:
            learn(env, part)
        return
    if not isinstance(expr, sympy.Rel) or isinstance(expr, sympy.Eq):
        return
    env.axioms.update(env.get_implications(env.simplify(expr)))
    symbols = list(expr.free_symbols)
    if len(symbols) == 1 and symbol_is_type(symbols[0], SymT.UNBACKED_INT):
        _narrow(env, expr, symbols[0])
    _refresh(env)


def _narrow(env: Any, expr: Any, symbol: Any) -> None:
    bounds, line = env.var_to_range[symbol], linear(expr, symbol)
    if isinstance(expr, sympy.Ne) and (expr.lhs - expr.rhs).subs(symbol, bounds.lower) == 0:
        low, high = bounds.lower + 1, bounds.upper
    elif line and line[1] > 0:
        low, high = max(bounds.lower, -(line[0] // line[1])), bounds.upper
    elif line:
        low, high = bounds.lower, min(bounds.upper, line[0] // -line[1])
    else:
        return
    if low < high:
        env.var_to_range[symbol] = type(bounds)(low, high)


def linear(expr: Any, symbol: Any) -> tuple[Any, int] | None:
    """`a` and `b`, if the condition is `a + b * symbol >= 0` on integers."""
    if not isinstance(expr, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
        return None
    gap = sympy.expand(expr.gts - expr.lts - int(isinstance(expr, sympy.Lt | sympy.Gt)))
    slope = gap.coeff(symbol)
    rest = sympy.expand(gap - slope * symbol)
    is_line = gap.is_integer and slope.is_Integer and slope != 0 and symbol not in rest.free_symbols
    return (rest, int(slope)) if is_line else None


class Facts:
    """What PyTorch knows about symbols at one moment."""

    def __init__(self, mode: Any) -> None:
        self.mode, self.env = mode, mode.shape_env
        self.tables = {name: getattr(self.env, name).copy() for name in _TABLES}
        self.asserts = {k: list(x) for k, x in self.env.deferred_runtime_asserts.items()}
        self.guards = len(self.env.guards)

    def presumed(self) -> list[Any]:
        """What its operators have since taken for granted, and would check."""
        now = self.env.deferred_runtime_asserts
        return [x.expr for k, found in now.items() for x in found[len(self.asserts.get(k, ())) :]]

    def restore(self) -> None:
        """Guards on the inputs' sizes hold for the whole call, and stay."""
        self.mode.epoch += 1  # A tensor remembers the symbol of its `.item()`.
        env = self.env
        is_same = all(getattr(env, name) == table for name, table in self.tables.items())
        if is_same and len(env.guards) == self.guards and not self.presumed():
            return  # PyTorch's caches hold, and spare it much work in the next layer.
        ranges, renamings = env.var_to_range, env.unbacked_renamings
        for name, table in self.tables.items():
            setattr(env, name, table.copy())
        env.var_to_range = ranges | env.var_to_range
        env.unbacked_renamings = renamings
        env.replacements |= {k: x for k, x in renamings.items() if k not in env.replacements}
        env.deferred_runtime_asserts = {k: list(x) for k, x in self.asserts.items()}
        _refresh(env)
        for guard in env.guards[self.guards :]:
            env._maybe_guard_rel(guard.expr)
            env.axioms.update(env.get_implications(env.simplify(guard.expr)))
        _refresh(env)


def _refresh(env: Any) -> None:
    env._version_counter += 1
    env._replacements_version_counter += 1
    env.fake_tensor_cache.clear()
    for cache in _CACHES:
        cache.cache_clear()
