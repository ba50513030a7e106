"""The graph: typed values, each defined once, and the nodes that compute them.

The body of a loop or branch is a graph too, and may read any value of the graphs around it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from itertools import count
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from roulade_runtime.signature import Signature

from .sizes import Expr, Shape, Size, Symbol, product, substitute

DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)

# What Python's operators do on values, and how to make a filled one. `roulade.ops` fills it in.
OPERATORS: dict[str, Callable[..., Value]] = {}


class Type(NamedTuple):
    shape: Shape
    dtype: str

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: OPERATORS[name](b, a) if swapped else OPERATORS[name](a, b)


@dataclass(eq=False, repr=False)
class Value:
    """A tensor: a constant if it has `data`, a result if it has a `node`, else an input."""

    shape: Shape
    dtype: str
    node: Node | None = None
    data: np.ndarray | None = None
    recipe: Node | None = None  # The node that folded to this constant.
    names: frozenset[str] = frozenset()  # Of the model's weights that this constant is made from.

    __array_ufunc__ = None  # Makes NumPy scalars defer to the operators below.
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Value:
        return OPERATORS["neg"](self)

    def __invert__(self) -> Value:
        return OPERATORS["not"](self)

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value at compile time")

    def __repr__(self) -> str:
        return repr(self.type)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.count * np.dtype(self.dtype).itemsize

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None


@dataclass(frozen=True)
class Op:
    """What a node does. The fields of a subclass are the operator's attributes."""

    # True if the node must run even when nothing reads its results.
    has_effect: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def infer(self, node: Node) -> list[Type]:
        """The types of the node's results."""
        raise NotImplementedError

    def simplify(self, node: Node) -> Sequence[Value] | None:
        """Simpler values to use in place of the node's results, if there are any."""
        return None

    def sizes(self) -> list[Expr]:
        """The symbolic sizes among the attributes."""
        items = (getattr(self, f.name) for f in fields(self))
        flat = (x for item in items for x in (item if isinstance(item, tuple) else (item,)))
        return [x for x in flat if isinstance(x, Expr)]

    def defines(self) -> list[Symbol]:
        """The sizes that are known only once the node has run."""
        return []

    def substitute(self, values: Mapping[Symbol, Size]) -> Self:
        """A copy with other values for symbolic sizes."""

        def visit(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(visit, item))
            return substitute(item, values) if isinstance(item, Expr) else item

        return replace(self, **{f.name: visit(getattr(self, f.name)) for f in fields(self)})


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    inputs: list[Value]
    bodies: list[Graph] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    origin: str = ""  # Where in the model it comes from, in the user's words.
    serial: int = field(default_factory=count().__next__)  # Nodes in the order of their making.

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    def reads(self) -> list[Value]:
        """The inputs, and the outer values that the bodies read."""
        return self.inputs + [value for body in self.bodies for value in body.captures()]


@dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What a pass declined to do, for the report.

    def captures(self) -> list[Value]:
        """The values that the graph reads but does not define, constants included."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = [value for node in self.nodes for value in node.reads()] + self.outputs
        return [value for value in dict.fromkeys(read) if value not in own]

    def walk(self) -> Iterator[Node]:
        """Every node, those in bodies included."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def with_bodies(self) -> list[Graph]:
        """This graph, and then every body within it."""
        return [self, *(body for node in self.walk() for body in node.bodies)]


@dataclass
class Program:
    """A whole model.

    The graph's inputs are the named ones and then the state; its outputs are the named ones and
    then the state for the next call. An input's extent is a number or `a * symbol + b`. An extent
    of the state is a number, or a symbol that is not among `sizes`: its first value is that extent
    of the array in `state`, and its next one is that extent of the matching output.
    """

    graph: Graph
    input_names: list[str]
    output_names: list[str]
    signature: Signature
    sizes: dict[Symbol, int]  # The typical value of each symbolic size.
    state: list[np.ndarray] = field(default_factory=list)  # The state's first values.
    examples: dict[Value, np.ndarray] = field(default_factory=dict)  # Of inputs, to tune on.
    # C passes one number for sizes that the model gives one name: each maps to the first of them.
    follows: dict[Symbol, Symbol] = field(default_factory=dict)
    # From an output's place to that of the input which it overwrites. Both have the same type.
    written: dict[int, int] = field(default_factory=dict)
    # From the place of a state tensor to the axis of its array that comes first in the graph.
    outermost: dict[int, int] = field(default_factory=dict)
    state_names: list[str] = field(default_factory=list)  # "#" begins one of the compiler's own.
    # By name, the phases in which a state tensor has a value, unless it has in all.
    state_phases: dict[str, list[int]] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)  # The rules about sizes, for the report.
    time: Symbol | None = None  # The size that arrives in chunks, with `stream=`.
    # Once it is streamed: the frames that a result waits for, and where time lies in each result.
    lookahead: int | None = None
    time_axes: dict[str, int] = field(default_factory=dict)

    @property
    def state_inputs(self) -> list[Value]:
        return self.graph.inputs[len(self.input_names) :]

    @property
    def state_outputs(self) -> list[Value]:
        return self.graph.outputs[len(self.output_names) :]


_graph: ContextVar[Graph] = ContextVar("graph")
_origin: ContextVar[str] = ContextVar("origin", default="")


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def building(graph: Graph) -> Any:
    """Within this context, `emit` appends to `graph`."""
    return _setting(_graph, graph)


def originating(origin: str) -> Any:
    """Within this context, new nodes are said to come from `origin`."""
    return _setting(_origin, origin)


def current_origin() -> str:
    return _origin.get()


def append(node: Node) -> None:
    """Adds a finished node to the graph being built."""
    _graph.get().nodes.append(node)


def inline(graph: Graph) -> list[Value]:
    """Adds the nodes of a graph that was built aside. Returns its outputs."""
    _graph.get().nodes.extend(graph.nodes)
    return list(graph.outputs)


def emit_as_is(op: Op, inputs: Sequence[Value]) -> Value:
    """Appends a node of one result, even if it would fold or simplify away."""
    node = Node(op, list(inputs))
    node.outputs = [Value(*type_, node) for type_ in op.infer(node)]
    append(node)
    return node.output


def emit(op: Op, inputs: Sequence[Value], bodies: Sequence[Graph] = ()) -> list[Value]:
    """Appends a node to the graph being built, unless it simplifies away. Returns its results."""
    node = Node(op, list(inputs), list(bodies), origin=_origin.get())
    node.outputs = [Value(shape, dtype, node) for shape, dtype in op.infer(node)]
    simpler = op.simplify(node)
    if simpler is not None:
        return list(simpler)
    append(node)
    return node.outputs
