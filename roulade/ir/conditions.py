"""The rules about sizes that a call of a program must meet, as text."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from .control import Require
from .graph import Program
from .probing import probes
from .sizes import Size, Symbol, evaluate, symbols


def conditions_of(program: Program) -> list[str]:
    """A rule that the compiler could not prove is left out if the others seem to imply it."""
    extents = (n for x in program.state_inputs for n in x.shape)
    start = dict.fromkeys(symbols(*extents), 1) | program.sizes
    found, listed = list(_ranges(program)), list[Size]()
    for rule in dict.fromkeys(n.op for n in program.graph.nodes if isinstance(n.op, Require)):
        if symbols(rule.guard) <= start.keys() and any(
            not _holds(rule.guard, point) and all(_holds(other, point) for other in listed)
            for point in _points(rule.guard, start)
        ):
            found.append(rule.message)
            listed.append(rule.guard)
    return list(dict.fromkeys(found))


def as_range(guard: Size) -> str | None:
    """Such as "T <= 512", if the rule only bounds one size. Whether 0 is served is not told."""
    if len(found := symbols(guard)) != 1:
        return None
    (symbol,) = found
    values = sorted(filter(None, probes(1, symbol, [str(guard)])))
    turns = [
        (a, b)
        for a, b in pairwise(values)
        if _holds(guard, {symbol: a}) != _holds(guard, {symbol: b})
    ]
    bounds = [f"<= {a}" if _holds(guard, {symbol: a}) else f">= {b}" for a, b in turns]
    is_range = [bound[0] for bound in bounds] in (["<"], [">"], [">", "<"])
    is_exact = all(b == a + 1 for a, b in turns)
    return " and ".join(f"{symbol} {x}" for x in bounds) if is_range and is_exact else None


def _ranges(program: Program) -> Iterator[str]:
    for symbol in program.sizes:
        yield from [f"{symbol} >= {symbol.low}"] * (symbol.interval[0] > 1)
        yield from [f"{symbol} <= {symbol.high}"] * (symbol.high is not None)


def _points(guard: Size, start: Mapping[Symbol, int]) -> Iterator[dict[Symbol, int]]:
    """Each size moves alone, and with the others of its value, to which a rule may tie it."""
    for symbol in symbols(guard):
        peers = [other for other in start if start[other] == start[symbol]]
        for n in probes(start[symbol], symbol, [str(guard)]):
            yield {**start, symbol: n}
            yield {**start, **{s: n for s in peers if s.interval[0] <= n <= s.interval[1]}}


def _holds(guard: Size, point: Mapping[Symbol, int]) -> bool:
    return evaluate(guard, point) >= 0
