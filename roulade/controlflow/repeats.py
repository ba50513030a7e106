"""Finds the steps that a Python loop left behind in a graph.

Nodes are put in the order in which they were built, and labelled by what they do. A stretch of
labels that repeats is a candidate. It is a run of steps only if every step is wired like the next:
each operand comes from the same place in its own step, from the same place in the step before, or
from outside.

Nodes that folded to constants take part, which is what makes a first step on a state of zeros look
like the others.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ..ir import Graph, Index, Node, Shape, Value
from ..ir.indexing import any_index
from ..ops.contraction import Contract
from ..ops.primitive import Kind, Primitive, identity_of
from ..ops.views import View

MIN_TRIPS = 4
_MULTIPLES = 4  # A step may be up to so many times as long as the period of its labels.


class Viewed(NamedTuple):
    """A view of `base`, which is no view itself, not even a folded one."""

    base: Value
    shape: Shape
    source: Index


@dataclass(frozen=True)
class Link:
    """An operand that shows the result of the node at `place` in some step."""

    place: int
    source: Index


class SameStep(Link):
    pass


class StepBefore(Link):
    pass


@dataclass
class Run:
    steps: list[list[Node]]
    links: list[list[Link | None]]  # For each operand of each node of a step. None is from outside.

    @property
    def nodes(self) -> list[Node]:
        return [node for step in self.steps for node in step]


def definition(x: Value) -> Node | None:
    return x.node or x.recipe


def viewed(x: Value) -> Viewed:
    shape, source = x.shape, any_index(x.shape)
    while (node := definition(x)) and isinstance(node.op, View):
        x, source = node.inputs[0], node.op.at(source)
    return Viewed(x, shape, source)


def find_runs(graph: Graph, notes: list[str]) -> list[Run]:
    """Runs that do not overlap, in order. `notes` is told why other repeats are none."""
    nodes = _computing_nodes(graph)
    labels = [_label(node) for node in nodes]
    counts = Counter(labels)
    numbers = {label: k for k, label in enumerate(counts)}
    nodes = [node for node, label in zip(nodes, labels, strict=True) if counts[label] >= MIN_TRIPS]
    sequence = [numbers[label] for label in labels if counts[label] >= MIN_TRIPS]
    wiring, taken, runs = _Wiring(nodes), bytearray(len(nodes)), list[Run]()
    failed = []
    for start, stop, period in sorted(_repeats(sequence), key=lambda r: (r[0] - r[1], r[2])):
        for low, high in _free_ranges(taken, start, stop, MIN_TRIPS * period):
            found = wiring.runs(low, high, period)
            for run in found:
                first, count = wiring.place[run.steps[0][0]], len(run.nodes)
                taken[first : first + count] = b"\1" * count
            if not found and any(map(is_heavy, nodes[low : low + period])):
                failed.append((low, high, period))
            runs += found
    for low, high, period in failed:
        if not any(taken[low:high]):
            taken[low:high] = b"\1" * (high - low)
            reason = "they are not wired alike, or read further back than the step before"
            notes.append(note((high - low) // period, nodes[low], reason))
    return sorted(runs, key=lambda run: run.steps[0][0].serial)


def note(steps: int, first: Node, reason: str) -> str:
    where = f" from {first.origin}" if first.origin else ""
    return f"{steps} similar steps{where} were left unrolled: {reason}"


def _computing_nodes(graph: Graph) -> list[Node]:
    found: dict[Node, None] = dict.fromkeys(graph.nodes)
    pending = [x for node in graph.nodes for x in node.inputs]
    while pending:
        recipe = pending.pop().recipe
        if recipe and recipe not in found:
            found[recipe] = None
            pending += recipe.inputs
    computing = (n for n in found if isinstance(n.op, Primitive) and not isinstance(n.op, View))
    return sorted(computing, key=lambda node: node.serial)


def _label(node: Node) -> Hashable:
    """A matmul's weight is part of its label: a loop has one weight, which is packed."""
    weight = node.inputs[1].data if isinstance(node.op, Contract) else None
    types = tuple(x.type for x in node.inputs)
    return node.op, types, None if weight is None else identity_of(weight)


def _repeats(sequence: list[int]) -> Iterator[tuple[int, int, int]]:
    """Longest ranges with a period, taken from the distances between a label's appearances."""
    seen, reached = defaultdict[int, list[int]](list), dict[int, int]()
    for here, label in enumerate(sequence):
        for earlier in seen[label][-_MULTIPLES:]:
            period, start, stop = here - earlier, earlier, here
            if here < reached.get(period, 0):
                continue
            while start > 0 and sequence[start - 1] == sequence[start - 1 + period]:
                start -= 1
            while stop < len(sequence) and sequence[stop] == sequence[stop - period]:
                stop += 1
            reached[period] = stop
            if stop - start >= MIN_TRIPS * period:
                yield start, stop, period
        seen[label].append(here)


def _free_ranges(taken: bytearray, start: int, stop: int, least: int) -> list[tuple[int, int]]:
    ranges = []
    for used, group in groupby(taken[start:stop]):
        count = len(list(group))
        if not used and count >= least:
            ranges.append((start, start + count))
        start += count
    return ranges


class _Wiring:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.place = {node: k for k, node in enumerate(nodes)}
        self._reads: dict[Node, list[tuple[int | None, Index]]] = {}

    def runs(self, low: int, high: int, period: int) -> list[Run]:
        """The steps begin at the range's start or end at its end, whichever carries less."""
        starts = dict.fromkeys((low + (high - low) % period, low))
        choices = (list(self._runs_from(start, high, period)) for start in starts)
        return min(
            choices, key=lambda runs: (-sum(len(r.steps) for r in runs), sum(map(_carried, runs)))
        )

    def _runs_from(self, start: int, stop: int, period: int) -> Iterator[Run]:
        starts, free = range(start, stop - period + 1, period), start
        for links, group in groupby(starts, lambda first: self._links(first, period)):
            firsts = list(group)
            # A run's first step takes from outside what the others take from the step before.
            before = firsts[0] - period
            if before >= free and _local(self._links(before, period)) == _local(links):
                firsts.insert(0, before)
            if len(firsts) >= MIN_TRIPS and not self._reads_far_back(firsts, period):
                free = firsts[-1] + period
                yield Run([self.nodes[first : first + period] for first in firsts], links)

    def _reads_far_back(self, firsts: list[int], period: int) -> bool:
        return any(
            at is not None
            and firsts[0] <= at < first - period
            and self.nodes[at].output.data is None
            for first in firsts
            for node in self.nodes[first : first + period]
            for at, _ in self._read(node)
        )

    def _links(self, first: int, period: int) -> list[list[Link | None]]:
        def link(at: int | None, source: Index) -> Link | None:
            if at is None or at < first - period:
                return None
            return (
                SameStep(at - first, source)
                if at >= first
                else StepBefore(at - first + period, source)
            )

        return [
            [link(*read) for read in self._read(node)]
            for node in self.nodes[first : first + period]
        ]

    def _read(self, node: Node) -> list[tuple[int | None, Index]]:
        if node not in self._reads:
            operands = ((definition(x.base), x.source) for x in map(viewed, node.inputs))
            self._reads[node] = [
                (self.place.get(by) if by else None, source) for by, source in operands
            ]
        return self._reads[node]


def _local(links: list[list[Link | None]]) -> list[Link | None]:
    return [link if isinstance(link, SameStep) else None for some in links for link in some]


def _carried(run: Run) -> int:
    return len({link.place for some in run.links for link in some if isinstance(link, StepBefore)})


def is_heavy(node: Node) -> bool:
    return isinstance(node.op, Primitive) and node.op.kind in (Kind.MATMUL, Kind.REDUCE)
