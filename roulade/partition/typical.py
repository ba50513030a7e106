"""Moves typical sizes to values that the model accepts.

A guess, or a user's `sizes=`, may be shorter than a window. Schedules would then be chosen for
tensors of negative extent, and no input of the typical sizes could be run.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from ..ir import Graph, Require, Size, Symbol
from ..ir import sizes as sz

# What is assumed, to schedule and to weigh by, of a size or a trip count that depends on data.
GUESSED_FROM_DATA = 64

# The values that are tried: all the small ones, and then round ones.
_VALUES = np.concatenate(
    [np.arange(1, 1 << 16), np.outer(1 << np.arange(12, 25), range(16, 32)).flat]
)


def meeting_rules(
    graph: Graph, sizes: Mapping[Symbol, int], wanted: Collection[Size] = ()
) -> dict[Symbol, int]:
    """`sizes`, changed one at a time for as long as that meets more of the graph's own rules.

    A size that depends on data is guessed, and follows only the rules that are about it alone.
    A body that would not run at `sizes` may have negative extents there, so it gets others.
    """
    guards = dict.fromkeys(node.op.guard for node in graph.nodes if isinstance(node.op, Require))
    rules = [g for g in guards if len(sz.symbols(g)) == 1 or sz.symbols(g) <= sizes.keys()]
    sizes = defaultdict(lambda: GUESSED_FROM_DATA, sizes)
    extents = dict.fromkeys(n for node in graph.nodes for x in node.outputs for n in x.shape)
    known = (n for n in extents if sz.symbols(n) <= sizes.keys())
    rules += [*wanted, *(n - 1 for n in known if sz.evaluate(n, sizes) < 0)]
    while broken := [rule for rule in rules if not _holds(rule, sizes)]:
        # Of two that would do, the later one gives way: a mask follows the tokens that it covers.
        involved = [symbol for symbol in reversed(sizes) if symbol in sz.symbols(*broken)]
        moves = ((symbol, _better(symbol, rules, sizes)) for symbol in involved)
        symbol, value = next((move for move in moves if move[1]), (None, 0))
        if symbol is None:
            break
        sizes[symbol] = value
    return sizes


def _better(symbol: Symbol, rules: Collection[Size], sizes: Mapping[Symbol, int]) -> int:
    """The nearest value that meets the most rules, or 0 if none meets more than the present one."""
    low, high = symbol.interval
    values = np.append(sizes[symbol], _VALUES[(low <= _VALUES) & (high >= _VALUES)])
    values = values[np.argsort(abs(values - sizes[symbol]), kind="stable")]
    own = (rule for rule in rules if symbol in sz.symbols(rule))
    best = np.argmax(sum(_holds(rule, {**sizes, symbol: values}) for rule in own))
    return int(values[best]) if best else 0


def _holds(rule: Size, sizes: Mapping[Symbol, int | np.ndarray]) -> np.ndarray:
    def leaf(x: int | Symbol) -> np.ndarray:
        return np.asarray(x if isinstance(x, int) else sizes[x], "float64")

    with np.errstate(all="ignore"):
        return sz.fold(rule, leaf, sz.ON_ARRAYS) >= 0
