"""Makes the same calls of an original and a library, and says how each result compares."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import tee
from typing import Any, TypeAlias

import numpy as np

from roulade_runtime.model import Model
from roulade_runtime.seeds import GENERATOR_STATE

from ..frontend.original import ARGUMENT, Feeds, Original, Results
from .rounding import Precision, distance, type_of, unlike, worst_element

Key: TypeAlias = tuple[int, str]  # A call's number, and a result's name.
Pair: TypeAlias = tuple[Any, Any]  # What came, and what was expected.

# How many times as far from the original a library may be as the jittered original is.
_MARGIN = 4
_SECONDS_FOR_JITTER = 10  # After which no further run begins.
_SEEDS = 32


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
    # Methods that are called in turn come as something else than a `Model`.
    start = model.clone() if isinstance(model, Model) and GENERATOR_STATE in model.state else None
    expected = original.run(calls)
    taken = [feeds for _, feeds in zip(expected.results, again, strict=False)]
    got = original.run_library(model, taken)
    pairs = dict(_paired(got.results, expected.results))
    wrong = doubted = _distant(pairs.items(), precision)
    if doubted and (steady := _steady(original, taken, expected.results, precision)) is not None:
        pairs = dict(_paired(got.results, steady))
        wrong = _unexcused(original, taken, steady, _distant(pairs.items(), precision), precision)
    if wrong and start:
        wrong = _not_random(original, start, taken, got.results, wrong, precision)
    if wrong:
        second = dict(_paired(got.results, original.second_opinion(taken).results))
        agreed = second.keys() - _distant(second.items(), precision)
        wrong = {key: x for key, x in wrong.items() if key not in agreed}
    results = [
        _compared(*key, *pair, ok=key not in wrong, doubted=key in doubted)
        for key, pair in pairs.items()
        if pair[0] is not pair[1] or not key[1].startswith(ARGUMENT)
        if key in doubted or isinstance(pair[0], np.ndarray)
    ]
    return Comparison(results, taken, len(got.results), got.error, expected.error)


def _distant(pairs: Iterable[tuple[Key, Pair]], precision: Precision) -> dict[Key, float]:
    return {key: x for key, pair in pairs if (x := distance(*pair)) > precision.close}


def _steady(
    original: Original, calls: list[Feeds], results: list[Results], precision: Precision
) -> list[Results] | None:
    """What the original gives twice in a row. If nothing, it has state that cannot be put back.

    A first run may be the odd one out: MKL's first `exp` in a process can be a less accurate one.
    """
    if not original.may_hide_state:
        return results
    for _ in range(2):
        earlier, results = results, original.run(calls).results
        if not _distant(_paired(results, earlier), precision):
            return results
    return None


def _unexcused(
    original: Original,
    calls: list[Feeds],
    expected: list[Results],
    distances: dict[Key, float],
    precision: Precision,
) -> dict[Key, float]:
    """Without the differences that other rounding, or other random numbers, would make too."""
    end = time.monotonic() + _SECONDS_FOR_JITTER
    for seed, jitter in enumerate(precision.jitters(), 1):
        if not distances or time.monotonic() > end:
            break
        with suppress(Exception):  # A run that fails excuses nothing.
            last = max(call for call, _ in distances)
            other = original.run(calls[:last], jitter, seed).results
            distances = _beyond(distances, other, expected, precision)
    return distances


def _not_random(
    original: Original,
    start: Model,
    calls: list[Feeds],
    got: list[Results],
    distances: dict[Key, float],
    precision: Precision,
) -> dict[Key, float]:
    """Without the differences that the library makes too, under other seeds.

    The original's runs may not show these: a node can fix its seed, and a coin can fall alike.
    """
    end = time.monotonic() + _SECONDS_FOR_JITTER
    for seed in range(1, _SEEDS + 1):
        if not distances or time.monotonic() > end:
            break
        (model := start.clone()).seed(seed)
        distances = _beyond(distances, original.run_library(model, calls).results, got, precision)
    return distances


def _beyond(
    distances: dict[Key, float], some: list[Results], others: list[Results], precision: Precision
) -> dict[Key, float]:
    """Those that are much larger than the differences between two runs."""
    pairs = dict(_paired(some, others))
    spread = {key: distance(*pairs[key]) if key in pairs else 0 for key in distances}
    return {key: x for key, x in distances.items() if x > precision.close + _MARGIN * spread[key]}


def _paired(got: list[Results], expected: list[Results]) -> Iterator[tuple[Key, Pair]]:
    for call, (own, other) in enumerate(zip(got, expected, strict=False), 1):
        for name in other | own:
            yield (call, name), (own.get(name, _NOTHING), other.get(name, _NOTHING))


def _compared(call: int, name: str, got: Any, expected: Any, ok: bool, doubted: bool) -> Compared:
    remark = "as another run of the original may give" if doubted else "ok"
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
