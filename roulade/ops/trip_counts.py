"""Works out how often a conditional loop runs, if its condition does nothing but count.

The condition is taken apart into tests that must all pass. Each compares two integers whose gap
changes by the same amount on every trip, so the trip on which it first fails is a quotient.
"""

from functools import reduce
from typing import NamedTuple

from ..ir import Size, Value
from ..ir import sizes as sz
from .arithmetic import Arithmetic, Ratio, equal, less
from .counters import Induction
from .elementwise import (
    ON_VALUES,
    Cast,
    Elementwise,
    as_value,
    cast,
    clamp,
    maximum,
    minimum,
    where,
)
from .terms import is_float
from .views import Copy, View

# More trips than any loop runs to the end. Exporters write "no limit" as the largest integer.
ENDLESS = 1 << 40


class _NotNegative(NamedTuple):
    gap: Size

    def limit(self, first: Size, slope: Size) -> Size | None:
        """After how many trips it fails, if the gap is `first + slope * t` after trip `t`."""
        if sz.at_most(slope, -1):
            return first // -slope + 2
        return ENDLESS * less(-1, first) if sz.at_most(0, slope) else None


class _NotZero(NamedTuple):
    gap: Size

    def limit(self, first: Size, slope: Size) -> Size | None:
        if sz.at_most(1, slope):
            first, slope = -first, -slope
        if not sz.at_most(slope, -1):
            return ENDLESS * (1 - equal(first, 0)) if slope == 0 else None
        misses = sz.maximum(less(first, 0), less(0, first % -slope))
        return sz.maximum(first // -slope + 1, ENDLESS * misses)


def finite(size: Size) -> Size:
    """Without the limits that no loop reaches."""

    def least(a: Size, b: Size) -> Size:
        return b if sz.at_most(ENDLESS, a) else a if sz.at_most(ENDLESS, b) else sz.minimum(a, b)

    return sz.fold(size, lambda x: x if isinstance(x, int) else x.size, sz.ALGEBRA | {"min": least})


def limits_of(condition: Value, induction: Induction) -> list[Size] | None:
    """For each test in a body's condition, the trips that it allows a loop that has started.

    They may mention placeholders. None means that the condition does more than count.
    """
    limits = []
    for test in _tests(condition, True, induction.arithmetic):
        line = test and induction.line(test.gap)
        limit = test.limit(*line) if test and line else None
        if limit is None:
            return None
        if not sz.at_most(ENDLESS, limit):
            limits.append(limit)
    return limits


def trips_of(start: Value, limits: list[Size], induction: Induction) -> Size | Value:
    """The least of some limits, but at least 1, or 0 if the loop does not start."""
    arithmetic = induction.arithmetic
    (starts,) = arithmetic.elements(start)
    if all(map(arithmetic.is_known, (starts, *limits))):
        least = reduce(sz.minimum, limits)
        return sz.maximum(least, 0) if starts == less(0, least) else starts * sz.maximum(least, 1)
    counts = (_computed(limit, induction) for limit in limits)
    return where(start, maximum(reduce(minimum, counts), 1), 0)


def _computed(limit: Size, induction: Induction) -> Value:
    """A limit as a scalar. Where int64 might wrap, a float tells that it is huge, or none."""

    def computed(dtype: str) -> Value:
        def leaf(x: int | sz.Symbol) -> Value:
            return as_value(x, dtype) if isinstance(x, int) else cast(induction.outside(x), dtype)

        return sz.fold(limit, leaf, ON_VALUES)

    if all(abs(end) < 2**63 for end in sz.interval(limit)) or "%(" in sz.key(limit):
        return computed("int64")
    rough = clamp(computed("float32"), -ENDLESS, ENDLESS)
    return where((rough > -ENDLESS) & (rough < ENDLESS), computed("int64"), cast(rough, "int64"))


def _tests(x: Value, truth: bool, arithmetic: Arithmetic) -> list[_NotNegative | _NotZero | None]:
    """What must all hold for a scalar to have that truth. None is something else."""
    while x.node and _keeps_truth(x):
        x = x.node.inputs[0]
    function = x.op.function if isinstance(x.op, Elementwise) and x.dtype == "bool" else None
    operands = x.node.inputs if x.node else []
    if function == "not":
        return _tests(operands[0], not truth, arithmetic)
    if function in (("and", "minimum") if truth else ("or", "maximum")):
        return [test for operand in operands for test in _tests(operand, truth, arithmetic)]
    if function in ("less", "less_equal", "equal"):
        a, b = (_whole(operand, arithmetic) for operand in operands)
        if a is not None and b is not None and function != "equal":
            gap = b - a - (function == "less")
            return [_NotNegative(gap if truth else -gap - 1)]
        if a is not None and b is not None and not truth:
            return [_NotZero(b - a)]
    element = _whole(x, arithmetic)
    return [None if element is None else _NotZero(element if truth else equal(element, 0))]


def _keeps_truth(x: Value) -> bool:
    assert x.node
    if isinstance(x.op, Cast):
        return "bool" in (x.dtype, x.node.inputs[0].dtype)
    return isinstance(x.op, View | Copy) and x.node.inputs[0].count == 1


def _whole(x: Value, arithmetic: Arithmetic) -> Size | None:
    (element,) = arithmetic.elements(x)
    if is_float(x.dtype):
        return element.top if isinstance(element, Ratio) and element.bottom == 1 else None
    return element
