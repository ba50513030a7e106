"""Tasks, and the nodes that are left in a graph once it is partitioned."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..codegen import GENERATOR
from ..ir import Graph, Loop, Node, Op, Shape, Size, Symbol, Type, Value
from ..ir.control import size_symbols
from ..ir.sizes import evaluate, product, substitute
from ..ops.contraction import Contract
from ..ops.custom import Custom
from ..ops.flow import depends_on_data
from ..ops.patterns import Pattern, pattern_of
from ..ops.primitive import Kind, Primitive
from ..ops.quantized import QuantizedMatmul
from .forms import digest_of, exact_form, symbols_in, task_form
from .groups import Group, kind_of, transposes


@dataclass(eq=False, repr=False)
class Task:
    """A kernel apart from its names, its weights' values and its schedule.

    Kernels that differ only in where an operand starts, or in a scalar's value, have one `key`. One
    of them stands for all in tuning and in the report. Each is built with its own values, though,
    as one of its `specializations`.

    The graph may hold whole `Loop`s. Their bodies read the task's inputs as they would any outer
    value, and no weight of theirs is `packed`.
    """

    graph: Graph
    symbols: list[Symbol]  # The sizes that it takes at run time.
    kind: Kind
    parts: int  # See `Group`.
    packed: int | None  # The input that is a matmul's constant weight: a schedule lays it out.
    pattern: Pattern | None = None  # Of that weight, if it has zeros enough to skip them.
    sizes: dict[Symbol, int] = field(default_factory=dict)  # Typical values of `symbols`.
    weight: int = 0  # Runs per inference: call sites times trips.
    looped: bool = False  # Whether it runs in a loop, and so finds its operands in the cache.
    cold: bool = False  # Whether more weights than any cache holds are read between its runs.
    constants: dict[int, Value] = field(default_factory=dict)  # By input, at the first call site.
    examples: dict[int, np.ndarray] = field(default_factory=dict)  # By input, to tune on.
    pinned: dict[str, int] = field(default_factory=dict)  # Knobs that it shares with other tasks.
    specializations: list["Task"] = field(default_factory=list)  # Itself among them.
    groups: list["Task"] = field(default_factory=list)  # The groups of loops that call it.

    def __repr__(self) -> str:
        return self.name

    def split_into(self, parts: int) -> None:
        """A multiple of a matmul's parts serves its epilogue too."""
        self.parts = parts
        for name in "key", "digest":
            vars(self).pop(name, None)

    @cached_property
    def key(self) -> str:
        """Under which its records are stored."""
        return digest_of([self._traits, self._form], self.shaping_symbols)

    @cached_property
    def digest(self) -> str:
        """Of this very specialization."""
        return digest_of([self._traits, exact_form(self.graph)], self.symbols)

    @cached_property
    def shaping_symbols(self) -> list[Symbol]:
        """Those of its symbols that do more than say where an operand starts."""
        return [x for x in dict.fromkeys(symbols_in(self._form)) if x in self.symbols]

    @cached_property
    def _form(self) -> list[Any]:
        return task_form(self.graph)

    @property
    def _traits(self) -> list[Any]:
        zeros = self.pattern.digest if self.pattern else None
        return [GENERATOR, self.parts, self.packed is not None, zeros, self.operators]

    @cached_property
    def operators(self) -> list[str]:
        """The names of the custom operators that it computes, in whole or in part."""
        origins = (node.origin for node in self.graph.walk())
        return list(dict.fromkeys(x.operator for x in origins if isinstance(x, Custom)))

    @cached_property
    def anchor(self) -> Node:
        """The matmul or the first reduction, or else the last node."""
        nodes = [node for node in self.graph.walk() if len(node.outputs) == 1 and not node.bodies]
        anchors = (node for node in nodes if kind_of(node) not in (Kind.FREE, Kind.ELEMENTWISE))
        return next(anchors, nodes[-1])

    @cached_property
    def name(self) -> str:
        anchor = self.anchor
        others = [node for node in self.graph.walk() if not isinstance(node.origin, Custom)]
        steps = [node.op.name for node in others if kind_of(node) is not Kind.FREE]
        shape = (anchor.inputs[0] if self.kind is Kind.REDUCE else anchor.output).shape
        if isinstance(anchor.op, Contract):
            batch, rows, k, columns = anchor.op.extents(anchor)
            shape = (*batch, product(rows), product(k), columns)
            steps[:0] = [anchor.op.name] * (anchor in others)
        if self.kind is Kind.ATTENTION:
            steps = ["attention"]
        if isinstance(loop := self.graph.nodes[-1].op, Loop):
            states = self.graph.nodes[-1].inputs
            shape = (loop.trips or 0, *max(states, key=lambda x: self.typical(x.count)).shape)
        steps[:0] = self.operators
        extents = "x".join(str(self.typical(extent)) for extent in shape)
        sparse = "sparse_" if self.pattern else ""
        return f"{sparse}{'_'.join(list(dict.fromkeys(steps))[:5])}[{extents}]"

    @property
    def flops(self) -> int:
        """Multiplications by the zeros of a sparse weight do not count."""
        skipped = 0.0
        if self.pattern and isinstance(op := self.anchor.op, Contract):
            skipped = self.typical(op.flops(self.anchor)) * (1 - self.pattern.density)
        return self.typical(self._work) - round(skipped)

    @cached_property
    def _work(self) -> Size:
        return _flops(self.graph)

    @property
    def nbytes(self) -> int:
        """The size of its operands and results."""
        return sum(map(self.bytes_of, self.graph.inputs + self.graph.outputs))

    def bytes_of(self, x: Value) -> int:
        """Of a sparse weight, only the elements that are not zero count."""
        sparse = self.pattern and self.packed is not None and x is self.graph.inputs[self.packed]
        return round(
            self.typical(x.nbytes) * (self.pattern.density if self.pattern and sparse else 1)
        )

    @property
    def fallible(self) -> Node | None:
        """The first node that some operands make fail."""
        nodes = (n for n in self.graph.walk() if isinstance(n.op, Primitive) and n.op.may_fail(n))
        return next(nodes, None)

    def is_transposed(self, output: Value) -> bool:
        """Whether an output of a matmul is transposed."""
        result = self.anchor.output
        if self.pattern is None or self.parts > 1:
            return False
        return transposes(output.node, result.count // result.shape[-1], result.shape[-1])

    def positions(self, output: Value, row: Size, column: Size) -> list[Size]:
        """Where an output of a matmul has its elements for one column of each part."""
        result = self.anchor.output
        rows, columns = result.count // result.shape[-1], result.shape[-1] // self.parts
        if self.is_transposed(output):
            return [column * rows + row]
        parts = output.count // rows // columns
        assert isinstance(parts, int)
        return [(row * parts + part) * columns + column for part in range(parts)]

    def typical(self, size: Size) -> int:
        return evaluate(size, self.sizes)


@dataclass(frozen=True)
class Kernel(Op):
    """One call site of a task."""

    task: Task
    arguments: Shape  # For the task's symbols.

    def infer(self, node: Node) -> list[Type]:
        values = dict(zip(self.task.symbols, self.arguments, strict=True))
        return [_substituted(x, values) for x in self.task.graph.outputs]

    @property
    def loop(self) -> Op | None:
        """That of a scan, in the sizes of the call site."""
        values = dict(zip(self.task.symbols, self.arguments, strict=True))
        last = self.task.graph.nodes[-1].op
        return last.substitute(values) if self.task.kind is Kind.SCAN else None


@dataclass(frozen=True)
class Alias(Op):
    """A dense run of its operand's elements from `offset` on, in the operand's own memory."""

    shape: Shape
    offset: Size

    def infer(self, node: Node) -> list[Type]:
        return [Type(self.shape, node.inputs[0].dtype)]


def merge_specializations(kernels: Iterable[Task]) -> list[Task]:
    """One task for each key: the specialization that runs most often, with the weight of all."""
    by_key: dict[str, list[Task]] = {}
    for kernel in kernels:
        by_key.setdefault(kernel.key, []).append(kernel)
    tasks = []
    for specializations in by_key.values():
        task = max(specializations, key=lambda x: x.weight)
        task.specializations, task.weight = specializations, sum(x.weight for x in specializations)
        tasks.append(task)
    return tasks


def extract(group: Group, outputs: list[Value]) -> tuple[Task, list[Value], Shape]:
    """The group as a task of its own, and the operands and sizes to call that with."""
    assert group.kind is not None
    nodes = _with_free_nodes(group.nodes)
    found = (sorted(size_symbols(node), key=str) for node in nodes)
    symbols = list(dict.fromkeys(symbol for some in found for symbol in some))
    own = [Symbol(f"s{k}", _least(symbol, outputs)) for k, symbol in enumerate(symbols)]
    copier = _Copier({old: new.size for old, new in zip(symbols, own, strict=True)})
    graph = Graph(copier.inputs, [copier.node(node, outermost=True) for node in nodes])
    graph.outputs = [copier.copies[x] for x in outputs]
    operands, packed = copier.operands, copier.packed
    is_quantized = any(isinstance(node.op, QuantizedMatmul) for node in nodes)
    pattern = None if packed is None or is_quantized else pattern_of(operands[packed])
    task = Task(graph, own, group.kind, group.parts, packed, pattern)
    return task, operands, tuple(symbol.size for symbol in symbols)


class _Copier:
    """Copies nodes into a task, whose inputs are whatever they read from outside, in bodies too."""

    def __init__(self, renamed: dict[Symbol, Size]) -> None:
        self.renamed, self.copies = renamed, dict[Value, Value]()
        self.operands, self.inputs = list[Value](), list[Value]()
        self.packed: int | None = None

    def node(self, node: Node, outermost: bool = False) -> Node:
        op = node.op.substitute(self.renamed)
        if isinstance(op, Loop) and op.index:
            high = None if op.index.high is None else substitute(op.index.high, self.renamed)
            index = Symbol(f"trip@{len(self.renamed)}", 0, high)
            self.renamed[op.index], op = index.size, replace(op, index=index)
        copy = Node(op, [], origin=node.origin)
        for place, x in enumerate(node.inputs):
            if outermost and isinstance(op, Contract) and place == 1 and x.data is not None:
                self.packed = len(self.operands)
                copy.inputs.append(self._parameter(x))
            else:
                copy.inputs.append(self._read(x))
        for body in node.bodies:
            inner = Graph([self._define(x) for x in body.inputs], [*map(self.node, body.nodes)])
            inner.outputs = [self._read(x) for x in body.outputs]
            copy.bodies.append(inner)
        copy.outputs = [self._define(x, copy) for x in node.outputs]
        return copy

    def _define(self, x: Value, node: Node | None = None) -> Value:
        self.copies[x] = Value(*_substituted(x, self.renamed), node)
        return self.copies[x]

    def _read(self, x: Value) -> Value:
        if x not in self.copies:
            self.copies[x] = x if x.data is not None and x.count == 1 else self._parameter(x)
        return self.copies[x]

    def _parameter(self, x: Value) -> Value:
        self.operands.append(x)
        self.inputs.append(Value(*_substituted(x, self.renamed)))
        return self.inputs[-1]


def _flops(graph: Graph) -> Size:
    def of(node: Node) -> Size:
        if isinstance(node.op, Loop):
            return (node.op.trips or 0) * _flops(node.bodies[0])
        return node.op.flops(node) if isinstance(node.op, Primitive) else 0

    return sum(map(of, graph.nodes))


def _least(symbol: Symbol, outputs: list[Value]) -> int:
    """0 or 1: what a kernel may assume of a size. It is not called if its results are empty."""
    if symbol.interval[0] != 0 or depends_on_data(symbol.size):
        return min(1, int(symbol.interval[0]))
    positive = Symbol(symbol.name, 1)

    def is_unchanged(extent: Size) -> bool:
        assumed = substitute(extent, {symbol: positive.size})
        return substitute(assumed, {positive: symbol.size}) == extent

    empty = all(substitute(x.count, {symbol: 0}) == 0 for x in outputs)
    return int(empty and all(is_unchanged(extent) for x in outputs for extent in x.shape))


def _with_free_nodes(nodes: list[Node]) -> list[Node]:
    ordered: dict[Node, None] = {}

    def add(node: Node) -> None:
        for x in node.reads():
            if x.node and kind_of(x.node) is Kind.FREE:
                add(x.node)
        ordered[node] = None

    for node in nodes:
        add(node)
    return list(ordered)


def _substituted(x: Value, values: Mapping[Symbol, Size]) -> Type:
    return Type(tuple(substitute(extent, values) for extent in x.shape), x.dtype)
