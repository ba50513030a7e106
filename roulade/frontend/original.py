"""A model as its own framework runs it, for a library to be compared with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
import xxhash

from roulade_runtime.model import Model

Feeds: TypeAlias = Mapping[str, np.ndarray]  # A call's tensors, by input name.
Results: TypeAlias = dict[str, Any]  # Arrays, and Python's numbers, strings and None, by name.
Jitter: TypeAlias = Callable[[np.ndarray], np.ndarray]  # Rounds floats another way.
# Compiles a model for the example arguments, and names the results that differ on the calls.
Differing: TypeAlias = Callable[[Any, Sequence[Any], Mapping[str, Any], list[Feeds]], list[str]]
Digests: TypeAlias = dict[str, str]  # For each kind of `Fact`, their digests end to end.

ARGUMENT = "argument "  # Before the name of a result that is what a call leaves in an argument.
_DIGITS = 8


@dataclass
class Run:
    """The results of calls in a row, up to the first that raised an error."""

    results: list[Results] = field(default_factory=list)
    error: Exception | None = None


@dataclass(frozen=True)
class Fact:
    """A weight, a setting or the code of a submodule or a node.

    A library keeps no intermediate results. It keeps the digests of its model's facts, which later
    show where another model departs from that one.
    """

    kind: str  # Only facts of one kind are comparable: bytecode is not, across versions of Python.
    digest: str

    @classmethod
    def of(cls, kind: str, *contents: str | bytes | np.ndarray) -> "Fact":
        state = xxhash.xxh3_64()
        for x in contents:
            state.update(x.encode(errors="replace") if isinstance(x, str) else x)  # type: ignore[arg-type]
        return cls(kind, state.hexdigest()[:_DIGITS])


class Original(Protocol):
    engine: str
    constants: Feeds  # Inputs that were fixed when compiling.
    state: Mapping[str, Any]  # What `state=` has bound, as JSON.
    may_crash: bool  # Whether the engine runs a model's file in native code.
    may_hide_state: bool  # Whether a run may change what nothing can put back, such as a file.

    @property
    def example(self) -> Feeds | None: ...

    def run(self, calls: Iterable[Feeds], jitter: Jitter | None = None, seed: int = 0) -> Run:
        """Leaves the model as it was. `jitter` is applied wherever rounding could differ.

        Runs with different seeds draw different random numbers.
        """

    def second_opinion(self, calls: list[Feeds]) -> Run:
        """From another engine, for where this one departs from the standard. It may be empty."""

    def run_library(self, model: Model, calls: Iterable[Feeds]) -> Run:
        """The same calls, whose results get the same names."""

    def facts(self) -> Iterable[Fact]: ...

    def first_changed(self, calls: list[Feeds], is_new: Callable[[Fact], bool]) -> str | None:
        """The first part to finish that has a new fact. "" is the model itself."""

    def first_miscompiled(self, calls: list[Feeds], differing: Differing) -> str | None:
        """The first part that differs when it is compiled now."""


def run_each(call: Callable[[Feeds], Results], calls: Iterable[Feeds]) -> Run:
    run = Run()
    try:
        for feeds in calls:
            run.results.append(call(feeds))
    except Exception as error:  # A model may raise anything.
        run.error = error
    return run


def digests_of(facts: Iterable[Fact]) -> Digests:
    kinds: dict[str, list[str]] = {}
    for fact in dict.fromkeys(facts):
        kinds.setdefault(fact.kind, []).append(fact.digest)
    return {kind: "".join(digests) for kind, digests in kinds.items()}


def new_since(digests: Digests) -> Callable[[Fact], bool]:
    known = {
        kind: {text[k : k + _DIGITS] for k in range(0, len(text), _DIGITS)}
        for kind, text in digests.items()
    }
    return lambda fact: fact.kind in known and fact.digest not in known[fact.kind]
