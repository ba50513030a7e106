"""What a frontend gives the rest of the compiler."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from ..errors import InputError
from ..ir import Program, Symbol

# The typical value of a symbolic size that neither `sizes=` nor an example gives.
GUESSED_BATCH = 1  # If its name has "batch" in it, or is "N" or "B".
GUESSED_SIZE = 128


class Call(NamedTuple):
    """The arguments of a call. `run(feeds)` is a call with keywords alone."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Source(Protocol):
    """A model with the options that say how to read it."""

    model: Any  # As it was read, if it came from a file.
    # What is needed before anything can be compiled, as in "example inputs", or None.
    missing: str | None
    # Whether some calls need a program of their own. If not, `variant` is never asked.
    varies: bool

    def variant(self, call: Call | None) -> Hashable:
        """Calls with equal variants share a program. None stands for what `compile` was given."""

    def convert(self, call: Call | None) -> Program:
        """The program for a call, or for None if nothing is missing."""


def example_of(args: Any, kwargs: Mapping[str, Any] | None) -> Call | None:
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs must be a dict, got a {type(kwargs).__name__}")
    if args is None:
        return None if kwargs is None else Call((), kwargs)
    if not isinstance(args, tuple | list):
        raise InputError(f"args must be a tuple, as in (x,), got a {type(args).__name__}")
    return Call(tuple(args), kwargs or {})


def check_names(option: str, given: Any, kind: str, known: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"{option}= must be a dict by name, got a {type(given).__name__}")
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"{option}= names {unknown}, but the model's {kind} are {list(known)}")


def check_typical(symbol: Symbol, size: int) -> None:
    low, high = symbol.interval
    if not low <= size <= high:
        raise InputError(
            f"sizes= gives {symbol.name} = {size}, but it must be from {low} to {high}"
        )


def guess_size(name: str) -> int:
    return GUESSED_BATCH if "batch" in name.lower() or name in ("N", "B") else GUESSED_SIZE


def with_time(program: Program, name: str | None) -> Program:
    """`name` is that of the size which arrives in chunks, if there is one."""
    if name is not None:
        symbols = {symbol.name: symbol for symbol in program.sizes}
        check_names("stream", {name: None}, "symbolic sizes", symbols)
        program.time = symbols[name]
    return program
