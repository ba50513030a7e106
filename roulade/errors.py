"""Every error that a user can cause."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

_PLACES_SHOWN = 5


class RouladeError(Exception):
    """The base of Roulade's errors."""


class ModelError(RouladeError):
    """A model or a library file is broken."""


class UnsupportedError(RouladeError):
    """The model is valid, but uses something that Roulade cannot compile."""

    operators: Mapping[str, Sequence[str]] = {}  # If operators are the cause, where each is used.

    @classmethod
    def listing(cls, uses: Iterable[tuple[str, str]]) -> Self:
        """From pairs of what is unsupported, and where."""
        places: dict[str, list[str]] = {}
        for what, where in dict.fromkeys(uses):
            places.setdefault(what, []).append(where)
        lines = (f"\n  {what}: {some(found)}" for what, found in sorted(places.items()))
        error = cls("the model uses operators that are not supported:" + "".join(lines))
        error.operators = places
        return error


class InputError(RouladeError):
    """An argument, or its shape or dtype, is wrong."""


def some(places: Sequence[str]) -> str:
    more = len(places) - _PLACES_SHOWN
    return ", ".join(places[:_PLACES_SHOWN]) + (f" and {more} more" if more > 0 else "")
