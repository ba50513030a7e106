"""The template for a group of loops: which cores run which loop, and how many steps at a time.

A strand is a loop, or some kernels, or both. It runs in blocks of `steps` trips, and may start on a
block once the strands that it reads have finished theirs. So directions run side by side, and
stacked layers as a wavefront. The `threads` form `teams`, each of which runs one block at a time.

With `steps` 0 there are no strands: the loops take turns, and each kernel has all the threads.
"""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from itertools import product
from typing import NamedTuple

from ...codegen import Target
from ...ir import Node
from ...partition import Kernel, LoopGroup, Task
from ...partition.loop_groups import Sweep, kernels_in, sweep_of, unaliased
from ..template import Knobs, Template


class Hoisting(IntEnum):
    """When the kernels run that compute a loop's scan inputs."""

    FIRST = 0  # Before all loops, for all trips, if they need no loop. Else as in the next.
    WITH_LOOP = 1  # Before each block of the loop, into memory for one block.
    AHEAD = 2  # As a strand of their own.


class Strand(NamedTuple):
    nodes: list[Node]
    sweep: Sweep
    after: list[int]  # The earlier strands that it reads.


IN_TURNS: Knobs = {"threads": 1, "teams": 1, "steps": 0, "hoisting": Hoisting.FIRST.value}
_STEPS = [0, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
_SURE_GAIN = 1.12  # What the model must promise for the default to have strands.
_SURE_GAIN_ALONE = 1.25  # For one loop, whose steps may then wait for rows from another core.
_DOUBT = 1.6  # By how much it may be wrong. Tuning tries no teams that it finds slower still.

# A rough core. Bytes a second come from its own cache, or from further away.
_FLOPS_PER_LANE, _NEAR, _FAR = 5e9, 6e10, 2e10
_CACHE_BYTES_PER_LANE = 48 << 10  # Cores with wider vectors have larger caches.
_STEP = 1e-7  # Seconds for which a step waits on its own arithmetic.
_HOST = 1e-8  # Seconds for a trip of a loop that is not one function.
_SHARING = 1.2e-6  # Seconds to share a kernel among threads, and collect the results.
_BLOCK = 5e-7  # Seconds to start a block, or a strand.
_TEAMS = 4e-6  # Seconds to start the teams.


class Wavefront(Template):
    def __init__(self, group: LoopGroup, target: Target) -> None:
        super().__init__(group, target)
        self.group = group
        self._teams = {target.threads: target}  # By width.
        self._steps: dict[tuple[Node, int], float] = {}  # A loop's seconds a trip, by team's width.
        self._cache_bytes = _CACHE_BYTES_PER_LANE * max(8, target.lanes("float32"))

    def choices(self) -> dict[str, list[int]]:
        counts = list(range(1, self.target.threads + 1))
        hoisting = [x.value for x in Hoisting]
        return {"threads": counts, "teams": counts, "steps": _STEPS, "hoisting": hoisting}

    def valid(self, knobs: Knobs) -> bool:
        return super().valid(knobs) and knobs["threads"] % knobs["teams"] == 0

    def guess(self) -> Knobs:
        best = self.ranked[0]
        gain = _SURE_GAIN if len(self.group.stages) > 1 else _SURE_GAIN_ALONE
        return best if self.seconds(best) * gain < self.seconds(IN_TURNS) else IN_TURNS

    def challengers(self, best: Knobs) -> list[Knobs]:
        """What to measure against `best`, with the schedules that differ most in front."""

        def teams(knobs: Knobs) -> tuple[int, int, bool]:
            return knobs["threads"], knobs["teams"], knobs["steps"] > 0

        likely = [x for x in self.ranked if self.seconds(x) < _DOUBT * self.seconds(self.ranked[0])]
        firsts = [next(x for x in likely if teams(x) == kind) for kind in map(teams, likely)]
        hoistings = [x for x in self.ranked if teams(x) == teams(best)]
        lengths = [best | {"steps": int(best["steps"] * scale)} for scale in (4, 0.25, 2, 0.5)]
        lengths = [x for x in lengths if x["steps"] in self._lengths]
        apart = [x for x in firsts if x["teams"] > 1]  # One team does much as loops in turns do.
        found = [self.default(), IN_TURNS, *apart, *lengths[:1], *hoistings, *lengths[1:], *firsts]
        return [x for k, x in enumerate(found) if x != best and x not in found[:k]]

    @cached_property
    def _lengths(self) -> list[int]:
        """Of blocks. All from the longest loop's trips on are the same."""
        longest = max(self._trips(sweep_of(stage.loop)) for stage in self.group.stages)
        return [n for n in _STEPS[1:] if n < 2 * longest]

    @cached_property
    def ranked(self) -> list[Knobs]:
        """Each arrangement at its best number of steps. The model's favourite comes first."""
        best = [
            min((knobs | {"steps": n} for n in self._lengths), key=self.seconds)
            for knobs in (self._arrangements() if self._lengths else ())
        ]
        return sorted([IN_TURNS, *best], key=self.seconds)

    def _arrangements(self) -> Iterator[Knobs]:
        threads = self.target.threads
        distinct = {str(self._places(x)): x for x in reversed(Hoisting)}
        for hoisting in sorted(distinct.values()):
            most = min(threads, len(self.strands(hoisting)))
            for teams in sorted({1, most, *(1 << k for k in range(most.bit_length()))}):
                for width in sorted({1, threads // teams} if teams > 1 else {threads}):
                    yield {"threads": teams * width, "teams": teams, "hoisting": hoisting.value}

    def _places(self, hoisting: int) -> list[list[int]]:
        return [[node.serial for node in strand.nodes] for strand in self.strands(hoisting)]

    def strands(self, hoisting: int) -> list[Strand]:
        """A kernel that is in none runs before them."""
        return self._strands[hoisting]

    @cached_property
    def _strands(self) -> list[list[Strand]]:
        found: list[list[Strand]] = [[] for _ in Hoisting]
        for hoisting, (kernels, loop) in product(Hoisting, self.group.stages):
            strands = found[hoisting]
            places = {node: k for k, strand in enumerate(strands) for node in strand.nodes}
            if hoisting is Hoisting.FIRST:
                kernels = [x for x in kernels if not _sources([x]).isdisjoint(self._members)]
            parts = [kernels, [loop]] if hoisting is Hoisting.AHEAD else [[*kernels, loop]]
            for nodes in filter(None, parts):
                after = sorted({places[x] for x in _sources(nodes) if x in places})
                places |= dict.fromkeys(nodes, len(strands))
                strands.append(Strand(nodes, sweep_of(loop), after))
        return found

    @cached_property
    def _members(self) -> set[Node]:
        return set(self.group.graph.nodes)

    def homes(self, knobs: Knobs) -> list[int]:
        """The team that runs each strand, unless another is idle. The longest are placed first."""
        times = [self._strand_seconds(x, knobs) for x in self.strands(knobs["hoisting"])]
        homes, loads = [0] * len(times), [0.0] * knobs["teams"]
        for k in sorted(range(len(times)), key=lambda k: -times[k]):
            homes[k] = loads.index(min(loads))
            loads[homes[k]] += times[k]
        return homes

    def team(self, knobs: Knobs) -> Target:
        """The machine that a strand's kernels are scheduled for."""
        width = knobs["threads"] // knobs["teams"]
        return self._teams.setdefault(width, replace(self.target, threads=width))

    def seconds(self, knobs: Knobs) -> float:
        """The cost model: the busiest team's time, and the time for which a wavefront fills."""
        strands = self.strands(knobs["hoisting"]) if knobs["steps"] else []
        inside = {node for strand in strands for node in strand.nodes}
        outside = (node for node in self.group.graph.nodes if node not in inside)
        total = sum(self._whole_seconds(node) for node in outside)
        times = [self._strand_seconds(strand, knobs) for strand in strands]
        if knobs["teams"] == 1:
            return total + sum(times)
        blocks = [t / self._blocks(x, knobs) for x, t in zip(strands, times, strict=True)]
        starts: list[float] = []
        for strand in strands:
            starts.append(max((starts[k] + blocks[k] for k in strand.after), default=0.0))
        # A team that runs out of work takes another's strand, but only between two blocks.
        busiest = max(*times, (sum(times) + min(blocks)) / knobs["teams"])
        return total + _TEAMS + busiest + max(starts)

    def _whole_seconds(self, node: Node) -> float:
        if node.bodies:
            return self._trips(sweep_of(node)) * (_HOST + self._step_seconds(node, self.target))
        if not isinstance(node.op, Kernel):
            return 0.0
        return self._kernel_seconds(node.op.task, 1, self.target) + self._spill(node, 1)

    def _strand_seconds(self, strand: Strand, knobs: Knobs) -> float:
        team, blocks = self.team(knobs), self._blocks(strand, knobs)
        total = (1 + blocks) * _BLOCK
        for node in strand.nodes:
            if isinstance(node.op, Kernel):
                total += self._kernel_seconds(node.op.task, blocks, team)
                total += self._spill(node, blocks if strand.nodes[-1].bodies else 1)
            else:
                total += self._trips(strand.sweep) * self._step_seconds(node, team)
        # Weights that do not fit the cache together are fetched again for each block.
        weights = sum(self._weight_bytes[node] for node in strand.nodes) / team.threads
        sharing = -(-len(self.strands(knobs["hoisting"])) // knobs["teams"])
        crowded = weights * (sharing if knobs["teams"] > 1 else 1) > self._cache_bytes
        return total + crowded * blocks * weights / _FAR

    def _step_seconds(self, loop: Node, team: Target) -> float:
        if (loop, team.threads) not in self._steps:
            tasks = [op.task for op in kernels_in([loop])]
            counts = [Template(task, team).guess()["threads"] for task in tasks]
            held = sum(task.nbytes / n for task, n in zip(tasks, counts, strict=True))
            near = min(1.0, self._cache_bytes / max(held, 1))
            self._steps[loop, team.threads] = sum(
                max(self._computing(task), task.nbytes * (near / _NEAR + (1 - near) / _FAR)) / n
                + _STEP
                + _SHARING * (n > 1)
                for task, n in zip(tasks, counts, strict=True)
            )
        return self._steps[loop, team.threads]

    def _kernel_seconds(self, task: Task, blocks: int, team: Target) -> float:
        """For all trips. Each block reads the weights, and waits for them."""
        weights = sum(task.bytes_of(task.graph.inputs[k]) for k in task.constants)
        alone = self._computing(task) + blocks * weights / _NEAR
        return min(alone, alone / team.threads + blocks * _SHARING)

    def _spill(self, node: Node, blocks: int) -> float:
        """What it costs that results have left the cache when they are read."""
        nbytes = sum(self.group.typical(x.nbytes) for x in node.outputs)
        return max(0.0, nbytes - blocks * self._cache_bytes / 4) / _NEAR

    def _computing(self, task: Task) -> float:
        return task.flops / (_FLOPS_PER_LANE * self.target.lanes(task.anchor.output.dtype))

    @cached_property
    def _weight_bytes(self) -> dict[Node, int]:
        return {
            node: sum(
                op.task.bytes_of(op.task.graph.inputs[k])
                for op in kernels_in([node])
                for k in op.task.constants
            )
            for node in self.group.graph.nodes
        }

    def _blocks(self, strand: Strand, knobs: Knobs) -> int:
        return max(1, -(-self._trips(strand.sweep) // knobs["steps"]))

    def _trips(self, sweep: Sweep) -> int:
        return max(0, self.group.typical(sweep.trips))


def _sources(nodes: list[Node]) -> set[Node | None]:
    return {unaliased(x).node for node in nodes for x in node.inputs}
