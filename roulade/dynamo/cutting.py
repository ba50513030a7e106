"""Divides a graph into runs of nodes to compile, and the nodes between them that PyTorch runs.

A library gives new tensors and changes none of its arguments. So PyTorch also keeps each write to a
tensor that a run did not make, and each view that is seen beside its base after the run.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from .propagation import FakeTensorPropagation, tensors_in


def calls_in(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call")]


def runs_of(propagation: FakeTensorPropagation, refused: Collection[Node]) -> list[list[Node]]:
    calls = calls_in(propagation.module)
    eager = {node for node in calls if node in refused or _is_effect(node, propagation)}
    while True:
        runs = [list(run) for is_eager, run in groupby(calls, eager.__contains__) if not is_eager]
        unfit = {node for run in runs for node in _unfit(run, propagation)}
        if not unfit:
            return [run for run in runs if results_of(run) and _reads_tensors(run, propagation)]
        eager |= unfit


def operands_of(run: Sequence[Node]) -> list[Node]:
    inside = set(run)
    read = dict.fromkeys(x for node in run for x in node.all_input_nodes)
    return [x for x in read if x not in inside and x.op != "get_attr"]


def results_of(run: Sequence[Node]) -> list[Node]:
    inside = set(run)
    return [node for node in run if not inside.issuperset(node.users)]


def extract(module: GraphModule, run: Sequence[Node], results: Sequence[Node]) -> GraphModule:
    """The run as a function of its operands."""
    graph = Graph()
    copies = {x: graph.placeholder(x.name) for x in operands_of(run)}
    for x, copy in copies.items():
        copy.meta = x.meta
    for node in run:
        copies[node] = graph.node_copy(node, lambda x: copies.get(x) or graph.node_copy(x))
    graph.output(tuple(copies[node] for node in results))
    return GraphModule(module, graph)


def replace(
    module: GraphModule, runs: Sequence[list[Node]], function_for: Callable[[list[Node]], Any]
) -> GraphModule:
    """The graph, with a call of a function in place of each run."""
    graph, copies = Graph(), dict[Node, Node]()
    by_last, inside = {run[-1]: run for run in runs}, {node for run in runs for node in run}
    for node in module.graph.nodes:
        if run := by_last.get(node):
            call = graph.call_function(function_for(run), tuple(map(copies.get, operands_of(run))))
            for place, result in enumerate(results_of(run)):
                copies[result] = graph.call_function(operator.getitem, (call, place))
        elif node not in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return GraphModule(module, graph)


def _is_effect(node: Node, propagation: FakeTensorPropagation) -> bool:
    """Whether it runs for the sake of something that a graph does not show, such as a mode."""
    leaves = tree_leaves(propagation.env[node])
    is_number = any(isinstance(x, int | float) or hasattr(x, "node") for x in leaves)
    has_value = tensors_in(leaves) or (is_number and node.all_input_nodes)
    return not has_value and not propagation.writes.get(node)


def _reads_tensors(run: list[Node], propagation: FakeTensorPropagation) -> bool:
    """One that only fills a tensor for PyTorch, such as a first state, is not worth a library."""
    return any(propagation.storages(x) for x in operands_of(run))


def _unfit(run: list[Node], propagation: FakeTensorPropagation) -> Iterator[Node]:
    operands, values = operands_of(run), propagation.env
    outside = {storage for x in operands for storage in propagation.storages(x)}
    nests = {x for x in operands if not isinstance(values[x], Tensor) and tensors_in(values[x])}
    for node in run:
        if outside & propagation.writes.get(node, set()) or nests.intersection(
            node.all_input_nodes
        ):
            yield node
    for node in results_of(run):
        if not isinstance(values[node], Tensor) or outside.intersection(propagation.storages(node)):
            yield node
        outside.update(propagation.storages(node))
