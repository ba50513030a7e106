"""Where what a traced graph computes depends on how its tensors lie in memory."""

import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten
_VIEW_OR_COPY = (aten.reshape, aten.reshape_as, aten.flatten, aten.ravel, aten.contiguous)
_BY_STRIDES = (aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter)
# Their results are contiguous, whatever their operands' strides.
_DENSE = (
    *(aten.contiguous, aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.embedding),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
)


def ambiguous_views(graph: Graph) -> list[Node]:
    """Nodes that give a view or a copy, as strides allow, where a later write tells which."""
    order = {node: place for place, node in enumerate(graph.nodes)}
    if not any(map(_writes, order)):
        return []

    def shows(writing: set[Node], reading: set[Node], since: int) -> bool:
        first = min((order[n] for n in writing if _writes(n) and order[n] > since), default=None)
        return first is not None and any(
            x.op == "placeholder" or any(order[user] > first for user in x.users) for x in reading
        )

    found = []
    for node in filter(lambda n: _packet(n) in _VIEW_OR_COPY, order):
        source, result = _aliases(node.all_input_nodes[0], node), _aliases(node, node)
        if shows(result, source, order[node]) or shows(source, result, order[node]):
            found.append(node)
    return found


def depends_on_strides(graph: Graph, inputs: Collection[str]) -> bool:
    """Whether other strides of the named placeholders could change a result."""
    strided: set[Node] = set()
    for node in graph.nodes:
        inherits = _packet(node) not in _DENSE and not strided.isdisjoint(node.all_input_nodes)
        if node.name in inputs or (inherits and not isinstance(node.meta.get("val"), torch.SymInt)):
            strided.add(node)
    readers = [*ambiguous_views(graph), *(n for n in graph.nodes if _packet(n) in _BY_STRIDES)]
    return any(node.all_input_nodes[0] in strided for node in readers)


def _aliases(start: Node, cut: Node) -> set[Node]:
    """The nodes that share memory with `start`, but not by way of `cut` and its operand."""
    found, pending = {start}, [start]
    while pending:
        node = pending.pop()
        near = [user for user in node.users if user is not cut and _source(user) is node]
        near += [source] if node is not cut and (source := _source(node)) else []
        pending += set(near) - found
        found.update(near)
    return found


def _source(node: Node) -> Node | None:
    """The operand whose memory the node's result may have."""
    if node.target is operator.getitem:
        (whole, *_) = node.all_input_nodes
        return whole if _source(whole) else None
    returns = node.target._schema.returns if isinstance(node.target, torch._ops.OpOverload) else []
    return node.all_input_nodes[0] if returns and returns[0].alias_info else None


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _packet(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)
