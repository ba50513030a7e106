"""Random bits, from a counter-based generator (Salmon et al., SC 2011).

The generator's state is a seed, and the number of draws so far. These give each draw a key, and
an element's bits follow from that key and its position. So no element waits for another, and
neither the threads nor the target change any bit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from roulade_runtime.seeds import GENERATOR_STATE, generator_at

from ..errors import UnsupportedError
from ..ir import Graph, If, Loop, Node, Op, Program, Shape, Type, Value, building, emit
from ..ir.graph import append, originating
from ..ir.sizes import product
from .concatenation import stack
from .elementwise import apply, arange, cast
from .views import reshape, select

_refusal = ContextVar("refusal", default="")


@dataclass(frozen=True)
class Draw(Op):
    """A key that no other draw gets. Frontends emit it, and `thread_generator` removes it."""

    def infer(self, node: Node) -> list[Type]:
        return [Type((), "uint64")]


@contextmanager
def refusing_draws(reason: str) -> Iterator[None]:
    token = _refusal.set(reason)
    try:
        yield
    finally:
        _refusal.reset(token)


def random_bits(shape: Shape) -> Value:
    if reason := _refusal.get():
        raise UnsupportedError(reason)
    (key,) = emit(Draw(), [])
    return apply("threefry", key, reshape(arange(product(shape), dtype="uint64"), shape))


def draws(graph: Graph) -> bool:
    return any(isinstance(node.op, Draw) for node in graph.walk())


def thread_generator(program: Program) -> None:
    """Makes the generator a tensor of the state, which each draw moves on.

    All later passes then see plain values, and neither merge draws nor move them out of a loop.
    """
    graph = program.graph
    if not draws(graph):
        return
    state, rest = Value((2,), "int64"), Graph(nodes=graph.nodes)
    graph.nodes = []
    with building(graph):
        seed = select(state, 0, 0)
        count = _thread(rest, seed, select(state, 0, 1))
        graph.nodes += rest.nodes
        graph.outputs.append(stack([seed, count], 0))
    graph.inputs.append(state)
    program.state.append(generator_at(0))
    program.state_names.append(GENERATOR_STATE)


def _thread(graph: Graph, seed: Value, count: Value) -> Value:
    """Gives the number of draws at the end of a graph, from that at its start."""
    nodes, graph.nodes = graph.nodes, []
    with building(graph):
        for node in nodes:
            if isinstance(node.op, Draw):
                with originating(node.origin):
                    key = apply("threefry", cast(seed, "uint64"), cast(count, "uint64"))
                    assert key.node
                    key.node.outputs, node.output.node = node.outputs, key.node
                    count = count + 1
                continue
            if any(map(draws, node.bodies)):
                count = _thread_bodies(node, seed, count)
            append(node)
    return count


def _thread_bodies(node: Node, seed: Value, count: Value) -> Value:
    after = Value(*count.type, node)
    if isinstance(node.op, If):
        for body in node.bodies:
            body.outputs.append(_thread(body, seed, count))
        node.outputs.append(after)
        return after
    assert isinstance(node.op, Loop)
    (body,), place, carried = node.bodies, node.op.carried, Value(*count.type)
    node.op = replace(node.op, carried=place + 1)
    node.inputs.insert(place, count)
    body.inputs.insert(place, carried)
    body.outputs.insert(place, _thread(body, seed, carried))
    node.outputs.insert(place, after)
    return after
