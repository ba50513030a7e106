"""What tracing assumed about sizes, turned into rules that the library checks at each call."""

import ast
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import sympy
import torch
from torch._export.utils import _get_shape_env_from_gm
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

from ....errors import UnsupportedError
from ....ir import Size
from ..registry import CONVERTERS
from ..scalars import FUNCTIONS, Scalar, calculate
from .tracing import replacing

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.USub: "neg", ast.UAdd: "pos"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "and_", ast.Or: "or_", ast.Not: "not_"},
}


class Guard(NamedTuple):
    text: str  # In Python, about names such as `axis_0_1`, for axis 1 of the first input.
    is_demand: bool = False  # Whether the model fails where it does not hold.


class Decisions:
    """The conditions on sizes that the model's code, and operators that decompose, branched on.

    PyTorch records a guard once, and does not say who asked.
    """

    def __init__(self) -> None:
        self._graph: Graph | None = None  # That is being traced. Its last node is being run.
        self._shape_env: Any = None  # Dynamo tries the body of a loop with one of its own.
        self._places: dict[Any, int] = {}  # How many guards PyTorch had recorded before each.
        self._demands: set[Any] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within an export."""
        self._graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        self._shape_env = detect_fake_mode().shape_env  # type: ignore[union-attr]
        with (
            replacing(torch.SymBool, "__bool__", self._deciding()),
            replacing(SymNode, "guard_bool", self._choosing()),
            replacing(SymNode, "expect_true", self._demanding()),
        ):
            yield

    def _note(self, node: Any, ask: Callable[[], bool]) -> bool:
        expr, place = node.expr, len(node.shape_env.guards)
        answer = ask()
        # A condition on data is decided by an assertion, which is in the graph.
        if (
            node.shape_env is self._shape_env
            and expr.free_symbols
            and not free_unbacked_symbols(expr)
        ):
            self._places.setdefault(expr if answer else sympy.Not(expr), place)
        return answer

    def _deciding(self) -> Callable[[Any], bool]:
        original = torch.SymBool.__bool__

        def decide(condition: Any) -> bool:
            if not _called_by_model():
                return original(condition)
            return self._note(condition.node, lambda: original(condition))

        return decide

    def _choosing(self) -> Callable[..., bool]:
        original = SymNode.guard_bool

        def choose(node: SymNode, file: str, line: int) -> bool:
            running = self._graph and next(iter(reversed(self._graph.nodes)), None)
            target = running.target if running else None
            is_operator = isinstance(target, torch._ops.OpOverload)
            if is_operator and target not in CONVERTERS and not target._schema.is_mutable:  # type: ignore[union-attr]
                return self._note(node, lambda: original(node, file, line))
            return original(node, file, line)

        return choose

    def _demanding(self) -> Callable[..., bool]:
        original = SymNode.expect_true

        def demand(node: Any, file: str, line: int) -> bool:
            expr, place = node.expr, len(node.shape_env.guards)
            was_decided = expr in self._places
            answer = self._note(node, lambda: original(node, file, line))
            if answer and not was_decided:
                self._demands |= {expr, *(guard.expr for guard in node.shape_env.guards[place:])}
            return answer

        return demand

    def guards(self, program: ExportedProgram, with_layout: bool = False) -> list[Guard]:
        """In the order in which they arose, and about PyTorch's own symbols.

        Operators test whether extents or strides differ, most often from 1, to choose between a
        view and a copy. Converters have no strides and check shapes themselves, so such a guard
        counts only `with_layout`.
        """
        shape_env = _get_shape_env_from_gm(program.graph_module)
        found = [(place, rule) for rule, place in self._places.items()] + [
            (place, guard.expr)
            for place, guard in enumerate(shape_env.guards if shape_env else ())
            if with_layout
            or not isinstance(guard.expr, sympy.Ne)
            or "_dynamo/variables" in str(guard.sloc.framework_loc)  # A branch in a traced body.
        ]
        rules = dict.fromkeys(rule for _, rule in sorted(found, key=lambda pair: pair[0]))
        return [Guard(as_python(x), x in self._demands) for x in rules]


def _called_by_model() -> bool:
    """Whether the caller's caller is the model's code, or a layer's, rather than an operator's."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "torch":  # As `SymInt.__bool__`.
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return not module.startswith("torch.") or module.startswith("torch.nn.")


def as_python(expr: Any) -> str:
    return str(PythonPrinter().doprint(expr))


def renamed(text: str, names: Mapping[str, Any]) -> str:
    def shown(match: re.Match[str]) -> str:
        new = str(names[match[0]])
        return f"({new})" if " " in new or "*" in new else new

    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{pattern})(?!\w)", shown, text) if names else text


def evaluate(text: str, sizes: Mapping[str, Size]) -> Scalar:
    return _evaluate(ast.parse(text, mode="eval").body, sizes)


def _evaluate(tree: ast.expr, sizes: Mapping[str, Size]) -> Scalar:
    def on(function: str, *operands: ast.expr) -> Scalar:
        values = [_evaluate(operand, sizes) for operand in operands]
        if len(values) == 1 or function == "ite":
            return calculate(function, *values)
        return reduce(lambda a, b: calculate(function, a, b), values)

    match tree:
        case ast.Name(name) if name in sizes:
            return sizes[name]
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
    text = ast.unparse(tree)
    raise UnsupportedError(f"the trace depends on {text}, which Roulade cannot check at run time")
