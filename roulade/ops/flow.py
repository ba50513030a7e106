"""Building loops and branches from Python functions, and sizes that depend on data."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeAlias

from ..errors import ModelError, UnsupportedError
from ..ir import DataDim, Graph, If, Loop, Shape, Size, Symbol, Type, Value, building, emit
from ..ir.sizes import maximum, symbols
from .checks import require_equal
from .concatenation import pad
from .elementwise import as_value, cast, where
from .primitive import constant
from .views import known, reshape, select, unsqueeze, view

# From the carried values and this trip's slices, to the next carried values and this trip's rows.
ScanBody: TypeAlias = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]
# From the induction symbol and the carried values, to the same.
IndexedBody: TypeAlias = Callable[[Size, list[Value]], tuple[Sequence[Value], Sequence[Value]]]

_serial = count()


def scan(
    step: ScanBody,
    carried: Sequence[Value],
    sliced: Sequence[Value],
    trips: Size,
    reverse: bool = False,
) -> tuple[list[Value], list[Value]]:
    """A `Loop` over the first axis of `sliced`. Gives the last carried values, and the stacks."""
    for x in sliced:
        require_equal(x.shape[0], trips, f"a loop of {trips} trips cannot scan {x.type}")
    if trips == 1:
        after, rows = step(list(carried), [select(x, 0, 0) for x in sliced])
        return list(after), [unsqueeze(row, 0) for row in rows]
    body, varying = _body(step, carried, [Type(x.shape[1:], x.dtype) for x in sliced])
    results = emit(Loop(trips, len(carried), reverse, varying=varying), [*carried, *sliced], [body])
    return results[: len(carried)], results[len(carried) :]


def for_loop(
    step: IndexedBody, carried: Sequence[Value], trips: Size | None, conditional: bool = False
) -> tuple[list[Value], list[Value]]:
    """A `Loop` whose body knows its trip as a size. Gives the last carried values, and the stacks.

        for t in range(trips):
            if conditional and not carried[0]:
                break
            carried, rows = step(t, carried)

    `trips` is at least 0. A conditional loop may have None, and carries a bool scalar first.
    `step` is called again for each extent that turns out to change from trip to trip.
    """
    if trips == 1 and not conditional:
        after, rows = step(0, list(carried))
        return list(after), [unsqueeze(row, 0) for row in rows]
    index = induction_symbol(trips)
    body, varying = _body(lambda values, _: step(index.size, values), carried, [])
    rows = body.outputs[len(carried) :]
    if any(index in symbols(*row.shape) for row in rows):
        raise UnsupportedError("a loop cannot stack results whose shape changes from trip to trip")
    ran = _fresh() if conditional and rows else None
    loop = Loop(trips, len(carried), False, conditional, ran, varying, index)
    results = emit(loop, carried, [body])
    return results[: len(carried)], results[len(carried) :]


def induction_symbol(trips: Size | None) -> Symbol:
    """A new symbol for the index of a loop."""
    return Symbol(f"@{next(_serial)}", 0, None if trips is None or trips == 0 else trips - 1)


def while_loop(
    step: Callable[[Value, list[Value]], tuple[Value, Sequence[Value], Sequence[Value]]],
    start: Value,
    carried: Sequence[Value],
    limit: Value | Size | None = None,
) -> tuple[list[Value], list[Value]]:
    """Runs while a condition holds, which is `start` at first, and at most `limit` times.

    `step(trip, carried)` gives the next condition, the next carried values, and this trip's rows.
    The result is the last carried values, and the stacks, whose length depends on data.
    """
    bound = None if limit is None else reshape(as_value(limit, "int64"), ())

    def goes_on(condition: Value, trip: Value) -> Value:
        condition = _scalar(condition)
        return condition if bound is None else condition & (trip < cast(bound, "int64"))

    def counted(values: list[Value], _: list[Value]) -> tuple[list[Value], Sequence[Value]]:
        condition, after, rows = step(values[1], values[2:])
        trip = values[1] + 1
        return [goes_on(condition, trip), trip, *after], rows

    zero = constant(0, "int64")
    first = [goes_on(start, zero), zero, *carried]
    body, varying = _body(counted, first, [])
    ran = _fresh() if len(body.outputs) > len(first) else None
    trips = None if isinstance(limit, Value) else limit
    results = emit(
        Loop(trips, len(first), conditional=True, ran=ran, varying=varying), first, [body]
    )
    return results[2 : len(first)], results[len(first) :]


def cond(
    condition: Value, yes: Callable[[], Sequence[Value]], no: Callable[[], Sequence[Value]]
) -> list[Value]:
    """An `If`. With a constant condition, only the branch that runs is built."""
    condition = _scalar(condition)
    if (data := known(condition)) is not None:
        return list(yes() if data else no())
    first, second = Graph(), Graph()
    with building(first):
        first.outputs = list(yes())
    with building(second):
        second.outputs = list(no())
    return choose(condition, first, second, data_dim)


def check_branches(yes: Graph, no: Graph) -> None:
    """Raises if one node cannot give the results of both."""
    _check_alike(no.outputs, yes.outputs, "the branches of a condition give")
    for branch in yes, no:
        _check_contained(branch, branch.outputs)


def choose(
    condition: Value, yes: Graph, no: Graph, as_size: Callable[[Value], Size]
) -> list[Value]:
    """An `If` of two graphs. A result whose extent differs is padded, and then cut back."""
    check_branches(yes, no)
    pairs = [
        list(zip(a.shape, b.shape, strict=True))
        for a, b in zip(yes.outputs, no.outputs, strict=True)
    ]

    def padded(x: Value, extents: list[tuple[Size, Size]]) -> Value:
        return pad(x, [(0, maximum(*both) - n) for both, n in zip(extents, x.shape, strict=True)])

    def taken(a: Size, b: Size) -> Size:
        return a if a == b else as_size(where(condition, as_value(a, "int64"), b))

    for branch in yes, no:
        with building(branch):
            branch.outputs = list(map(padded, branch.outputs, pairs))
    results = zip(emit(If(), [condition], [yes, no]), pairs, strict=True)
    return [
        view(x, [taken(*both) for both in extents], lambda *index: index) for x, extents in results
    ]


def data_dim(x: Value) -> Size:
    """An integer scalar, at least 0, as a size. Unless it is a constant, this needs the VM."""
    if (data := known(x)) is not None:
        return int(data.item())
    size = _fresh()
    emit(DataDim(size), [reshape(cast(x, "int64"), ())])
    return size


def depends_on_data(*sizes: Size) -> bool:
    return any(symbol.name.startswith("?") for symbol in symbols(*sizes))


def _fresh() -> Size:
    return Symbol(f"?{next(_serial)}", 0).size


def _scalar(condition: Value) -> Value:
    return reshape(cast(condition, "bool"), ())


def _body(step: ScanBody, carried: Sequence[Value], slices: Sequence[Type]) -> tuple[Graph, Shape]:
    """A loop's body, and the extents that change from trip to trip, each of which takes a retry."""
    types, varying = [x.type for x in carried], list[Size]()
    while True:
        body = Graph([Value(*type_) for type_ in (*types, *slices)])
        with building(body):
            after, rows = step(body.inputs[: len(types)], body.inputs[len(types) :])
        _check_alike(after, carried, "one trip of a loop and the next carry")
        found = len(varying)
        for k, new in enumerate(after):
            pairs = zip(types[k].shape, new.shape, strict=True)
            shape = tuple(n if n == m or n in varying else _fresh() for n, m in pairs)
            varying += (n for n in shape if n not in types[k].shape)
            types[k] = Type(shape, new.dtype)
        if len(varying) == found:
            body.outputs = [*after, *rows]
            _check_contained(body, rows, varying)
            return body, tuple(varying)


def _check_alike(values: Sequence[Value], like: Sequence[Value], what: str) -> None:
    if [x.dtype for x in values] != [x.dtype for x in like]:
        raise ModelError(f"{what} different types: {list(like)} and {list(values)}")
    if [x.rank for x in values] != [x.rank for x in like]:
        raise UnsupportedError(f"{what} different ranks: {list(like)} and {list(values)}")


def _check_contained(body: Graph, results: Sequence[Value], varying: Sequence[Size] = ()) -> None:
    inner = {*symbols(*varying), *(symbol for node in body.nodes for symbol in node.op.defines())}
    if any(not inner.isdisjoint(symbols(*x.shape)) for x in results):
        raise UnsupportedError("a size that depends on data cannot leave its loop or branch")
