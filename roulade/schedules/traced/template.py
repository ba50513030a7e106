"""The template whose loops are a trace's: TVM's instructions, replayed on the task's blocks."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from typing import Any

import numpy as np
from tvm import s_tir

from ...ir import sizes as sz
from ..template import Knobs, Template
from .blocks import module_of
from .nests import Loop, Update, nest_of
from .stages import Declined, Stages
from .steps import StepBuilder
from .writing import Writer

# What the rules and postprocessors use. Any other instruction could give blocks a new meaning.
_INSTRUCTIONS = {
    *("GetSBlock", "GetChildBlocks", "GetLoops", "GetProducers", "GetConsumers"),
    *("SamplePerfectTile", "SampleComputeLocation", "Annotate", "Unannotate", "EnterPostproc"),
    *("Split", "Fuse", "Reorder", "Parallel", "Vectorize"),
    *("ComputeAt", "ReverseComputeAt", "CacheWrite", "RFactor", "DecomposeReduction"),
}


class Trace(dict[str, int]):
    """A schedule from MetaSchedule. As knobs, it is its threads and a digest of its `json`."""

    def __init__(self, instructions: Any, threads: int) -> None:
        text = json.dumps(instructions, default=lambda number: number.value)  # TVM's `IntImm`.
        self.json, digest = json.loads(text), hashlib.sha256(text.encode()).hexdigest()
        super().__init__(threads=threads, trace=int(digest[:12], 16))


class Traced(Template):
    """Where a symbolic extent is not one that the trace holds for, the `fallback` runs."""

    def __init__(self, fallback: Template) -> None:
        super().__init__(fallback.task, fallback.target)
        self.fallback = fallback
        self._nests: dict[int, Loop | Declined] = {}

    @cached_property
    def stages(self) -> Stages:
        return Stages(self.task, self.target)

    @cached_property
    def module(self) -> Any:
        """The task as TensorIR."""
        with declining():
            return module_of(self.stages)

    def nest(self, trace: Knobs, schedule: Any = None) -> Loop:
        """`schedule` saves replaying the trace, if that has been done."""
        assert isinstance(trace, Trace)
        if trace["trace"] not in self._nests:
            try:
                with declining():
                    module = (schedule or self.replay(trace)).mod
                    self._nests[trace["trace"]] = nest_of(self.stages, module)
            except Declined as declined:
                self._nests[trace["trace"]] = Declined(str(declined))
        if isinstance(nest := self._nests[trace["trace"]], Declined):
            raise nest
        return nest

    def replay(self, trace: Knobs) -> Any:
        """TVM's `Schedule`, once it has followed the trace."""
        assert isinstance(trace, Trace)
        with declining():
            if foreign := {instruction[0] for instruction in trace.json[0]} - _INSTRUCTIONS:
                raise Declined(f"it has the instruction {min(foreign)}")
            schedule = s_tir.Schedule(self.module, seed=1, error_render_level="none")
            s_tir.Trace.apply_json_to_schedule(trace.json, schedule)
        return schedule

    def valid(self, knobs: Knobs) -> bool:
        try:
            return isinstance(knobs, Trace) and knobs["threads"] > 0 and bool(self.nest(knobs))
        except Declined:
            return False

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        """Panels as wide as the tile of registers. The first number sets it apart from others."""
        if (weight := self.stages.weight) is None:
            return -1, 1, 1
        columns = weight.axes[-1]
        steps = self.nest(knobs).steps()
        loops, step = next(x for x in steps if isinstance(x[1], Update))
        is_tile = sz.stride(step.indices[columns], loops[-1].symbol) == 1
        is_tile = is_tile and columns.stated % loops[-1].extent == 0
        return -1, columns.stated, loops[-1].extent if is_tile else columns.stated

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        (_, columns, panel), matrix = self.layout(knobs), weight.reshape(-1, weight.shape[-1])
        for start in range(0, columns, panel):
            part = matrix[:, start : start + panel]
            yield np.pad(part, [(0, 0), (0, panel - part.shape[1])])

    def build(self, knobs: Knobs, name: str) -> Any:
        threads = min(knobs["threads"], self.target.threads)
        code = StepBuilder(self.stages, self.target, self.layout(knobs)[-1])
        gaps = [
            gap for n, typical in self.stages.pinned.items() for gap in (n - typical, typical - n)
        ]
        code.if_at_most(
            0,
            reduce(sz.minimum, [0, *gaps]),
            lambda: Writer(code, threads).run(self.nest(knobs)),
            lambda: self.fallback.write(code, self.fallback.default()),
        )
        return code.finish(name)


@contextmanager
def declining() -> Iterator[None]:
    """TVM refuses with exceptions of many types."""
    try:
        yield
    except Declined:
        raise
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise Declined(f"{type(error).__name__}: {last_line[:200]}") from error
