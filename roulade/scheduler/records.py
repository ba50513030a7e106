"""What was measured, kept in JSON Lines files. docs/formats.md describes the format."""

import fcntl
import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from roulade_runtime.report import printable

from ..cache import cache_root
from ..codegen import GENERATOR, Target
from ..partition import Task
from ..schedules import Knobs, Template, Trace, writer_of
from .format_1 import keys_in_format_1

FORMAT = 3
# Each format has files of its own, so versions that share a cache leave each other's alone.
_SUFFIXES = {1: ".jsonl", 2: ".2.jsonl", 3: ".3.jsonl"}
_STORED_KINDS = {"ELEMENTWISE": "MAP", "MATMUL": "PRODUCT"}  # As file names have them.

TEMPLATE, METASCHEDULE = "template", "metaschedule"  # The searches.

log = logging.getLogger("roulade.tuning")


@dataclass(frozen=True)
class Record:
    task: str  # Its key.
    name: str
    generator: int  # The code generator's version. Format 1 has none, which is 0 here.
    sizes: list[int]  # The values of its symbolic sizes.
    extents: list[int]  # See `extents_of`.
    default: Knobs
    knobs: Knobs
    latency: float | None = None  # None if it failed.
    speedup: float | None = None  # Over `default`.
    confirmed: bool = False  # It is the default, or has beaten the best before it twice.
    error: str | None = None

    @property
    def search(self) -> str:
        return METASCHEDULE if isinstance(self.knobs, Trace) else TEMPLATE


def new_record(template: Template, knobs: Knobs, **results: Any) -> Record:
    task = template.task
    facts = task.key, task.name, GENERATOR, sizes_of(task), extents_of(task)
    return Record(*facts, template.default(), knobs, **results)


def sizes_of(task: Task) -> list[int]:
    return [int(task.sizes[symbol]) for symbol in task.shaping_symbols]


def extents_of(task: Task) -> list[int]:
    """The numbers in which tasks of a family differ."""
    values = (*task.anchor.inputs, task.anchor.output)
    return [int(task.typical(extent)) for x in values for extent in x.shape]


def family_of(task: Task) -> str:
    """Equal for tasks that are built around the same operator, whatever their sizes."""
    anchor = task.anchor
    types = [(x.rank, x.dtype) for x in (*anchor.inputs, anchor.output)]
    kind = _STORED_KINDS.get(task.kind.name, task.kind.name)
    traits = kind, anchor.op.name, types, task.parts, task.packed is None
    return f"{kind.lower()}-{_digest(traits)}"


def cpu_model(cpuinfo: str | None = None) -> str:
    """The processor's name, from the text of a /proc/cpuinfo: by default this machine's."""
    if cpuinfo is None:
        cpuinfo = Path("/proc/cpuinfo").read_text(errors="replace")
    found = re.findall(r"^(?:model name|CPU implementer|CPU part|uarch)\s*: *(.*)", cpuinfo, re.M)
    return " ".join(dict.fromkeys(found)) or "unknown"


def best_of(records: Sequence[Record]) -> Record | None:
    confirmed = (record for record in reversed(records) if record.confirmed)
    return max(confirmed, key=lambda record: record.speedup or 0.0, default=None)


def was_tuned(records: Sequence[Record]) -> bool:
    return any(record.latency and record.knobs != record.default for record in records)


def standing(records: Sequence[Record]) -> list[Record]:
    """Of the records of one task, the last of each schedule, with speedups that can be compared."""
    by_default: dict[frozenset[tuple[str, int]], list[Record]] = {}
    for record in records:
        default = frozenset(record.default.items())
        by_default[default] = by_default.pop(default, [])  # The one in use last comes last.
        by_default[default].append(record)
    result: list[Record] = []
    for later in map(_latest, by_default.values()):
        result = _latest([*_rebased(result, later), *later])
    return result


def _latest(records: Sequence[Record]) -> list[Record]:
    return list({frozenset(record.knobs.items()): record for record in records}.values())


def _rebased(earlier: list[Record], later: list[Record]) -> list[Record]:
    """What records that were measured against another default say, beside the later ones.

    Their best stands until it has been measured again. That gives the ratio of the two defaults,
    and the others then only tell the search what it need not try.
    """
    best = best_of(earlier)
    again = next((record for record in later if best and record.knobs == best.knobs), None)
    if best is None or again is None:
        return earlier if was_tuned(earlier) else []
    if not (again.speedup and best.speedup):
        return []
    scale = again.speedup / best.speedup
    return [replace(r, speedup=r.speedup and r.speedup * scale, confirmed=False) for r in earlier]


class Store:
    """The records of one kind of machine at one thread count: a file for each family of tasks."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None, target: Target, cpu: str) -> None:
        if target.lacking:  # A compile that does not tune cannot ask the servers for their CPU.
            cpu = target.architecture
        if target.device == "cuda":  # The spec names the GPU's architecture, wherever that is.
            cpu = target.device
        hardware = f"{cpu} {_digest(target.spec)}"
        self._header = {"hardware": hardware, "threads": target.threads}
        self.folder = cache_root(cache_dir) / "records" / f"{_digest(hardware)}-{target.threads}"
        self._families: dict[str, list[Record]] = {}
        self._replays: dict[tuple[object, ...], bool] = {}
        self._warned: set[str] = set()

    def family(self, task: Task) -> list[Record]:
        """The records of the task and of similar ones, oldest first."""
        name = family_of(task)
        if name not in self._families:
            self._families[name] = [x for format_ in _SUFFIXES for x in self._read(name, format_)]
        return self._families[name]

    def of(self, template: Template) -> list[Record]:
        """The last record of each schedule of the task, if it still applies."""
        own = [*self._migrated(template), *self._own(template.task)]
        confirmed = [record for record in own if record.confirmed]
        if confirmed and not self._applies(template, confirmed[-1]):
            name = template.task.name
            self._warn(f"skipping a record of {name} that no longer applies: tune it again")
        records = standing([record for record in own if self._applies(template, record)])
        # A default that was only timed is no reason to stay with it once there is a new one.
        tuned = was_tuned(records)
        return [record for record in records if tuned or record.default == template.default()]

    def _applies(self, template: Template, record: Record) -> bool:
        """Replaying a trace takes milliseconds, so only one that may be built is tried, once."""
        if record.search == TEMPLATE:
            return template.valid(record.knobs)
        key = record.task, *record.sizes, record.knobs["trace"]
        if record.confirmed and key not in self._replays:
            self._replays[key] = writer_of(template, record.knobs).valid(record.knobs)
        return self._replays.get(key, True)

    def add(self, task: Task, records: Sequence[Record]) -> None:
        """If they cannot be written, they still serve this call."""
        self.family(task).extend(records)
        header = {"format": FORMAT, **self._header}
        lines = "".join(json.dumps(header | _fields(record)) + "\n" for record in records)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            _append(self.folder / f"{family_of(task)}{_SUFFIXES[FORMAT]}", lines.encode())
        except OSError as error:
            self._warn(f"cannot store tuning records in {self.folder}: {error.strerror}")

    def migrate(self, template: Template) -> None:
        """Copies the task's records of format 1, whose keys the next change to a pass may lose."""
        if not self._own(template.task) and (records := self._migrated(template)):
            self.add(template.task, records)

    def _own(self, task: Task) -> list[Record]:
        identity = task.key, sizes_of(task)
        return [record for record in self.family(task) if (record.task, record.sizes) == identity]

    def _migrated(self, template: Template) -> list[Record]:
        """The records of format 1 whose kernels are unchanged, as records of the task."""
        task, found = template.task, list[Record]()
        old = [record for record in self.family(task) if record.generator == 0]
        for kernel in task.specializations if old else ():
            keys, sizes = keys_in_format_1(kernel), [kernel.sizes[x] for x in kernel.symbols]
            if sizes_of(kernel) == sizes_of(task):
                found += _latest([r for r in old if r.task in keys and r.sizes == sizes])
        # Specializations were tuned apart. What won for one counts for more than a loss elsewhere.
        found.sort(key=lambda record: (record.confirmed, record.speedup or 0.0))
        return [replace(r, task=task.key, generator=GENERATOR, sizes=sizes_of(task)) for r in found]

    def _read(self, family: str, format_: int) -> list[Record]:
        path = self.folder / f"{family}{_SUFFIXES[format_]}"
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                lines = file.read().splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            self._warn(f"cannot read the tuning records in {path}: {error.strerror}")
            return []
        records = [self._parse(line, format_) for line in lines if line.strip()]
        if skipped := records.count(None):
            self._warn(f"skipping {skipped} damaged or foreign tuning record(s) in {path}")
        return list(filter(None, records))

    def _parse(self, line: bytes, format_: int) -> Record | None:
        try:
            data = json.loads(line) | ({"generator": 0} if format_ == 1 else {})
            record = Record(**{name: data[name] for name in _FIELDS})
            if data.get("trace") is not None:
                trace = Trace(data["trace"], record.knobs["threads"])
                if trace != record.knobs:  # Its digest.
                    return None
                record = replace(record, knobs=trace)
            ours = {"format": format_, **self._header}.items() <= data.items()
            return record if ours and _sound(record) else None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", printable(message))


_FIELDS = [field.name for field in fields(Record)]


def _fields(record: Record) -> dict[str, Any]:
    trace = record.knobs.json if isinstance(record.knobs, Trace) else None
    return vars(record) | {"search": record.search, "trace": trace}


def _sound(record: Record) -> bool:
    knobs = *record.default.values(), *record.knobs.values()
    integers = record.generator, *record.sizes, *record.extents, *knobs
    times = record.latency, record.speedup
    measured = all(isinstance(x, float | int) and 0 < x < math.inf for x in times)
    failed = times == (None, None) and not record.confirmed
    whole = all(type(x) is int for x in integers) and min(record.extents, default=0) >= 0
    return isinstance(record.task, str) and whole and (measured or failed)


def _append(path: Path, lines: bytes) -> None:
    """Adds whole lines, in place of half a line that a crash or a full disk has left."""
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        end = file.seek(0, os.SEEK_END)
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            file.seek(0)
            tail = file.read().rpartition(b"\n")[2]
            try:
                json.loads(tail)
                lines = b"\n" + lines
            except ValueError:
                file.truncate(end - len(tail))
        file.write(lines)


def _digest(thing: object) -> str:
    return hashlib.sha256(repr(thing).encode()).hexdigest()[:12]
