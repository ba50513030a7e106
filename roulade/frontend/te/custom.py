"""Operators that a user defines in TE, for both frontends."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import update_wrapper
from typing import Any, TypeVar

from tvm import te, tirx

from ... import ops
from ...errors import InputError, ModelError, UnsupportedError, within
from ...ir import Expr, Graph, Require, Size, Value, building, emit, originating
from ...ir.graph import append, current_origin
from ...ops.custom import Custom, Scheduled
from ...ops.formulas import Formula
from ...ops.primitive import Primitive
from .parsing import key_of
from .sampling import UserLoops
from .tensors import Expressions

F = TypeVar("F", bound=Callable[..., Any])

CUSTOM_OPS: dict[str, "CustomOp"] = {}

_NAME = re.compile(r"[^\s:]+::[^\s:]+")


class CustomOp:
    """A definition. Calling it calls the function, so that other TE can use it."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.name, self.function = name, function
        self.parameters = inspect.signature(function).parameters
        self._schedule: Callable[[Any], Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def schedule(self, function: F) -> F:
        """Registers a function that transforms a TVM `Schedule` of the operator."""
        if not callable(function):
            raise InputError(f"the schedule of {self.name} must be a function, got {function!r}")
        self._schedule = function
        return function

    def takes(self, attribute: str) -> bool:
        is_open = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        return is_open or attribute in self.parameters

    def blamed(self) -> AbstractContextManager[None]:
        return within(f"the custom operator {self.name}")

    def convert(self, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[Value]:
        """Operands are values, lists of them, or None."""
        tracer, origin = _Tracer(), Custom(current_origin())
        origin.operator = self.name
        outputs = self._trace(tracer, operands, attributes)
        expressions = Expressions(outputs)
        given = {*tracer.values, *tracer.sizes}
        expressions.check(given, "its definition reads what is not among its operands")
        with originating(origin):
            if self._schedule is None:
                return expressions.emit(dict(tracer.values), tracer.sizes, named=False)
            return self._scheduled(self._schedule, tracer, expressions)

    def _trace(
        self, tracer: "_Tracer", operands: Sequence[Any], attributes: Mapping[str, Any]
    ) -> list[Any]:
        rest, keywords, args = list(operands), dict(attributes), []
        for name, p in self.parameters.items():
            if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and rest:
                args.append(
                    tracer.wrap(keywords.pop(name) if name in keywords else rest.pop(0), name)
                )
        while rest and rest[-1] is None:
            rest.pop()
        args += [tracer.wrap(x, "operand") for x in rest]
        try:
            result = self.function(*args, **{k: tracer.wrap(x, k) for k, x in keywords.items()})
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()[-1000:]}"
            raise ModelError(f"its definition failed: {cause}") from error
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        if not outputs or not all(isinstance(x, te.Tensor) for x in outputs):
            kinds = [type(x).__name__ for x in outputs]
            raise ModelError(f"its definition must give TE tensors, but gives {kinds}")
        return outputs

    def _scheduled(
        self, schedule: Callable[[Any], Any], tracer: "_Tracer", expressions: Expressions
    ) -> list[Value]:
        if any(isinstance(op, te.ScanOp | te.ExternOp) for op in expressions.operations):
            raise UnsupportedError("TVM cannot schedule a te.scan or a te.extern")
        bodies = (x for op in expressions.operations for x in getattr(op, "body", ()))
        if any(isinstance(body, tirx.Reduce) and body.init for body in bodies):
            raise UnsupportedError("TVM's schedules drop a reduction's init=: add it afterwards")
        # The plain translation gives the types, the rules about sizes, and the work.
        with building(Graph()) as plain:
            stand_ins = {key: Value(*x.type) for key, x in tracer.values.items()}
            types = [x.type for x in expressions.emit(stand_ins, tracer.sizes, named=False)]
        for node in plain.nodes:
            if isinstance(node.op, Require):
                append(node)
        work = sum(n.op.flops(n) for n in plain.nodes if isinstance(n.op, Primitive))
        is_regular = not any(isinstance(node.op, Formula) for node in plain.nodes)

        tensors = list(tracer.placeholders)
        for x in expressions.outputs:  # Each parameter needs memory of its own.
            tensors.append(_copy(x) if key_of(x) in map(key_of, tensors) else x)
        try:
            function = te.create_prim_func(tensors)
        except Exception as error:
            raise UnsupportedError(f"TVM cannot schedule it: {str(error)[-1000:]}") from error
        loops = UserLoops(function, schedule, list(tracer.variables.values()))
        shapes, dtypes = zip(*types, strict=True)
        arguments = tuple(tracer.variables)
        op = Scheduled(self.name, loops.digest, shapes, dtypes, arguments, work, is_regular, loops)
        return list(op.results(emit(op, list(tracer.values.values()))[0]))


def _copy(x: Any) -> Any:
    return te.compute(x.shape, lambda *index: x(*index), "copy")


class _Tracer:
    """Makes placeholders of values, and variables of symbolic sizes."""

    def __init__(self) -> None:
        self.placeholders: list[Any] = []
        self.values: dict[Any, Value] = {}  # By key.
        self.sizes: dict[Any, Size] = {}
        self.variables: dict[Expr, Any] = {}

    def wrap(self, thing: Any, name: str) -> Any:
        if isinstance(thing, list | tuple):
            return [self.wrap(x, f"{name}{k}") for k, x in enumerate(thing)]
        if isinstance(thing, Expr):
            if thing not in self.variables:
                # TVM would bound a temporary whose extent is an int32 by 2^31.
                self.variables[thing] = te.var(f"n{len(self.variables)}", "int64")
                self.sizes[key_of(self.variables[thing])] = thing
            return self.variables[thing]
        if not isinstance(thing, Value):
            return thing
        self.placeholders.append(te.placeholder(self.wrap(thing.shape, ""), thing.dtype, name))
        self.values[key_of(self.placeholders[-1])] = thing
        return self.placeholders[-1]


def custom_op(name: str) -> Callable[[Callable[..., Any]], CustomOp]:
    """Defines a `torch.library` operator or an ONNX "domain::Type". See docs/custom_ops.md."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(f'expected a name, as in @custom_op("mylib::smooth"), got {name!r}')

    def register(function: Callable[..., Any]) -> CustomOp:
        if not callable(function):
            raise InputError(f"the definition of {name} must be a function, got {function!r}")
        CUSTOM_OPS[name] = CustomOp(name, function)
        return CUSTOM_OPS[name]

    return register


def check_result(
    place: int, x: Value, dtype: str | None, shape: Sequence[Size | None] | None
) -> None:
    """Compares a result with what the model says of it. None is what it does not say."""
    said = "" if shape is None else f"[{', '.join('?' if n is None else str(n) for n in shape)}]"
    message = f"its definition gives {x.type} as result {place}, but the model has {dtype}{said}"
    if dtype not in (None, x.dtype) or (shape is not None and len(shape) != x.rank):
        raise ModelError(message)
    for own, other in zip(x.shape, shape or (), strict=False):
        if other is not None:
            ops.require_equal(own, other, message)
