"""Times candidates on a worker.

A machine's speed drifts by more than most gains. So a candidate is only ever compared with the
incumbent, the best schedule so far, in samples that take turns with the incumbent's.
"""

from dataclasses import dataclass, replace
from statistics import median

from ..partition import Task
from .candidates import Candidate
from .operands import mismatch
from .workers import Failure, Worker

MARGIN = 1.02  # The least speedup that counts.

# The same for giving up the knob `balance`. That gains a little while all cores keep pace, as they
# may for the length of a paired timing, and loses about this much whenever one falls behind.
_UNBALANCED_MARGIN = 1.15
_SAMPLE_SECONDS = 0.004
_QUICK_PAIRS, _FULL_PAIRS = 3, 9
_LONG_RUN = 0.05  # Seconds. Runs this long average out noise by themselves.
_HOPELESS = 3  # Times the incumbent's latency.
_FIRST_RUN_SECONDS = 0.005  # What page faults and waking threads may add to a first run.
_OWN_CORES = 0.8  # The least share of their time, on a machine that counts as idle.
_LOAD_SECONDS = 60.0  # An OpenCL driver compiles a kernel as it is loaded.
_HANG_SECONDS, _HANG_FACTOR = 1.0, 10


@dataclass(frozen=True)
class PairedTimes:
    """The seconds of one run, sample by sample."""

    incumbent: list[float]
    challenger: list[float]
    unfair: bool = False  # Other programs had cores that only the incumbent would have used.
    margin: float = MARGIN

    @property
    def ratios(self) -> list[float]:
        return [old / new for old, new in zip(self.incumbent, self.challenger, strict=True)]

    @property
    def speedup(self) -> float:
        return median(self.ratios)

    @property
    def won(self) -> bool:
        """Whether the challenger is faster by the margin, and in all pairs but one in nine."""
        lost = sum(ratio <= 1 for ratio in self.ratios)
        steady = lost <= len(self.ratios) // _FULL_PAIRS
        return self.speedup >= self.margin and steady and not self.unfair

    @property
    def lost(self) -> bool:
        return PairedTimes(self.challenger, self.incumbent).won


def sample(worker: Worker, candidate: Candidate, timeout: float) -> tuple[list[float], bytes]:
    """Times a kernel alone. Returns samples of one run's seconds, and its outputs."""
    _load(worker, candidate, 0)
    (first,) = worker.ask(["run 0 0 outputs"], timeout)
    outputs, count = worker.read("outputs"), 3 if first > _LONG_RUN else _FULL_PAIRS
    return worker.ask([f"time 0 {_SAMPLE_SECONDS}"] * count, _timeout(first, count)), outputs


def outcome(worker: Worker, candidate: Candidate, latency: float) -> tuple[int, bytes]:
    """Runs a kernel once. Returns the code of its fault, or 0, and its outputs."""
    _load(worker, candidate, 1)
    _, fault = worker.ask(["run 1 0 outputs", "fault 1"], _timeout(latency, 1))
    return int(fault), worker.read("outputs")


def quick_timing(
    worker: Worker,
    task: Task,
    incumbent: Candidate,
    challenger: Candidate,
    latency: float,
    expected: bytes,
) -> PairedTimes:
    """Checks a challenger's outputs, and times it briefly. `latency` is the incumbent's."""
    _load(worker, challenger, 1)
    for trip in range(2 if challenger.looped else 1):  # Kernels change direction with the trip.
        (first,) = worker.ask([f"run 1 {trip} outputs"], _timeout(latency, 1))
        if wrong := mismatch(task, expected, worker.read("outputs")):
            worker.stop()  # It may have written anywhere.
            raise Failure(wrong)
    if first > _HOPELESS * latency + _FIRST_RUN_SECONDS:
        (second,) = worker.ask(["time 1 0"], _timeout(first, 1))
        if second > _HOPELESS * latency + _FIRST_RUN_SECONDS:
            return PairedTimes([latency], [min(first, second)])
    _load(worker, incumbent, 0)
    return _pairs(worker, 0, 1, 2 if latency > _LONG_RUN else _QUICK_PAIRS, latency)


def paired_timing(
    worker: Worker, incumbent: Candidate, challenger: Candidate, latency: float
) -> PairedTimes:
    """Times the two again, for longer, and with their places in memory exchanged."""
    _load(worker, incumbent, 1)
    _load(worker, challenger, 0)
    result = _pairs(worker, 1, 0, 5 if latency > _LONG_RUN else _FULL_PAIRS, latency)
    if incumbent.knobs.get("balance") and not challenger.knobs.get("balance"):
        result = replace(result, margin=_UNBALANCED_MARGIN)
    fewer = result.won and challenger.slices < incumbent.slices
    return replace(result, unfair=fewer and is_crowded(worker, incumbent.slices))


def is_crowded(worker: Worker, threads: int) -> bool:
    """Whether other programs take cores. Fewer threads then win, but only while that lasts."""
    return median(worker.ask([f"cores {threads}"] * 3, _LOAD_SECONDS)) < _OWN_CORES


def _pairs(
    worker: Worker, incumbent: int, challenger: int, count: int, latency: float
) -> PairedTimes:
    orders = (incumbent, challenger), (challenger, incumbent)
    slots = [slot for k in range(count) for slot in orders[k % 2]]
    commands = [f"time {slot} {_SAMPLE_SECONDS}" for slot in slots]
    samples: dict[int, list[float]] = {incumbent: [], challenger: []}
    answers = worker.ask(commands, _timeout(latency, len(slots)))
    for slot, seconds in zip(slots, answers, strict=True):
        samples[slot].append(seconds)
    return PairedTimes(samples[incumbent], samples[challenger])


def _load(worker: Worker, candidate: Candidate, slot: int) -> None:
    worker.provide(candidate.files)
    worker.ask([candidate.load(slot)], _LOAD_SECONDS)


def _timeout(latency: float, samples: int) -> float:
    return _HANG_SECONDS + _HANG_FACTOR * samples * max(latency, _SAMPLE_SECONDS)
