"""What tracing assumed about sizes, turned into rules that the library checks at each call."""

import ast
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import sympy
import torch
from torch._export.utils import _get_shape_env_from_gm
from torch.export import ExportedProgram
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

from ...errors import UnsupportedError
from ...ir import Size
from .scalars import FUNCTIONS, Scalar, calculate, check
from .tracing import replacing

_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_MOST_DOUBTED = 2  # Each subset of these symbols costs a trace.
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.USub: "neg", ast.UAdd: "pos"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "and_", ast.Or: "or_", ast.Not: "not_"},
}


class Decisions:
    """The conditions on sizes that the model's own Python code branched on.

    Those about one of the symbols named in `ones` alone are decided as if it were 1.
    """

    def __init__(self, ones: Sequence[str] = ()) -> None:
        self.ones = ones
        self.conditions: list[Any] = []
        self.demands: list[Any] = []  # From `torch._check`: those that look like layout guards.

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replacing(torch.SymBool, "__bool__", self._deciding()))
            stack.enter_context(replacing(SymNode, "expect_true", self._demanding()))
            for name in _COMPARISONS if self.ones else ():
                stack.enter_context(replacing(torch.SymInt, name, self._comparing(name)))
            yield

    def _deciding(self) -> Callable[[Any], bool]:
        original = torch.SymBool.__bool__

        def decide(condition: Any) -> bool:
            expr = condition.node.expr
            answer = original(condition)
            # A condition on data is decided by an assertion, which is in the graph.
            if _called_by_model() and not free_unbacked_symbols(expr):
                self.conditions.append(expr if answer else sympy.Not(expr))
            return answer

        return decide

    def _demanding(self) -> Callable[..., bool]:
        original = SymNode.expect_true

        def demand(node: SymNode, file: str, line: int) -> bool:
            expr = node.expr
            answer = original(node, file, line)
            if answer and isinstance(expr, sympy.Ne) and not free_unbacked_symbols(expr):
                self.demands.append(expr)
            return answer

        return demand

    def _comparing(self, name: str) -> Callable[[Any, Any], Any]:
        original = getattr(torch.SymInt, name)

        def compare(a: Any, b: Any) -> Any:
            result = original(a, b)
            if isinstance(result, torch.SymBool) and _called_by_model():
                expr = result.node.expr
                return _holds_at_one(expr) if _subject(expr) in self.ones else result
            return result

        return compare

    def against_one(self) -> list[str]:
        """The symbols for which a decision would have gone the other way at 1."""
        failing = {_subject(x) for x in self.conditions if _subject(x) and not _holds_at_one(x)}
        return sorted(failing)[:_MOST_DOUBTED]

    def guards(self, program: ExportedProgram, excused: Sequence[str] = ()) -> list[str]:
        """The decisions and the program's guards. One may fail if its excused symbol is 1."""
        shape_env, texts = _get_shape_env_from_gm(program.graph_module), []
        if shape_env is None:
            return []
        for guard in (*_recorded(shape_env), *self.demands, *self.conditions):
            # A symbol that was found equal to another is gone from the inputs' shapes.
            if (rule := shape_env.replace(guard)).free_symbols:
                relaxed = guard in self.conditions and _subject(guard) in excused
                excuse = (
                    f" or {as_python(shape_env.replace(*guard.free_symbols))} == 1"
                    if relaxed
                    else ""
                )
                texts.append(as_python(rule) + excuse)
        return texts


def _recorded(shape_env: Any) -> list[Any]:
    """The guards of a program that was just traced, except those about memory layout.

    PyTorch's operators test whether extents or strides differ, most often from 1, to choose between
    a view and a copy. Converters have no strides and check shapes themselves, so such a guard would
    only keep a right library from serving a length of 1.
    """
    return [
        guard.expr
        for guard in shape_env.guards
        if not isinstance(guard.expr, sympy.Ne)
        or "_dynamo/variables" in str(guard.sloc.framework_loc)  # A branch in a traced body.
    ]


def _called_by_model() -> bool:
    """Whether the caller's caller is the model's code, or a layer's, rather than an operator's."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "torch":  # As `SymInt.__bool__`.
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return not module.startswith("torch.") or module.startswith("torch.nn.")


def _subject(condition: Any) -> str:
    """The name of a condition's symbol, if it has just one."""
    return str(*condition.free_symbols) if len(condition.free_symbols) == 1 else ""


def _holds_at_one(condition: Any) -> bool:
    return bool(condition.subs(*condition.free_symbols, 1))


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
