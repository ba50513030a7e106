"""How fast the machine can compute and read, and so how fast a task could be at best."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..codegen import Builder, Target
from ..codegen.grid import GridBuilder
from ..codegen.statements import Variable
from ..errors import RouladeError
from ..ir import Graph, Symbol, Value
from ..partition import Task
from ..schedules import Template
from .bench import Bench
from .candidates import KERNEL, Candidate
from .measuring import sample
from .operands import OperandFile
from .workers import Failure

_CHAINS = 12  # Independent sums: enough to fill the pipelines, and few enough for 16 registers.
_STEPS = 20_000
_SMALLEST = 1 << 12
_LARGEST = 1 << 26  # Bytes: more than a core's share of any cache.


def constant_bytes(task: Task) -> int:
    return sum(task.typical(task.graph.inputs[place].nbytes) for place in task.constants)


def footprint(task: Task, tasks: Sequence[Task]) -> int:
    """The bytes read from one run of a task to the next: none in a loop, else all the model's."""
    if task.looped:
        return 0
    weights = sum(constant_bytes(other) * (1 if other.looped else other.weight) for other in tasks)
    return min(weights, _LARGEST)


def require_device(bench: Bench) -> None:
    """Runs an empty kernel, so that a missing GPU is one error and not a failure of each task."""
    code = GridBuilder(Graph([], [], [Value((1,), "int32")]), [])
    code.launch(1, 1)
    built = bench.build(
        [lambda: (code.finish(KERNEL), Candidate({}, [OperandFile("o", 4)], [], 1))]
    )
    (result,) = bench.run(lambda worker, probe: sample(worker, probe, 10), built)
    if isinstance(result, Failure):
        raise RouladeError(f"cannot tune for {bench.target.device}: {result}")


class Limits:
    """Measured by two probes, built and run as candidates are. Zero stands for unknown."""

    def __init__(self, bench: Bench) -> None:
        self._bench, target = bench, bench.target
        self._step = _CHAINS * target.lanes("float32") * target.threads  # Elements.
        computing, self._reading = bench.build([partial(_probe, target, r) for r in (False, True)])
        self.flops = self._rate(computing, _STEPS, 2 * self._step)
        self._bandwidths: dict[tuple[int, bool], float] = {}

    def floor(self, template: Template, footprint: int) -> float:
        """The seconds of one run at the limit of arithmetic or of reading, whichever is longer."""
        task = template.task
        cold = constant_bytes(task) if footprint > task.nbytes else 0
        reads = (task.nbytes - cold, task.nbytes), (cold, footprint)
        rates = ((n, self.bandwidth(within, task.looped)) for n, within in reads if n)
        reading = sum(n / rate for n, rate in rates if rate)
        width = max(1, np.dtype(task.anchor.output.dtype).itemsize // 4)
        flops = task.flops * width / template.saving
        return max(reading, flops / self.flops if self.flops else 0.0)

    def bandwidth(self, nbytes: int, looped: bool = False) -> float:
        """Bytes a second, when so many are read over and over. Rounding errs towards more.

        In a loop every other pass goes backwards, as a kernel's does, and starts in the cache.
        """
        nbytes = 1 << min(max(nbytes, _SMALLEST), _LARGEST).bit_length() - 1
        if (nbytes, looped) not in self._bandwidths:
            probe, steps = self._reading, max(1, nbytes // (4 * self._step))
            if isinstance(probe, Candidate):
                table = OperandFile("c", 4 * self._step * steps)
                probe = replace(probe, operands=[table, probe.operands[1]], looped=looped)
            self._bandwidths[nbytes, looped] = self._rate(probe, steps, 4 * self._step)
        return self._bandwidths[nbytes, looped]

    def _rate(self, probe: object, steps: int, per_step: int) -> float:
        if not isinstance(probe, Candidate) or not self._bench.budget.left:
            return 0.0
        sized = replace(probe, sizes=[steps])
        (result,) = self._bench.run(lambda worker, c: sample(worker, c, 10), [sized])
        return steps * per_step / min(result[0]) if isinstance(result, tuple) else 0.0


def _probe(target: Target, reads: bool) -> tuple[Any, Candidate]:
    """A kernel whose threads multiply and add in registers, or each sum a part of a table."""
    lanes, steps = target.lanes("float32"), Symbol("steps", 1)
    width = _CHAINS * lanes
    table, sums = (Value((target.threads * width,), "float32") for _ in range(2))
    code = Builder(Graph([table], [], [sums]), [steps])
    with code.loop(target.threads, parallel=True) as thread:
        totals = [Variable(code, "float32", lanes) for _ in range(_CHAINS)]

        def vector(first: Any) -> Any:
            with code.vector(lanes) as (_, lane):
                return code.keep(code.load(code.memory[table], first + lane))

        factor = vector(0)
        for k, total in enumerate(totals):
            total.set(vector(k * lanes))
        backwards = code.name(code.trip % 2, 0, 1)
        with code.loop(steps.size) as i:
            step = code.name(i + backwards * (steps.size - 1 - 2 * i), 0, steps.size - 1)
            for k, total in enumerate(totals):
                first = (thread * steps.size + step) * width + k * lanes
                total.set(total.get() + vector(first) if reads else total.get().fma(factor, factor))
        with code.vector(lanes) as (_, lane):
            for k, total in enumerate(totals):
                code.store(code.memory[sums], thread * width + k * lanes + lane, total.get())
    operands = [OperandFile(kind, 4 * target.threads * width) for kind in "co"]
    return code.finish(KERNEL), Candidate({}, operands, [1], target.threads)
