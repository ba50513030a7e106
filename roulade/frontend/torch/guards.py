"""What tracing assumed about sizes, turned into rules that the library checks at each call."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import sympy
import torch
from torch._export.utils import _get_shape_env_from_gm
from torch.export import ExportedProgram
from torch.utils._sympy.printers import PythonPrinter

from ...errors import UnsupportedError
from ...ir import Size
from .scalars import FUNCTIONS, Scalar, calculate, check
from .tracing import replacing

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.USub: "neg", ast.UAdd: "pos"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "and_", ast.Or: "or_", ast.Not: "not_"},
}


class Decisions:
    """The conditions on sizes that the model's own Python code branched on."""

    def __init__(self) -> None:
        self.conditions: list[Any] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        original = torch.SymBool.__bool__

        def decide(condition: torch.SymBool) -> bool:
            answer, caller = original(condition), sys._getframe(1)
            while caller.f_back and caller.f_globals.get("__name__") == "torch":  # SymInt.__bool__
                caller = caller.f_back
            module = caller.f_globals.get("__name__", "")
            if not module.startswith("torch.") or module.startswith("torch.nn."):
                expr = condition.node.expr
                self.conditions.append(expr if answer else sympy.Not(expr))
            return answer

        with replacing(torch.SymBool, "__bool__", decide):
            yield


def guards_of(program: ExportedProgram, decisions: Decisions) -> list[str]:
    """The guards of a program that was just traced, except those about memory layout.

    PyTorch's operators test whether extents or strides differ, most often from 1, to choose between
    a view and a copy. Converters have no strides and check shapes themselves, so such a guard would
    only keep a right library from serving a length of 1.
    """
    shape_env = _get_shape_env_from_gm(program.graph_module)
    if shape_env is None:
        return []
    guards = [
        guard.expr
        for guard in shape_env.guards
        if not isinstance(guard.expr, sympy.Ne)
        or "_dynamo/variables" in str(guard.sloc.framework_loc)  # A branch in a traced body.
    ]
    # Conditions on sizes that depend on data are decided by assertions, which are in the graph.
    decided = (
        condition
        for condition in decisions.conditions
        if not any(map(shape_env.is_unbacked_symint, condition.free_symbols))
    )
    return [as_python(x) for x in dict.fromkeys([*guards, *decided]) if x.free_symbols]


def as_python(expr: Any) -> str:
    return str(PythonPrinter().doprint(expr))


def require_guard(guard: str, sizes: Mapping[str, Size]) -> None:
    def shown(match: re.Match[str]) -> str:
        text = str(sizes[match[0]])
        return f"({text})" if " " in text else text

    names = "|".join(map(re.escape, sorted(sizes, key=len, reverse=True)))
    rule = re.sub(names, shown, guard) if sizes else guard
    check(evaluate(guard, sizes), f"the model was traced for sizes with {rule}")


def evaluate(text: str, sizes: Mapping[str, Size]) -> Scalar:
    """`sizes` is keyed by the text that stands for each: "s0", or "L['x'].size()[0]"."""
    return _evaluate(ast.parse(text, mode="eval").body, sizes)


def _evaluate(tree: ast.expr, sizes: Mapping[str, Size]) -> Scalar:
    def on(function: str, *operands: ast.expr) -> Scalar:
        values = [_evaluate(operand, sizes) for operand in operands]
        if len(values) == 1 or function == "ite":
            return calculate(function, *values)
        return reduce(lambda a, b: calculate(function, a, b), values)

    if (text := ast.unparse(tree)) in sizes:
        return sizes[text]
    match tree:
        case ast.Constant(int() | float() as number):
            return number
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
            return on(_OPERATORS[type(op)], a, b)
        case ast.UnaryOp(unary, a) if type(unary) in _OPERATORS:
            return on(_OPERATORS[type(unary)], a)
        case ast.BoolOp(logical, operands):
            return on(_OPERATORS[type(logical)], *operands)
        case ast.IfExp(test, a, b):
            return on("ite", test, a, b)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [_, *_] as operands):
            name = name.removeprefix("_").removeprefix("sym_").replace("int", "trunc")
            if name in FUNCTIONS:
                return on(name, *operands)
    raise UnsupportedError(f"the trace depends on {text}, which Roulade cannot check at run time")
