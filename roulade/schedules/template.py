"""What every template of loops offers."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ..codegen import Builder, Target
from ..ir import Size
from ..ir.sizes import product
from ..ops.contraction import Contract
from ..partition import Task

Knobs: TypeAlias = dict[str, int]

# A rough core, to choose defaults by. Handing out slices costs under a microsecond, but their
# results then have to cross between caches.
_FLOPS_PER_LANE = 4e9
_BYTES_PER_SECOND = 4e10
_WORTH_THREADS = 3e-6


class Template:
    def __init__(self, task: Task, target: Target) -> None:
        self.task, self.target = task, target

    def space(self) -> dict[str, list[int]]:
        """The values that each knob may take. Not every combination is `valid`."""
        return self._space

    def default(self) -> Knobs:
        return dict(self._default)

    @cached_property
    def _space(self) -> dict[str, list[int]]:
        return self.choices()

    @cached_property
    def _default(self) -> Knobs:
        return self.guess()

    def choices(self) -> dict[str, list[int]]:
        threads = self.target.threads
        return {"threads": sorted({1, threads, *(threads >> k for k in (1, 2) if threads >> k)})}

    def guess(self) -> Knobs:
        compute = self.task.flops / (_FLOPS_PER_LANE * self.target.lanes("float32"))
        seconds = max(compute, self.task.nbytes / _BYTES_PER_SECOND)
        useful = max(1, int(2 * seconds / _WORTH_THREADS))
        return {"threads": max(n for n in self.space()["threads"] if n <= useful)}

    def valid(self, knobs: Knobs) -> bool:
        space = self.space()
        return knobs.keys() == space.keys() and all(knobs[name] in space[name] for name in space)

    def unused(self, knobs: Knobs) -> tuple[str, ...]:
        """The knobs that make no difference, given the others."""
        return ()

    def seeds(self) -> list[Knobs]:
        """Good schedules of other kinds than the default, which no short move would reach."""
        return []

    def features(self, knobs: Knobs) -> dict[str, float]:
        """What a cost model should know about a schedule beyond its knobs."""
        return {"flops": self.task.flops, "bytes": self.task.nbytes}

    @property
    def saving(self) -> float:
        """How many times faster than plain multiply-adds the arithmetic of some schedule can be."""
        return 1

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        """Schedules with equal layouts pack a weight in the same way."""
        return ()

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        """The task's packed input as the kernel reads it, in consecutive chunks."""
        yield weight

    def packed_position(self, knobs: Knobs, k: Size, column: Size) -> Size | None:
        """Where `pack` puts an element of a weight that is one matrix, if a formula says so."""
        return None

    def build(self, knobs: Knobs, name: str) -> Any:
        """The kernel, as a TIR function."""
        code = Builder(self.task.graph, self.task.symbols)
        code.has_float16 = self.target.architecture != "wasm32"
        self.write(code, knobs)
        return code.finish(name)

    def write(self, code: Builder, knobs: Knobs) -> None:
        raise NotImplementedError


class MatmulTemplate(Template):
    """`batch` matmuls of [m, k] by [k, parts * columns]. The first three may have several axes."""

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self.node = task.anchor
        assert isinstance(self.node.op, Contract)
        self.batch_shape, self.row_shape, self.k_shape, n = self.node.op.extents(self.node)
        self.batch, self.m, self.k = map(product, (self.batch_shape, self.row_shape, self.k_shape))
        self.columns = n // task.parts
        self.dtype = self.node.output.dtype
