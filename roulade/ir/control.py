"""The nodes that steer the program instead of computing elements."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from .graph import Graph, Node, Op, Type, Value
from .indexing import is_axis
from .sizes import Expr, Shape, Size, Symbol, symbols


@dataclass(frozen=True)
class Loop(Op):
    """Runs its body again and again. The inputs are `carried` first values, then scan inputs.

        for t in reversed(range(trips)) if reverse else range(trips):
            if conditional and not carried[0]:
                break
            *carried, *rows = body(*carried, *(x[t] for x in scan_inputs))
            for y, row in zip(scan_outputs, rows):
                y[t] = row
        return *carried, *scan_outputs

    A conditional loop runs forwards and may have no limit. Its scan outputs have `ran` rows.
    An extent of a carried value may change from trip to trip. It is then one of the symbols in
    `varying`, which keep their last values after the loop.

    `index`, the induction symbol, is `t` as a size. Only the body may mention it, anywhere but in
    the shape of a row. Its range is part of it, so a loop with other trips needs another symbol.
    """

    trips: Size | None
    carried: int
    reverse: bool = False
    conditional: bool = False
    ran: Size | None = None
    varying: Shape = ()
    index: Symbol | None = None

    def infer(self, node: Node) -> list[Type]:
        length = self.ran if self.conditional else self.trips
        types = [value.type for value in node.bodies[0].inputs[: self.carried]]
        for row in node.bodies[0].outputs[self.carried :]:
            assert length is not None
            types.append(Type((length, *row.shape), row.dtype))
        return types

    def defines(self) -> list[Symbol]:
        return list(symbols(self.ran or 0, *self.varying))

    def resizes(self, carried: Value) -> bool:
        return any(extent in self.varying for extent in carried.shape)


@dataclass(frozen=True)
class Append(Op):
    """A tensor and then the rows of another, in the first one's memory if that is free."""

    def infer(self, node: Node) -> list[Type]:
        x, extra = node.inputs
        return [Type((x.shape[0] + extra.shape[0], *x.shape[1:]), x.dtype)]


class Join(NamedTuple):
    """An extent that differs between two branches, and what it is called after them."""

    yes: Size
    no: Size
    after: Size


@dataclass(frozen=True)
class If(Op):
    """Runs its first body if its input, a bool scalar, is true, and otherwise its second.

    The results of the two differ only in the extents in `joins`. After the node, such an extent is
    either a size that equals it whichever branch runs, or one of the new symbols in `varying`.
    """

    joins: tuple[Join, ...] = ()
    varying: Shape = ()

    def infer(self, node: Node) -> list[Type]:
        after = {(yes, no): extent for yes, no, extent in self.joins}
        types = []
        for x, y in zip(*(body.outputs for body in node.bodies), strict=True):
            pairs = zip(x.shape, y.shape, strict=True)
            types.append(Type(tuple(a if a == b else after[a, b] for a, b in pairs), x.dtype))
        return types

    def sizes(self) -> list[Expr]:
        return [extent for join in self.joins for extent in join if isinstance(extent, Expr)]

    def substitute(self, values: Mapping[Symbol, Size]) -> Self:
        op = super().substitute(values)
        return replace(op, joins=tuple(Join(*join) for join in op.joins))

    def defines(self) -> list[Symbol]:
        return list(symbols(*self.varying))


@dataclass(frozen=True)
class DataDim(Op):
    """Gives `size`, a new symbol, the value of an int64 scalar: a size that depends on data."""

    size: Size

    def infer(self, node: Node) -> list[Type]:
        return []

    def defines(self) -> list[Symbol]:
        return list(symbols(self.size))


@dataclass(frozen=True)
class Let(Op):
    """Gives `size`, a new symbol, the value of another size. That must lie in the symbol's range.

    A kernel then takes a long expression as one plain size. It is scheduled for `typical`.
    """

    size: Size
    value: Size
    typical: int

    def infer(self, node: Node) -> list[Type]:
        return []

    def defines(self) -> list[Symbol]:
        return list(symbols(self.size))


@dataclass(frozen=True)
class Require(Op):
    """Fails the call with `message` unless `guard >= 0`: a rule about sizes that is not proven."""

    guard: Size
    message: str
    has_effect = True

    def infer(self, node: Node) -> list[Type]:
        return []


def is_index(symbol: Symbol) -> bool:
    """Whether it is the induction symbol of some loop."""
    return symbol.name.startswith("trip@")


def loop_parts(node: Node) -> tuple[list[Value], list[Value]]:
    """A loop body's inputs: the carried values, and the rows of the scan inputs."""
    assert isinstance(node.op, Loop)
    inputs = node.bodies[0].inputs
    return inputs[: node.op.carried], inputs[node.op.carried :]


def is_fence(node: Node) -> bool:
    """Whether later nodes may rely on this one without reading a result of it."""
    return node.op.has_effect or bool(node.op.defines())


def has_effect(node: Node) -> bool:
    """Whether the node, or one in its bodies, must run even when nothing reads its results."""
    return any(inner.op.has_effect for inner in Graph(nodes=[node]).walk())


def size_symbols(node: Node) -> frozenset[Symbol]:
    """The run-time sizes that the node mentions, in its bodies too, apart from its own index."""
    values = node.inputs + node.outputs + [x for body in node.bodies for x in body.outputs]
    found = symbols(*(extent for value in values for extent in value.shape), *node.op.sizes())
    found = found.union(*(size_symbols(inner) for body in node.bodies for inner in body.nodes))
    own = node.op.index if isinstance(node.op, Loop) else None
    return frozenset(symbol for symbol in found if not is_axis(symbol) and symbol != own)
