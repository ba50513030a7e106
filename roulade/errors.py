"""Every error that a user can cause, and the warning."""

import json
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import Self

from roulade_runtime.errors import InputError as InputError
from roulade_runtime.errors import ModelError as ModelError
from roulade_runtime.errors import RouladeError as RouladeError

_PLACES_SHOWN = 5
_NOT_THE_CALLER = ("roulade", "roulade_runtime", "torch", "contextlib")
_DEFINING = """
To define an operator yourself, with tensors by place and attributes by keyword:
    @roulade.custom_op({})
    def definition(x, *, attribute):
        return tvm.te.compute(x.shape, lambda *i: ...)"""


class UnsupportedError(RouladeError):
    """The model is valid, but uses something that Roulade cannot compile."""

    operators: Mapping[str, Sequence[str]] = {}  # If operators are the cause, where each is used.

    @classmethod
    def listing(cls, uses: Iterable[tuple[str, str]], undefined: Iterable[str] = ()) -> Self:
        """From pairs of what is unsupported and where, and names for `custom_op` to take."""
        places: dict[str, list[str]] = {}
        for what, where in dict.fromkeys(uses):
            places.setdefault(what, []).append(where)
        lines = (f"\n  {what}: {some(found)}" for what, found in sorted(places.items()))
        advice = "".join(_DEFINING.format(json.dumps(name)) for name in islice(undefined, 1))
        error = cls("the model uses operators that are not supported:" + "".join(lines) + advice)
        error.operators = places
        return error


class RouladeWarning(UserWarning):
    """The model compiled, but may not do all that the original does."""


def warn(message: str) -> None:
    """Gives a `RouladeWarning` that points at the line which called Roulade."""
    stack = traceback.walk_stack(sys._getframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    between = takewhile(lambda name: name.partition(".")[0] in _NOT_THE_CALLER, modules)
    warnings.warn(message, RouladeWarning, stacklevel=len(list(between)) + 1)


@contextmanager
def within(place: str) -> Iterator[None]:
    """Says where in the model the errors that are raised in this context come from."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def some(places: Sequence[str]) -> str:
    more = len(places) - _PLACES_SHOWN
    return ", ".join(places[:_PLACES_SHOWN]) + (f" and {more} more" if more > 0 else "")
