"""Makes the same calls of an original and a library, and says how each result compares."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np

from ..frontend.original import ARGUMENT, Feeds, Original, Results
from ..runtime.model import Model
from .rounding import Precision, distance, type_of, unlike, worst_element

# How many times as far from the original a library may be as the jittered original is.
_MARGIN = 4


class _Nothing:
    def __repr__(self) -> str:
        return "nothing"


_NOTHING = _Nothing()


@dataclass(frozen=True)
class Compared:
    call: int  # From 1.
    name: str
    type: str
    error: float | None  # The largest absolute one, if the types agree.
    ok: bool
    remark: str


@dataclass
class Comparison:
    results: list[Compared]
    calls: list[Feeds]  # Those that the original took.
    answered: int  # How many of them the library took.
    refusal: Exception | None  # The library's, of a call that the original took.
    failure: Exception | None  # The original's, of the call after those.

    @property
    def wrong(self) -> list[Compared]:
        return [result for result in self.results if not result.ok]


def compare(
    original: Original, model: Model, calls: Iterable[Feeds], precision: Precision
) -> Comparison:
    """`model` is called, and so should be a clone. The original is left as it was."""
    calls, again = tee(calls)
    expected = original.run(calls)
    taken = [feeds for _, feeds in zip(expected.results, again, strict=False)]
    got = original.run_library(model, taken)
    pairs = dict(_paired(got.results, expected.results))
    distances = {key: distance(*pair) for key, pair in pairs.items()}
    doubted = {key for key, apart in distances.items() if apart > precision.close}
    wrong, runs = set(doubted), _other_runs(original, taken, precision)
    while wrong and (other := next(runs, None)) is not None:
        for key, pair in _paired(other, expected.results):
            if key in wrong and distances[key] <= precision.close + _MARGIN * distance(*pair):
                wrong.remove(key)
    results = [
        _compared(*key, *pair, ok=key not in wrong, doubted=key in doubted)
        for key, pair in pairs.items()
        if pair[0] is not pair[1] or not key[1].startswith(ARGUMENT)
        if key in doubted or isinstance(pair[0], np.ndarray)
    ]
    return Comparison(results, taken, len(got.results), got.error, expected.error)


def _other_runs(
    original: Original, calls: list[Feeds], precision: Precision
) -> Iterator[list[Results]]:
    """What else the original could give. A random one differs even with no jitter."""
    for seed, jitter in enumerate([None, *precision.jitters()], 1):
        with suppress(Exception):  # A run that fails excuses nothing.
            yield original.run(calls, jitter, seed).results


def _paired(
    got: list[Results], expected: list[Results]
) -> Iterator[tuple[tuple[int, str], tuple[Any, Any]]]:
    for call, (own, other) in enumerate(zip(got, expected, strict=False), 1):
        for name in other | own:
            yield (call, name), (own.get(name, _NOTHING), other.get(name, _NOTHING))


def _compared(call: int, name: str, got: Any, expected: Any, ok: bool, doubted: bool) -> Compared:
    remark = "within what rounding can do" if doubted else "ok"
    if unlike(got, expected):
        remark = remark if ok else f"is {type_of(got)}, and not {type_of(expected)}"
        return Compared(call, name, type_of(got), None, ok, remark)
    a, b = np.asarray(got), np.asarray(expected)
    if not ok:
        index = worst_element(a, b)
        where = f" at {list(index)}" if index else ""
        remark = f"is {a[index]!s}{where}, and not {b[index]!s}"
    with np.errstate(all="ignore"):
        errors = np.subtract(a, b, dtype=np.result_type(a, b, np.float32))
    largest = float(np.fmax.reduce(abs(errors), axis=None, initial=0))
    return Compared(call, name, type_of(got), largest, ok, remark)
