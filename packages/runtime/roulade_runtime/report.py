"""What a model was compiled into, and where its time goes. Both print as tables."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class TaskReport:
    name: str
    key: str  # The same in every process.
    weight: int  # Runs per inference: call sites times trips.
    flops: int  # Of one run.
    latency: float | None  # Of one run, in seconds, if it has been measured.
    trials: int  # Measured by this call of `compile`.
    source: str  # Of its schedule: "default", "tuned" or "transferred".
    search: str | None = None  # That found it: "template" or "metaschedule". None for a default.


@dataclass(frozen=True)
class KernelReport:
    name: str
    task: str  # The task's key.
    origin: str  # Where in the model it comes from.


@dataclass(frozen=True)
class LoopReport:
    trips: int | str | None  # A number, an expression in symbolic sizes, or None if data decides.
    origin: str


@dataclass(frozen=True)
class GroupReport:
    """Loops that are scheduled as one task. Its kernels are tasks too, and have its latency."""

    name: str
    key: str
    loops: int
    threads: int  # Of all teams.
    teams: int  # Of threads, which run different loops at the same time.
    steps: int  # In a block. With 0 the loops take turns, and each kernel chooses its threads.
    hoisting: str  # When scan inputs are computed: "first", "with_loop" or "ahead".
    trials: int
    source: str  # "default" or "tuned".

    @property
    def schedule(self) -> str:
        if not self.steps:
            return "in turns"
        teams = f"{self.teams} team(s) of {self.threads // self.teams} thread(s)"
        return f"{teams}, blocks of {self.steps} steps, hoisting {self.hoisting}"


@dataclass(frozen=True)
class StateReport:
    name: str  # Its path from the model.
    dtype: str
    shape: tuple[int | None, ...]  # None for an extent that varies from call to call.


@dataclass(frozen=True)
class WeightReport:
    name: str  # In the model. One that is tied, or joined from several, has all their names.
    shape: tuple[int, ...]  # As its kernel reads it.
    storage: str  # A dtype, or words such as "int4 in blocks of 32".
    nbytes: int  # Before a schedule packs it.


def states_of(specs: Iterable[dict[str, Any]]) -> list[StateReport]:
    """From a library's description. Format 1 has no names, and "#" begins an internal one."""
    return [
        StateReport(name, spec["dtype"], tuple(spec["shape"]))
        for place, spec in enumerate(specs)
        if not (name := spec.get("name", f"state_{place}")).startswith("#")
    ]


@dataclass(frozen=True, repr=False)
class Report:
    executor: str
    reason: str  # For that executor.
    tasks: list[TaskReport]
    kernels: list[KernelReport]
    loops: list[LoopReport]
    notes: list[str]  # Such as why a Python loop was left unrolled.
    conditions: list[str] = field(default_factory=list)  # About sizes, that a call must meet.
    state: list[StateReport] = field(default_factory=list)
    groups: list[GroupReport] = field(default_factory=list)
    weights: list[WeightReport] = field(default_factory=list)  # The large ones.
    # With `stream=`: the size that arrives in chunks, how many frames past its own place a result
    # waits for, and the axis of each result along which those of the calls are joined.
    stream: str | None = None
    lookahead: int | None = None
    time_axes: dict[str, int] = field(default_factory=dict)
    # With a list of targets: all of them, and the one that runs here, whose kernels these are.
    levels: list[str] = field(default_factory=list)
    level: str | None = None

    @property
    def estimated_latency(self) -> float | None:
        """Seconds for one inference at the typical sizes, once every task has been measured."""
        known = [task.weight * task.latency for task in self.tasks if task.latency is not None]
        return sum(known) if known and len(known) == len(self.tasks) else None

    @property
    def levels_line(self) -> str:
        chosen = f". Chosen here: {self.level}" if self.level else ""
        return printable(f"Levels: {', '.join(self.levels)}{chosen}")

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any], level: str | None = None) -> "Report":
        """Without a `level`, it is that of the best."""
        data = data.get("lower_levels", {}).get(level, data)
        kinds = {"tasks": TaskReport, "kernels": KernelReport, "loops": LoopReport}
        lists: dict[str, Any] = {k: [kind(**item) for item in data[k]] for k, kind in kinds.items()}
        state = [
            StateReport(x["name"], x["dtype"], tuple(x["shape"])) for x in data.get("state", ())
        ]
        groups = [GroupReport(**x) for x in data.get("groups", ())]
        lists["weights"] = [
            WeightReport(**x | {"shape": tuple(x["shape"])}) for x in data.get("weights", ())
        ]
        rest = {name: data.get(name, []) for name in ("notes", "conditions", "levels")} | lists
        rest |= {name: data[name] for name in ("stream", "lookahead", "time_axes") if name in data}
        return cls(
            data["executor"], data["reason"], state=state, groups=groups, level=level, **rest
        )

    def __repr__(self) -> str:
        rows = (
            (
                t.name,
                t.weight,
                duration(t.latency),
                gigaflops(t.flops, t.latency),
                t.trials,
                f"{t.source} ({t.search})" if t.search else t.source,
            )
            for t in self.tasks
        )
        trips = ", ".join(
            "by data" if loop.trips is None else str(loop.trips) for loop in self.loops
        )
        lines = [
            f"Executor: {self.executor} ({printable(self.reason)})",
            *[self.levels_line] * bool(self.levels),
            f"Kernels: {len(self.kernels)}. Loops: {len(self.loops)}"
            + f" (trips: {printable(trips)})" * bool(trips),
            table(("Task", "Weight", "Latency", "GFLOP/s", "Trials", "Source"), rows),
            *(printable(f"Group: {x.name}, {x.schedule} ({x.source})") for x in self.groups),
            f"Estimated latency: {duration(self.estimated_latency)}",
            *self._storages(),
            *[printable(f"Stream: along {self.stream}. Look-ahead: {self.lookahead} frame(s)")]
            * (self.stream is not None),
            *(printable(f"State: {x.name}, {x.dtype}{list(x.shape)}") for x in self.state),
            *(printable(f"Condition: {rule}") for rule in self.conditions),
            *map(printable, self.notes),
        ]
        return "\n".join(lines)

    def _storages(self) -> list[str]:
        """A table of the weights, unless all are in float32."""
        if all(x.storage == "float32" for x in self.weights):
            return []
        rows = ((x.name, list(x.shape), f"{x.nbytes:,}", x.storage) for x in self.weights)
        return [table(("Tensor", "Shape", "Bytes", "Stored as"), rows)]


@dataclass(frozen=True)
class KernelTime(KernelReport):
    seconds: float  # Of all its calls.
    calls: int


class Profile(list[KernelTime]):
    """One entry for each of the report's kernels."""

    def __repr__(self) -> str:
        total = sum(kernel.seconds for kernel in self) or 1
        rows = (
            (k.name, k.calls, duration(k.seconds), f"{k.seconds / total:.1%}", k.origin)
            for k in self
        )
        return table(("Kernel", "Calls", "Time", "Share", "Origin"), rows)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def gigaflops(flops: int, seconds: float | None) -> str:
    return f"{flops / seconds / 1e9:.1f}" if seconds else "-"


def printable(name: str) -> str:
    """A name from a model, with whatever could steer a terminal escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first and last columns are text, and those between are numbers."""
    cells = [[printable(str(cell)) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last])
        for first, *middle, last in cells
    )
