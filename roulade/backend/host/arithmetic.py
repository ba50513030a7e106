"""Sizes as C expressions, plain or checked for overflow."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from operator import add, mul
from typing import NamedTuple

from ...ir import Size, Symbol
from ...ir.sizes import fold
from .statements import LIMIT

_LARGEST = (1 << 63) - 1


class _Operator(NamedTuple):
    plain: str
    checked: str  # Its name in c/arithmetic.h.
    bound: Callable[[int, int], int]  # On the magnitude of the result, from those of the operands.


_OPERATORS = {
    "+": _Operator("({} + {})", "checked_add", add),
    "*": _Operator("({} * {})", "checked_multiply", mul),
    "//": _Operator("quotient({}, {})", "checked_quotient", max),
    "%": _Operator("modulo({}, {})", "checked_modulo", max),
    "min": _Operator("least({}, {})", "checked_least", max),
    "max": _Operator("most({}, {})", "checked_most", max),
}


class CheckedSize(NamedTuple):
    text: str
    bound: int  # On the magnitude of all that is computed on the way. Over `_LARGEST`, it may fail.


class Arithmetic:
    """Gives each variable a place in the context. The `given` sizes come first."""

    def __init__(self, given: Sequence[Symbol]) -> None:
        self.given = frozenset(given)
        self.places = defaultdict[Symbol, int](count(len(given)).__next__)
        self.places.update((symbol, k) for k, symbol in enumerate(given))
        self.locals: dict[object, str] = {}  # The variables that the present function has copied.

    def plain(self, size: Size) -> str:
        """For a size that is within one that has been checked, as an offset in a tensor is."""
        return fold(size, self._text, {name: x.plain.format for name, x in _OPERATORS.items()})

    def checked(self, size: Size, limited: bool = True) -> CheckedSize:
        """It is OVERFLOW if any step overflows. Only the steps that can are checked.

        With `limited`, the given sizes are known to be within `LIMIT`.
        """

        def leaf(x: int | Symbol) -> CheckedSize:
            if isinstance(x, int):
                return CheckedSize(self._text(x), abs(x))
            high = LIMIT if limited and x in self.given else _LARGEST
            if limited and x.high is not None:
                high = min(high, self.checked(x.high).bound)
            return CheckedSize(self._text(x), high)

        return fold(size, leaf, {name: partial(_apply, x) for name, x in _OPERATORS.items()})

    def _text(self, x: int | Symbol) -> str:
        if isinstance(x, int):
            return f"{x}LL" if abs(x) <= _LARGEST else "OVERFLOW"
        return self.locals.get(x) or f"ctx->size[{self.places[x]}]"


def _apply(operator: _Operator, a: CheckedSize, b: CheckedSize) -> CheckedSize:
    bound = max(operator.bound(a.bound, b.bound), a.bound, b.bound)
    form = operator.plain if bound <= _LARGEST else operator.checked + "({}, {})"
    return CheckedSize(form.format(a.text, b.text), bound)
