"""Finds the loops that can run at the same time, and makes one task of each group of them.

Two loops can if neither needs the other, as the directions of a layer. They also can if the later
one needs only rows of the earlier one, in the order of their making, as stacked layers do. The
kernels between them then work on a block of rows at a time.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from ..ir import Graph, Loop, Node, Size, Symbol, Value
from ..ir.control import size_symbols
from ..ir.sizes import substitute, symbols
from ..ops.primitive import Kind
from ..ops.updates import Update
from .blocks import Block, block_of
from .forms import digest_of
from .kernels import Alias, Kernel, Task

_LOOP_LIMIT = 32  # In one group. The runtime has a bit for each, and one for its kernels.
_BODY_LIMIT = 100  # Nodes, which become one C function.


class Sweep(NamedTuple):
    """The order in which rows are made or needed."""

    trips: Size
    reverse: bool


class Stage(NamedTuple):
    """A loop, and the kernels that compute its scan inputs and no earlier loop's."""

    kernels: list[Node]
    loop: Node


@dataclass(eq=False, repr=False)
class LoopGroup(Task):
    """Its graph's nodes are the program's own, and follow each other there."""

    stages: list[Stage] = field(default_factory=list)

    @cached_property
    def key(self) -> str:
        places = {x: k for k, node in enumerate(self.graph.nodes) for x in node.outputs}
        form = [
            [places.get(x) for x in node.inputs] + [op.task.key for op in kernels_in([node])]
            for node in self.graph.nodes
        ]
        sweeps = [sweep_of(stage.loop) for stage in self.stages]
        trips = [(n if isinstance(n, int) else None, reverse) for n, reverse in sweeps]
        return digest_of([form, trips], [])

    @cached_property
    def digest(self) -> str:
        return self.key

    @cached_property
    def shaping_symbols(self) -> list[Symbol]:
        return self.symbols

    @cached_property
    def anchor(self) -> Node:
        return next(kernels_in([self.stages[0].loop])).task.anchor

    @cached_property
    def name(self) -> str:
        trips = max(self.typical(sweep_of(stage.loop).trips) for stage in self.stages)
        return f"loops[{len(self.stages)}x{trips}]"

    @cached_property
    def runs(self) -> Counter[Task]:
        """How often one run of the group calls each kernel."""
        runs = Counter[Task]()
        for node in self.graph.nodes:
            times = self.typical(sweep_of(node).trips) if node.bodies else 1
            for op in kernels_in([node]):
                runs[op.task] += max(times, 0)
        return runs

    @property
    def flops(self) -> int:
        return sum(task.flops * times for task, times in self.runs.items())

    @cached_property
    def blocks(self) -> dict[Node, Block]:
        sweeps = ((node, sweep_of(loop)) for kernels, loop in self.stages for node in kernels)
        return {node: block for node, sweep in sweeps if (block := block_of(node, sweep.trips))}


def groups_of(tasks: Iterable[Task]) -> list[LoopGroup]:
    groups = dict.fromkeys(group for task in tasks for group in task.groups)
    return [group for group in groups if isinstance(group, LoopGroup)]


def unaliased(x: Value) -> Value:
    while x.node and isinstance(x.node.op, Alias):
        x = x.node.inputs[0]
    return x


def kernels_in(nodes: list[Node]) -> Iterator[Kernel]:
    return (node.op for node in Graph(nodes=nodes).walk() if isinstance(node.op, Kernel))


def sweep_of(node: Node) -> Sweep:
    assert isinstance(node.op, Loop) and node.op.trips is not None
    return Sweep(node.op.trips, node.op.reverse)


def group_loops(graph: Graph) -> list[LoopGroup]:
    """Reorders the nodes of a partitioned graph, so that those of each group are consecutive."""
    groups = [group for node in graph.nodes for body in node.bodies for group in group_loops(body)]
    nodes, found = list[Node](), list[_Gathering]()
    for movable, stretch in groupby(graph.nodes, _is_movable):
        rest = list(stretch)
        while movable and any(node.bodies for node in rest):
            found.append(gathering := _Gathering(rest))
            before, rest = gathering.others()
            nodes += before + gathering.members
        nodes += rest
    graph.nodes = nodes
    reads = Counter(map(unaliased, _reads(nodes) + graph.outputs)) if found else Counter()
    return groups + [gathering.group(reads) for gathering in found]


def _reads(nodes: Sequence[Node]) -> list[Value]:
    return [x for node in nodes for x in node.reads()]


def _is_movable(node: Node) -> bool:
    """Whether it can neither fail nor overwrite anything, so that any thread may run it."""
    op = node.op
    if isinstance(op, Kernel):
        return not op.task.fallible and not isinstance(op.task.anchor.op, Update)
    if not isinstance(op, Loop):
        return isinstance(op, Alias)
    body = node.bodies[0].nodes
    return (
        not (op.conditional or op.varying or op.trips is None)
        and len(body) <= _BODY_LIMIT
        and all(not inner.bodies and _is_movable(inner) for inner in body)
        and any(kernels_in(body))
        and op.index not in symbols(*_counts(body))  # Else memory is reserved on the way.
    )


def _counts(nodes: list[Node]) -> Iterator[Size]:
    yield from (x.count for node in nodes for x in node.outputs)
    for op in kernels_in(nodes):
        sizes = dict(zip(op.task.symbols, op.arguments, strict=True))
        yield from (substitute(x.count, sizes) for n in op.task.graph.walk() for x in n.outputs)


class _Gathering:
    """The group of the first loop among some movable nodes."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes, self.stages = nodes, list[Stage]()
        # For the results of the group, and all that comes of them: how their rows come, if they do.
        self._sweeps: dict[Value, Sweep | None] = {}
        self._unstaged: list[Node] = []
        for node in nodes:
            self._consider(node)
        self._add_first_kernels()
        own = {node for kernels, loop in self.stages for node in (*kernels, loop)}
        self.members = [node for node in nodes if _maker(node) in own]

    def others(self) -> tuple[list[Node], list[Node]]:
        """The nodes that go before the group, and those that go after it."""
        before, after, members = list[Node](), list[Node](), set(self.members)
        late, last = set(members), self.nodes.index(self.stages[-1].loop)
        for place, node in enumerate(self.nodes):
            if node in members:
                continue
            if place > last or any(x.node in late for x in node.reads()):
                late.add(node)
            (after if node in late else before).append(node)
        return before, after

    def group(self, reads: Counter[Value]) -> LoopGroup:
        """`reads` counts those of the whole graph."""
        graph = Graph(nodes=self.members)
        graph.inputs = [x for x in graph.captures() if x.data is None]
        outside = reads - Counter(map(unaliased, _reads(self.members)))
        graph.outputs = [x for node in self.members for x in node.outputs if x in outside]
        found = (sorted(size_symbols(node), key=str) for node in self.members)
        sizes = list(dict.fromkeys(symbol for some in found for symbol in some))
        return LoopGroup(graph, sizes, Kind.LOOPS, 1, None, stages=self.stages)

    def _consider(self, node: Node) -> None:
        op = node.op
        arriving = {self._sweep(x) for x in node.reads() if unaliased(x) in self._sweeps}
        if isinstance(op, Alias) or not (arriving or isinstance(op, Loop)):
            return
        self._sweeps |= dict.fromkeys(node.outputs)
        sweep = sweep_of(node) if isinstance(op, Loop) else next(iter(arriving))
        if sweep is None or arriving - {sweep} or len(self.stages) == _LOOP_LIMIT:
            return
        whole = _read_whole(node, sweep)
        if whole is None or not self._sweeps.keys().isdisjoint(map(unaliased, whole)):
            return
        if isinstance(op, Loop):
            self._sweeps |= dict.fromkeys(node.outputs[op.carried :], sweep)
            self.stages.append(Stage(self._take_ancestors(node), node))
        else:
            self._sweeps |= dict.fromkeys(node.outputs, sweep)
            self._unstaged.append(node)

    def _sweep(self, x: Value) -> Sweep | None:
        base = unaliased(x)
        return self._sweeps[base] if base.count == x.count else None

    def _take_ancestors(self, loop: Node) -> list[Node]:
        """A kernel that feeds no loop stays out, since it does better with all the threads."""
        taken, needed = list[Node](), set(map(unaliased, loop.inputs))
        for node in self._unstaged[::-1]:
            if not needed.isdisjoint(node.outputs):
                needed.update(map(unaliased, node.inputs))
                self._unstaged.remove(node)
                taken.insert(0, node)
        return taken

    def _add_first_kernels(self) -> None:
        """Those that need no loop, and compute scan inputs for just one."""
        readers: dict[Value, set[Node]] = {}
        for node in self.nodes:
            for x in () if isinstance(node.op, Alias) else node.reads():
                readers.setdefault(unaliased(x), set()).add(node)
        independent = {n for n in self.nodes if self._sweeps.keys().isdisjoint(n.outputs)}
        for kernels, loop in self.stages:
            sweep = sweep_of(loop)
            parts = [x for x in loop.inputs if unaliased(x).count != x.count]
            whole = set(map(unaliased, (_read_whole(loop, sweep) or []) + parts))
            kernels[:0] = (
                node
                for node in dict.fromkeys(unaliased(x).node for x in loop.inputs)
                if node in independent
                and all(readers.get(x, {loop}) == {loop} and x not in whole for x in node.outputs)
                and block_of(node, sweep.trips)
            )


def _read_whole(node: Node, sweep: Sweep) -> list[Value] | None:
    """What it needs all of to work on a block of trips, or None if it cannot do that."""
    if isinstance(node.op, Loop):
        return node.inputs[: node.op.carried] + node.bodies[0].captures()
    block = block_of(node, sweep.trips)
    return block and [node.inputs[x.place] for x in block.operands if not x.by_rows]


def _maker(node: Node) -> Node | None:
    """The node itself, or for an alias the one whose result it shows."""
    return unaliased(node.output).node if isinstance(node.op, Alias) else node
