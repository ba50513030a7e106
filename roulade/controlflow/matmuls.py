"""Rearranges the matmuls in a loop's body, however its cell was written."""

from collections import defaultdict
from collections.abc import Hashable

from .. import ops
from ..ir import Graph, Loop, Node, Value, emit
from ..ir.control import is_fence, loop_parts, size_symbols
from ..ir.indexing import any_index, flatten
from ..ir.rewrite import replay, rewrite
from ..ops.concatenation import Concat
from ..ops.contraction import PART_LIMIT, Contract
from ..ops.primitive import Primitive
from ..ops.speculation import is_speculable
from ..ops.views import base_of, position
from .budget import Budget


def split_matmuls(graph: Graph) -> None:
    """`cat(x, h) @ W` becomes `x @ Wx + h @ Wh`, so that the first term can leave the loop."""
    for loop in _loops(graph):
        carried = set(loop_parts(loop)[0])
        for node in loop.bodies[0].nodes:
            if not carried.isdisjoint(node.reads()):
                carried.update(node.outputs)
        rewrite(loop.bodies[0], lambda node: _split(node, carried))  # noqa: B023


def merge_matmuls(graph: Graph) -> None:
    """Matmuls of one operand with weights of one shape, one for each gate, become one.

    That is for loops. Elsewhere it is done to the same weights, which are then stored once.
    """
    merged: dict[tuple[Value, ...], Value] = {}
    for loop in _loops(graph):
        for inner in _within(loop.bodies[0]):
            _merge_siblings(inner, merged, is_looped=True)
    for outer in _within(graph) if merged else ():
        _merge_siblings(outer, merged, is_looped=False)


def sink_matmuls(graph: Graph) -> None:
    """A matmul that only feeds scan outputs gets a loop of its own, for hoisting to dissolve."""
    rewrite(graph, _sink)


def _sink(node: Node) -> list[Value] | None:
    loop = node.op
    if (
        not isinstance(loop, Loop)
        or loop.trips is None
        or loop.conditional
        or loop.varying
        or not loop.carried
    ):
        return None
    (body,) = node.bodies
    state = set(body.outputs[: loop.carried])
    own_sizes = {loop.index, *(symbol for inner in body.nodes for symbol in inner.op.defines())}
    checked = any(map(is_fence, body.nodes))
    for inner in reversed(body.nodes):
        movable = is_speculable(inner) if checked else isinstance(inner.op, Primitive)
        if not (movable and own_sizes.isdisjoint(size_symbols(inner))):
            state.update(inner.outputs, inner.reads())
        elif inner.output in state:
            state.update(inner.inputs)
    late: dict[Value, Node] = {}
    for inner in body.nodes:
        follows = _by_matrix(inner) or any(x in late for x in inner.inputs)
        if follows and isinstance(inner.op, Primitive) and inner.output not in state:
            late[inner.output] = inner
    own = {*body.inputs, *(x for inner in body.nodes for x in inner.outputs)} - late.keys()
    handed = list(dict.fromkeys(x for inner in late.values() for x in inner.inputs if x in own))
    if not late or not all(map(Budget(node, loop).allows, handed)):
        return None
    body.nodes = [inner for inner in body.nodes if not any(x in late for x in inner.outputs)]
    rows = body.outputs[loop.carried :]
    early = [x for x in rows if x not in late]
    body.outputs[loop.carried :] = early + handed
    results = emit(loop, node.inputs, [body])
    scan_outputs = dict(zip(early + handed, results[loop.carried :], strict=True))

    def step(_: list[Value], scanned: list[Value]) -> tuple[list[Value], list[Value]]:
        values = dict(zip(handed, scanned, strict=True))
        replay(late.values(), values)
        return [], [values[x] for x in rows if x in late]

    _, sunk = ops.scan(step, [], [scan_outputs[x] for x in handed], loop.trips)
    scan_outputs.update(zip((x for x in rows if x in late), sunk, strict=True))
    return results[: loop.carried] + [scan_outputs[x] for x in rows]


def _loops(graph: Graph) -> list[Node]:
    return [node for node in graph.walk() if isinstance(node.op, Loop)]


def _within(graph: Graph) -> list[Graph]:
    """A graph, and the sides of its branches."""
    sides = (x for node in graph.nodes if not isinstance(node.op, Loop) for x in node.bodies)
    return [graph, *(inner for side in sides for inner in _within(side))]


def _by_matrix(node: Node) -> bool:
    if not isinstance(node.op, Contract) or node.op.batch:
        return False
    return node.inputs[1].data is not None and node.inputs[1].rank == 2


def _split(node: Node, carried: set[Value]) -> list[Value] | None:
    if not _by_matrix(node) or type(node.op) is not Contract:
        return None
    (a, weight), joined = node.inputs, base_of(node.inputs[0])
    index = any_index(a.shape)
    if joined.node is None or joined.op != Concat(joined.rank - 1) or joined.count != a.count:
        return None
    if joined.shape[-1] != a.shape[-1] or position(a, index) != flatten(index, a.shape):
        return None
    parts = joined.node.inputs
    rows = ops.split(weight, 0, [x.shape[-1] for x in parts])
    sides = [[k for k, x in enumerate(parts) if (x in carried) == side] for side in (False, True)]
    if not all(sides):
        return None
    outside, inside = (
        ops.matmul(ops.concat([parts[k] for k in side], -1), ops.concat([rows[k] for k in side], 0))
        for side in sides
    )
    result = ops.reshape(outside + inside, node.output.shape)
    carried.add(result)
    return [result]


def _merge_siblings(body: Graph, merged: dict[tuple[Value, ...], Value], is_looped: bool) -> None:
    """`merged` has the weights that are side by side already."""
    families = defaultdict[Hashable, list[Node]](list)
    for node in filter(_by_matrix, body.nodes):
        families[node.op, node.inputs[0], node.inputs[1].shape].append(node)
    siblings: dict[Node, tuple[list[Node], Value]] = {}
    for family in (x for x in families.values() if 1 < len(x) <= PART_LIMIT):
        weights = tuple(node.inputs[1] for node in family)
        if is_looped and weights not in merged:
            merged[weights] = ops.concat(weights, 1)
        siblings |= dict.fromkeys(family, (family, merged[weights])) if weights in merged else {}
    results: dict[Node, Value] = {}

    def rule(node: Node) -> list[Value] | None:
        if node in siblings and node not in results:
            family, weight = siblings[node]
            (whole,) = emit(node.op, [node.inputs[0], weight])
            results.update(zip(family, ops.split(whole, -1, len(family)), strict=True))
        return [results[node]] if node in results else None

    rewrite(body, rule)
