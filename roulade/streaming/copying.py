"""Copies nodes into the graph that is being built, with other operands and other sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .. import ops
from ..ir import (
    Graph,
    If,
    Loop,
    Node,
    Op,
    Require,
    Size,
    Symbol,
    Value,
    building,
    emit,
    originating,
)
from ..ir import sizes as sz
from ..ops.arithmetic import known_size
from ..ops.flow import induction_symbol


class Copier:
    """A value that has no copy stands for itself."""

    def __init__(self, sizes: Mapping[Symbol, Size], values: dict[Value, Value]) -> None:
        self.sizes, self.values = dict(sizes), values

    def __getitem__(self, x: Value) -> Value:
        return self.values.get(x, x)

    def nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            with originating(node.origin):
                self.values.update(zip(node.outputs, self.node(node), strict=True))

    def graph(self, graph: Graph) -> list[Value]:
        self.nodes(graph.nodes)
        return [self[x] for x in graph.outputs]

    def node(self, node: Node) -> Sequence[Value]:
        op, inputs = node.op.substitute(self.sizes), [self[x] for x in node.inputs]
        if isinstance(op, Require) and sz.at_most(0, op.guard):
            return []
        if isinstance(op, If) and isinstance(truth := known_size(inputs[0]), int):
            return self.branch(node, bool(truth))
        return emit(self.indexed(op), inputs, [self.body(body) for body in node.bodies])

    def indexed(self, op: Op, first: Size = 0) -> Op:
        """A loop with other trips needs another symbol for its index."""
        if not isinstance(op, Loop) or op.index is None:
            return op
        index = induction_symbol(op.trips)
        self.sizes[op.index] = first + index.size
        return replace(op, index=index)

    def body(self, body: Graph) -> Graph:
        copy = Graph([Value(tuple(map(self.size, x.shape)), x.dtype) for x in body.inputs])
        self.values.update(zip(body.inputs, copy.inputs, strict=True))
        with building(copy):
            copy.outputs = self.graph(body)
        return copy

    def branch(self, node: Node, truth: bool) -> list[Value]:
        """The results of an `If` that is known to go one way."""
        assert isinstance(node.op, If)
        results, side = self.graph(node.bodies[not truth]), int(not truth)
        for join in node.op.joins:
            if join.after in node.op.varying:
                self.sizes.update(dict.fromkeys(sz.symbols(join.after), self.size(join[side])))
        return [self.fitted(x, old) for x, old in zip(results, node.outputs, strict=True)]

    def fitted(self, x: Value, old: Value) -> Value:
        """In the shape that the readers of `old` expect, which is equal but may look different."""
        return ops.view(x, map(self.size, old.shape), lambda *index: index)

    def size(self, size: Size) -> Size:
        return sz.substitute(size, self.sizes)
