"""Rolls the steps of an unrolled Python loop up into a `Loop`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from .. import ops
from ..ir import Graph, Index, Node, Size, Value, emit
from ..ir.graph import originating
from ..ir.indexing import any_index, flatten, map_index
from ..ir.rewrite import rewrite
from ..ops.concatenation import Concat
from ..ops.lookups import Scatter
from ..ops.primitive import identity_of
from ..ops.views import View, constant_shift
from ..simplify import remove_dead
from .repeats import Link, Run, SameStep, StepBefore, Viewed, find_runs, is_heavy, note, viewed

# Fewer steps than this with no matmul or reduction do better as one fused kernel.
_LIGHT_TRIPS = 16


def roll(graph: Graph) -> None:
    """Adds to `graph.notes` what it leaves unrolled, and why."""
    notes: list[str] = []
    for inner in graph.with_bodies():
        _roll(inner, notes)
    remove_dead(graph)  # The steps' own nodes.
    graph.notes += dict.fromkeys(notes)


def _roll(graph: Graph, notes: list[str]) -> None:
    runs = [run for run in find_runs(graph, notes) if _worthwhile(run)]
    if not runs:
        return
    readers = defaultdict[Value, set[Node | None]](set)
    for x in graph.outputs:
        readers[viewed(x).base].add(None)
    for node in graph.nodes:
        for x in () if isinstance(node.op, View) else node.reads():
            readers[viewed(x).base].add(node)
    place, ending = {node: k for k, node in enumerate(graph.nodes)}, dict[Node, Run]()
    for run in runs:
        own = [node for node in run.nodes if node in place]
        reason = _gather(graph, run, own, place) if own else None
        if reason and any(map(is_heavy, run.steps[0])):
            notes.append(note(len(run.steps), run.steps[0][0], reason))
        elif own and not reason:
            ending[max(own, key=place.__getitem__)] = run
    replaced: dict[Value, Value] = {}

    def rule(node: Node) -> list[Value] | None:
        if node not in ending:
            return None
        with originating(ending[node].steps[0][0].origin):
            replaced.update(_Roller(ending[node], readers, replaced).results())
        return [replaced.get(node.output, node.output)]

    rewrite(graph, rule, replaced)


def _worthwhile(run: Run) -> bool:
    if all(isinstance(node.op, Concat) for node in run.steps[0]):
        return False
    if any(map(_write_apart, zip(*run.steps, strict=True))):
        return False
    return len(run.steps) >= _LIGHT_TRIPS or any(map(is_heavy, run.steps[0]))


def _write_apart(nodes: Sequence[Node]) -> bool:
    """Whether each step writes into an input of its own, such as a layer's cache.

    A loop would have to stack them all, where now each write may be in place.
    """
    if not isinstance(nodes[0].op, Scatter | Concat):
        return False
    bases = [{viewed(x).base for x in node.inputs} for node in nodes]
    return all(
        any(x.node is None and x.data is None and x.count == node.output.count for x in own - other)
        for node, own, other in zip(nodes[1:], bases[1:], bases, strict=False)
    )


def _gather(graph: Graph, run: Run, own: list[Node], place: dict[Node, int]) -> str | None:
    """Moves what reads the run behind its last node, or says why the run cannot be one node."""
    low, high = min(map(place.__getitem__, own)), max(map(place.__getitem__, own)) + 1
    members = set(run.nodes)
    made = {node.output for node in own}
    before, behind, later = list[Node](), list[Node](), set[Value]()
    for node in graph.nodes[low:high]:
        if node.op.defines():
            return "a size among them depends on data"
        if node not in members and any(x in later or x in made for x in node.reads()):
            behind.append(node)
            later.update(node.outputs)
        else:
            before.append(node)
    if any(viewed(x).base in later for node in own for x in node.inputs):
        return "what lies between them differs from step to step"
    graph.nodes[low:high] = before + behind
    place.update((node, k) for k, node in enumerate(before + behind, low))
    return None


class _Carried(NamedTuple):
    place: int


class _Scanned(NamedTuple):
    place: int


# How the body gets an operand: from one of its nodes, from outside, or as one of its own inputs.
_Source: TypeAlias = SameStep | Value | _Carried | _Scanned


class _Roller:
    def __init__(
        self, run: Run, readers: dict[Value, set[Node | None]], replaced: dict[Value, Value]
    ) -> None:
        self.run, self.replaced, self.trips = run, replaced, len(run.steps)
        self.first: list[Value] = []  # Of the carried values.
        self.following: list[Link] = []  # Where each one's next value comes from.
        self.scan_inputs: list[Value] = []
        self._carried: dict[Hashable, int] = {}
        self.sources = [
            [self._source(k, j, link) for j, link in enumerate(links)]
            for k, links in enumerate(run.links)
        ]
        members = set(run.nodes)
        self.wanted = [
            [
                t
                for t, node in enumerate(nodes)
                if node.output.data is None and not readers[node.output] <= members
            ]
            for nodes in zip(*run.steps, strict=True)
        ]
        self.picked = {
            k: self._carry_result(k)
            for k, wanted in enumerate(self.wanted)
            if wanted == [self.trips - 1]
        }
        self.stacked = [
            k for k, wanted in enumerate(self.wanted) if wanted and k not in self.picked
        ]

    def results(self) -> dict[Value, Value]:
        """Emits the loop. Returns what replaces each value that is read outside the run."""
        steps = self.run.steps
        last, scan_outputs = ops.scan(self._body, self.first, self.scan_inputs, self.trips)
        results = {steps[-1][k].output: last[place] for k, place in self.picked.items()}
        for k, whole in zip(self.stacked, scan_outputs, strict=True):
            results |= {steps[t][k].output: ops.select(whole, 0, t) for t in self.wanted[k]}
        return results

    def _body(self, carried: list[Value], scanned: list[Value]) -> tuple[list[Value], list[Value]]:
        values: list[Value] = []
        for node, sources in zip(self.run.steps[-1], self.sources, strict=True):
            inputs = []
            for x, source in zip(node.inputs, sources, strict=True):
                if isinstance(source, SameStep):
                    inputs.append(_shown(Viewed(values[source.place], x.shape, source.source)))
                elif isinstance(source, Value):
                    inputs.append(source)
                else:
                    own = carried if isinstance(source, _Carried) else scanned
                    inputs.append(ops.reshape(own[source.place], x.shape))
            with originating(node.origin):
                values.append(emit(node.op, inputs)[0])
        following = zip(self.following, self.first, strict=True)
        after = [_shown(Viewed(values[link.place], x.shape, link.source)) for link, x in following]
        return after, [values[k] for k in self.stacked]

    def _source(self, k: int, j: int, link: Link | None) -> _Source:
        if isinstance(link, SameStep):
            return link
        given = [self._current(step[k].inputs[j]) for step in self.run.steps[: 1 if link else None]]
        if link:
            return _Carried(self._carry(link, given[0]))
        same_base = len({_identity(x.base) for x in given}) == 1
        if same_base and len({x.source for x in given}) == 1:
            return _shown(given[0])
        whole = _strided(given) if same_base else None
        self.scan_inputs.append(
            ops.stack([_shown(x) for x in given], 0) if whole is None else whole
        )
        return _Scanned(len(self.scan_inputs) - 1)

    def _carry(self, link: Link, first: Viewed) -> int:
        """A result that is read whole is carried once, whatever the shapes that it is read in."""
        result, value = self.run.steps[0][link.place].output, _shown(first)
        in_order = flatten(link.source, result.shape) == flatten(
            any_index(value.shape), value.shape
        )
        if in_order and value.count == result.count:
            value = ops.reshape(value, result.shape)
            link = StepBefore(link.place, any_index(result.shape))
        start = viewed(value)
        content = (_identity(start.base), start.source) if value.data is None else _identity(value)
        key = link, value.shape, content
        if key not in self._carried:
            self._carried[key] = len(self.first)
            self.first.append(value)
            self.following.append(link)
        return self._carried[key]

    def _carry_result(self, k: int) -> int:
        """Where the last step's result is found among the carried values."""
        result = self.run.steps[0][k].output
        link = StepBefore(k, any_index(result.shape))
        for place, (other, x) in enumerate(zip(self.following, self.first, strict=True)):
            if other == link and x.shape == result.shape:
                return place
        return self._carry(link, viewed(ops.full(result.shape, 0, result.dtype)))

    def _current(self, x: Value) -> Viewed:
        """An operand from outside, which an earlier loop's result may have replaced."""
        old = viewed(x)
        if old.base not in self.replaced:
            return old
        new = viewed(self.replaced[old.base])
        return Viewed(new.base, old.shape, map_index(new.source, new.shape, old.source))


def _identity(x: Value) -> Hashable:
    return x if x.data is None else identity_of(x.data)


def _shown(x: Viewed) -> Value:
    return emit(View(x.shape, x.source), [x.base])[0]


def _strided(given: Sequence[Viewed]) -> Value | None:
    """Views that move evenly through one tensor, as one view with the steps first."""
    base, shape, source = given[0]
    shift = constant_shift(source, given[1].source)

    def at(t: Size, index: Index) -> Index:
        return tuple(i + t * d for i, d in zip(index, shift or (), strict=True))

    if shift is None or any(x.source != at(t, source) for t, x in enumerate(given)):
        return None
    return ops.view(base, (len(given), *shape), lambda t, *i: at(t, map_index(source, shape, i)))
