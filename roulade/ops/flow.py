"""Building branches from Python functions, and the sizes that only a running program knows."""

import re
from collections.abc import Callable, Sequence
from itertools import count

from ..errors import ModelError, UnsupportedError
from ..ir import DataDim, Graph, If, Require, Size, Symbol, Value, building, emit
from ..ir.control import Join
from ..ir.ranges import if_positive
from ..ir.sizes import symbols
from .arithmetic import known_size
from .checks import require
from .elementwise import as_value, cast, where
from .reductions import reduce
from .views import reshape

_serial = count()


def induction_symbol(trips: Size | None) -> Symbol:
    """A new symbol for the index of a loop."""
    high = None if trips is None or trips == 0 else if_positive(trips) - 1
    return Symbol(f"trip@{next(_serial)}", 0, high)


def cond(
    condition: Value, yes: Callable[[], Sequence[Value]], no: Callable[[], Sequence[Value]]
) -> list[Value]:
    """An `If`. With a constant condition, only the branch that runs is built."""
    condition = as_condition(condition)
    if isinstance(truth := known_size(condition), int):
        return list(yes() if truth else no())
    first, second = Graph(), Graph()
    with building(first):
        first.outputs = list(yes())
    with building(second):
        second.outputs = list(no())
    return choose(condition, first, second)


def require_true(condition: Value, message: str) -> None:
    """Ends the call with `message` unless every element is true."""
    cond(reduce("min", cast(condition, "bool")), list, lambda: emit(Require(-1, message), []))


def check_branches(yes: Graph, no: Graph) -> None:
    """Raises if one node cannot give the results of both."""
    check_alike(no.outputs, yes.outputs, "the branches of a condition give")


def choose(condition: Value, yes: Graph, no: Graph) -> list[Value]:
    """An `If` of two graphs.

    An extent that differs between them is a size like any other if the condition follows from
    sizes. Otherwise, or if it comes from data within a branch, it is a new symbol.
    """
    check_branches(yes, no)
    inner = inner_sizes(yes, ()) | inner_sizes(no, ())
    joins, varying = dict[tuple[Size, Size], Size](), list[Size]()
    for x, y in zip(yes.outputs, no.outputs, strict=True):
        for a, b in zip(x.shape, y.shape, strict=True):
            if a == b or (a, b) in joins:
                continue
            outer = inner.isdisjoint(symbols(a, b))
            extent = known_size(where(condition, as_value(a, "int64"), b)) if outer else None
            if extent is None:
                varying.append(extent := new_size())
            joins[a, b] = extent
    op = If(tuple(Join(*pair, extent) for pair, extent in joins.items()), tuple(varying))
    return emit(op, [condition], [yes, no])


def data_dim(x: Value) -> Size:
    """An integer scalar, at least 0, as a size. It is measured, unless it is known."""
    if (found := known_size(x)) is not None:
        require(0, found, f"a size cannot be {found}")
        return found
    size = new_size()
    emit(DataDim(size), [reshape(cast(x, "int64"), ())])
    return size


def depends_on_data(*sizes: Size) -> bool:
    return any(symbol.name.startswith("?") for symbol in symbols(*sizes))


def sizes_from_now() -> Callable[[Size], bool]:
    """A test of whether a size mentions an index, or a size from data, that is yet to be made."""
    now = next(_serial)

    def is_later(symbol: Symbol) -> bool:
        made = re.fullmatch(r"(?:\?|trip@)(\d+)", symbol.name)
        return made is not None and int(made[1]) > now

    return lambda size: any(map(is_later, symbols(size)))


def new_size() -> Size:
    return Symbol(f"?{next(_serial)}", 0).size


def as_condition(condition: Value) -> Value:
    return reshape(cast(condition, "bool"), ())


def check_alike(values: Sequence[Value], like: Sequence[Value], what: str) -> None:
    if [x.dtype for x in values] != [x.dtype for x in like]:
        raise ModelError(f"{what} different types: {list(like)} and {list(values)}")
    if [x.rank for x in values] != [x.rank for x in like]:
        raise UnsupportedError(f"{what} different ranks: {list(like)} and {list(values)}")


def inner_sizes(body: Graph, varying: Sequence[Size]) -> set[Symbol]:
    """The sizes from data that may differ from one run of a body to the next."""
    return {*symbols(*varying), *(symbol for node in body.nodes for symbol in node.op.defines())}
