"""Linear systems, on the last two axes. Each is a loop over rows, for a whole batch at once."""

from ..ir import Size, Value
from ..ir.sizes import minimum
from .checks import require_equal
from .concatenation import concat, pad
from .contraction import matmul
from .elementwise import absolute, arange, as_value, cast, equal, positions, sqrt, where
from .lookups import take_along
from .loops import for_loop
from .primitive import static
from .reductions import arg_reduce
from .views import (
    broadcast_shapes,
    broadcast_to,
    flip,
    move_axis,
    narrow,
    select,
    split,
    swap_axes,
    unsqueeze,
    view,
)

_BLOCK = 16  # The most rows of a triangle for one loop. Between blocks, a matmul does the work.
# Each block has kernels to compile. A large triangle is worth twice as many.
_BLOCKS, _LARGE = 8, 512
_PANEL = 32  # The fewest columns that are factored at a time, in a matrix of over twice as many.


def solve_triangular(a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """The x of `a @ x = b`. It reads one triangle of `a`, and with `unit` not its diagonal."""
    n = _order(a)
    require_equal(b.shape[-2], n, f"{a.type} and {b.type} are no linear system")
    b = broadcast_to(b, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), n, b.shape[-1]))
    if 0 in b.shape:
        return b
    if upper:
        return flip(solve_triangular(flip(flip(a, -1), -2), flip(b, -2), False, unit), -2)
    if not isinstance(n, int):
        return _substitute(a, b, unit)
    blocks = _BLOCKS * (2 if n >= _LARGE else 1)
    return concat(_by_halves(a, b, unit, max(_BLOCK, -(-n // blocks))), -2)


def _by_halves(a: Value, b: Value, unit: bool, width: int) -> list[Value]:
    """The solution, in blocks of `width` rows. The upper half's is taken from the lower half."""
    n = a.shape[-1]
    assert isinstance(n, int)
    if n <= width:
        return [_substitute(a, b, unit)]
    half = -(-n // (2 * width)) * width
    top, bottom = split(a, -2, [half, n - half])
    (first, rest), (left, right) = (
        split(b, -2, [half, n - half]),
        split(bottom, -1, [half, n - half]),
    )
    solved = _by_halves(narrow(top, -1, 0, half), first, unit, width)
    return solved + _by_halves(right, rest - matmul(left, concat(solved, -2)), unit, width)


def _substitute(a: Value, b: Value, unit: bool) -> Value:
    """Each row, once solved, is taken from all. Those above it are no longer read."""

    def step(i: Size, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        column, row = narrow(a, -1, i, 1), narrow(carried[0], -2, i, 1)
        row = row if unit else row / narrow(column, -2, i, 1)
        return [carried[0] - column * row], [select(row, -2, 0)]

    return move_axis(for_loop(step, [b], _order(a))[1][0], 0, -2)


def cholesky(a: Value) -> Value:
    """The lower factor, from the lower triangle. Its diagonal is not positive where `a` is not."""
    n, width = _order(a), _panel_width(a)
    if width is None:
        return _cholesky_panel(a)
    assert isinstance(n, int)
    panels = []
    for done in range(0, n, width):
        own = min(width, n - done)
        panel, left = _cholesky_panel(narrow(a, -1, 0, own)), n - done - own
        panels.append(pad(panel, [*[(0, 0)] * (a.rank - 2), (done, 0), (0, 0)]))
        if left:
            below = narrow(panel, -2, own, left)
            a = narrow(narrow(a, -1, own, left), -2, own, left) - matmul(below, swap_axes(below))
    return concat(panels, -1)


def _cholesky_panel(a: Value) -> Value:
    """The first columns of the factor, from as many of the matrix."""
    n = a.shape[-1]

    def step(i: Size, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        column = narrow(carried[0], -1, i, 1)
        column = where(positions(a.shape, -2) >= i, column / sqrt(narrow(column, -2, i, 1)), 0)
        return [carried[0] - column * swap_axes(narrow(column, -2, 0, n))], [select(column, -1, 0)]

    return a if 0 in a.shape else move_axis(for_loop(step, [a], n)[1][0], 0, -1)


def _panel_width(a: Value) -> int | None:
    """None if the matrix is factored whole."""
    m, n = a.shape[-2:]
    if 0 in a.shape or not (isinstance(m, int) and isinstance(n, int)) or min(m, n) <= 2 * _PANEL:
        return None
    return -(-min(m, n) // (_BLOCKS * _PANEL)) * _PANEL


def lu_factor(a: Value) -> tuple[Value, Value]:
    """L and U in one matrix, by partial pivoting, and the row that each step swapped in."""
    width = _panel_width(a)
    return _eliminate(a) if width is None else _lu_by_panels(a, width)


def _lu_by_panels(a: Value, width: int) -> tuple[Value, Value]:
    """One matmul takes a panel from the rest. The swaps of each then apply to the other."""
    m, n = static(a.shape[-2:])
    if min(m, n) <= width:
        return _eliminate(a)
    left, right = split(a, -1, [width, n - width])
    panel, first = _eliminate(left)
    corner, lower = split(panel, -2, [width, m - width])
    top, bottom = split(_with_swaps(right, first), -2, [width, m - width])
    upper = _substitute(corner, top, unit=True)
    rest, later = _lu_by_panels(bottom - matmul(lower, upper), width)
    halves = concat([corner, upper], -1), concat([_with_swaps(lower, later), rest], -1)
    return concat(halves, -2), concat([first, later + width], -1)


def _with_swaps(a: Value, pivots: Value) -> Value:
    return take_along(a, unsqueeze(permutation(pivots, a.shape[-2]), -1), -2)


def _eliminate(a: Value) -> tuple[Value, Value]:
    steps = minimum(*a.shape[-2:])
    rows, columns = positions(a.shape, -2), positions(a.shape, -1)

    def step(i: Size, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        sizes = where(rows >= i, absolute(narrow(carried[0], -1, i, 1)), -1)
        best = arg_reduce("max", sizes, -2, keep=True)
        x = take_along(carried[0], _swapped(rows, i, best), -2)
        column, row = narrow(x, -1, i, 1), narrow(x, -2, i, 1)
        pivot = narrow(row, -1, i, 1)
        factors = column / where(equal(pivot, 0), 1, pivot)
        below = where(equal(columns, i), factors, x - factors * row)
        return [where((rows > i) & (columns >= i), below, x)], [select(select(best, -1, 0), -1, 0)]

    if 0 in a.shape:
        return a, broadcast_to(as_value(0, "int64"), (*a.shape[:-2], steps))
    (factored,), (pivots,) = for_loop(step, [a], steps)
    return factored, move_axis(pivots, 0, -1)


def signed_pivots(factored: Value, pivots: Value) -> Value:
    """U's diagonal, negated at each step that swapped rows. Its product is the determinant."""
    stayed = equal(pivots, positions(pivots.shape, -1))
    return where(stayed, diagonal(factored), -diagonal(factored))


def diagonal(a: Value) -> Value:
    return view(a, (*a.shape[:-2], minimum(*a.shape[-2:])), lambda *i: (*i, i[-1]))


def permutation(pivots: Value, n: Size) -> Value:
    """From `lu_factor`'s swaps, the row of the matrix that each row of the factors stands for."""

    def step(i: Size, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        order = _swapped(positions(carried[0].shape, -1), i, narrow(pivots, -1, i, 1))
        return [take_along(carried[0], order, -1, wrap=False)], []

    first = broadcast_to(arange(n), (*pivots.shape[:-1], n))
    return first if 0 in pivots.shape else for_loop(step, [first], pivots.shape[-1])[0][0]


def lu_solve(factored: Value, pivots: Value, b: Value, transposed: bool = False) -> Value:
    """The x of `a @ x = b`, or of `a.T @ x = b`, from the factors of `a`."""
    n = _order(factored)
    shape = (*broadcast_shapes(factored.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    b, order = broadcast_to(b, shape), unsqueeze(permutation(pivots, n), -1)
    if 0 in shape:
        return b
    if transposed:
        y = solve_triangular(swap_axes(factored), b, upper=False)
        y = solve_triangular(swap_axes(factored), y, upper=True, unit=True)
        return matmul(cast(equal(swap_axes(order), unsqueeze(arange(n), 1)), y.dtype), y)
    y = take_along(b, broadcast_to(order, (*shape[:-1], 1)), -2)
    return solve_triangular(factored, solve_triangular(factored, y, False, unit=True), upper=True)


def _swapped(places: Value, i: Size, other: Value) -> Value:
    return where(equal(places, i), other, where(equal(places, other), as_value(i, "int64"), places))


def _order(a: Value) -> Size:
    require_equal(a.shape[-2], a.shape[-1], f"{a.type} is not square")
    return a.shape[-1]
