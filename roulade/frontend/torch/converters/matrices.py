"""Linear systems, inverses and determinants, and the matmul of a mixture of experts."""

import math

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ....ir.sizes import minimum
from ....ops import solvers
from ....ops.flow import require_true
from ..registry import converts
from ..scalars import Operand
from .layers import addmm


@converts("addbmm")
def addbmm(bias: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    depth = a.shape[0] * a.shape[2]
    rows = ops.reshape(ops.move_axis(a, 0, 1), (a.shape[1], depth))
    return addmm(bias, rows, ops.reshape(b, (depth, b.shape[2])), beta=beta, alpha=alpha)


@converts("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(x: Value, weights: Value, ends: Value | None) -> Value:
    """The rows up to each of `ends` meet the next weight. Only the weights in use are read."""
    if ends is None or (x.rank, weights.rank) != (2, 3):
        raise UnsupportedError("only the rows of a matrix can be grouped")
    ends = ops.cast(ends, "int64")
    starts = ops.narrow(ops.pad(ends, [(1, 0)]), 0, 0, ends.count)
    used = ops.ravel(ops.nonzero(ends - starts))

    def step(trip: Size, done: list[Value]) -> tuple[list[Value], list[Value]]:
        group = ops.data_dim(ops.select(used, 0, trip))
        start, count = (ops.data_dim(ops.select(v, 0, group)) for v in (starts, ends - starts))
        y = ops.matmul(ops.narrow(x, 0, start, count), ops.select(weights, 0, group))
        return [ops.concat([done[0], y], 0)], []

    (y,), _ = ops.for_loop(step, [ops.full((0, weights.shape[2]), 0, x.dtype)], used.count)
    ops.require(y.shape[0], x.shape[0], "the groups have more rows than the matrix")
    return ops.narrow(ops.pad(y, [(0, x.shape[0] - y.shape[0]), (0, 0)]), 0, 0, x.shape[0])


@converts("linalg_solve_triangular")
def solve_triangular(a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    if left:
        return solvers.solve_triangular(a, b, upper, unitriangular)
    x = solvers.solve_triangular(ops.swap_axes(a), ops.swap_axes(b), not upper, unitriangular)
    return ops.swap_axes(x)


@converts("triangular_solve")
def triangular_solve(b: Value, a: Value, upper: bool, transposed: bool, unit: bool) -> list[Value]:
    x = solvers.solve_triangular(
        ops.swap_axes(a) if transposed else a, b, upper != transposed, unit
    )
    return [x, ops.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))]


@converts("linalg_cholesky_ex")
def cholesky_ex(a: Value, *, upper: bool, check_errors: bool) -> list[Value]:
    factor = solvers.cholesky(ops.swap_axes(a) if upper else a)
    info = _info(~(solvers.diagonal(factor) > 0), check_errors)
    return [ops.swap_axes(factor) if upper else factor, info]


@converts("cholesky")
def cholesky(a: Value, upper: bool) -> Value:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


@converts("cholesky_solve")
def cholesky_solve(b: Value, factor: Value, upper: bool) -> Value:
    lower = ops.swap_axes(factor) if upper else factor
    y = solvers.solve_triangular(lower, b, upper=False)
    return solvers.solve_triangular(ops.swap_axes(lower), y, upper=True)


@converts("cholesky_inverse")
def cholesky_inverse(factor: Value, upper: bool) -> Value:
    return cholesky_solve(_eye(factor.shape[-1], factor.dtype), factor, upper)


@converts("linalg_lu_factor_ex")
def lu_factor(a: Value, *, check_errors: bool) -> list[Value]:
    """The pivots count from 1, as in LAPACK."""
    factored, pivots = solvers.lu_factor(a)
    info = _info(ops.equal(solvers.diagonal(factored), 0), check_errors)
    return [factored, ops.cast(pivots + 1, "int32"), info]


@converts("linalg_lu_solve")
def lu_solve(factored: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool) -> Value:
    x = solvers.lu_solve(factored, _swaps(pivots), b if left else ops.swap_axes(b), adjoint == left)
    return x if left else ops.swap_axes(x)


@converts("lu_unpack")
def lu_unpack(factored: Value, pivots: Value) -> list[Value]:
    m, n = factored.shape[-2:]
    lower, upper = (ops.narrow(factored, axis, 0, minimum(m, n)) for axis in (-1, -2))
    below = ops.positions(lower.shape, -2) - ops.positions(lower.shape, -1)
    order = solvers.permutation(_swaps(pivots), m)
    places = ops.equal(ops.unsqueeze(order, -2), ops.unsqueeze(ops.arange(m), 1))
    return [
        ops.cast(places, factored.dtype),
        ops.where(below > 0, lower, ops.cast(ops.equal(below, 0), lower.dtype)),
        ops.where(ops.positions(upper.shape, -2) <= ops.positions(upper.shape, -1), upper, 0),
    ]


@converts("linalg_lu")
def lu(a: Value) -> list[Value]:
    return lu_unpack(*lu_factor(a, check_errors=False)[:2])


@converts("_linalg_solve_ex")
def solve(a: Value, b: Value, *, left: bool, check_errors: bool) -> list[Value]:
    factored, pivots, info = lu_factor(a, check_errors=check_errors)
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    x = lu_solve(
        factored, pivots, ops.unsqueeze(b, -1) if is_vector else b, left=left, adjoint=False
    )
    return [ops.select(x, -1, 0) if is_vector else x, factored, pivots, info]


@converts("linalg_inv_ex")
def inverse(a: Value, *, check_errors: bool) -> list[Value]:
    factored, pivots, info = lu_factor(a, check_errors=check_errors)
    return [lu_solve(factored, pivots, _eye(a.shape[-1], a.dtype), left=True, adjoint=False), info]


@converts("_linalg_det")
def determinant(a: Value) -> list[Value]:
    factored, pivots, _ = lu_factor(a, check_errors=False)
    x = solvers.signed_pivots(factored, _swaps(pivots))
    return [ops.reduce("prod", x, -1), factored, pivots]


@converts("_linalg_slogdet")
def log_determinant(a: Value) -> list[Value]:
    factored, pivots, _ = lu_factor(a, check_errors=False)
    x = solvers.signed_pivots(factored, _swaps(pivots))
    sign = ops.reduce("prod", ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype), -1)
    return [sign, ops.sum_of(ops.log(ops.absolute(x)), -1), factored, pivots]


# PyTorch's decompositions of these would drop their checks.
converts("linalg_cholesky")(lambda a, *, upper: cholesky(a, upper))
converts("linalg_inv")(lambda a: inverse(a, check_errors=True)[0])
converts("linalg_lu_factor")(lambda a: lu_factor(a, check_errors=True)[:2])


@converts("linalg_solve")
def checked_solve(a: Value, b: Value, *, left: bool) -> Value:
    return solve(a, b, left=left, check_errors=True)[0]


@converts("linalg_matrix_exp")
def matrix_exp(a: Value) -> Value:
    """Halves each matrix to a norm of at most 1, sums Taylor's series, and squares it back."""
    if 0 in a.shape:
        return a
    x = ops.cast(a, "float64")  # Each squaring doubles the error.
    norm = ops.max_of(ops.sum_of(ops.absolute(x), -2, keep=True), -1, keep=True)
    halvings = ops.where((norm > 1) & (norm < math.inf), ops.apply("log2", norm), 0)
    halvings = ops.apply("ceil", halvings)
    x, eye = x * ops.apply("pow", 0.5, halvings), _eye(a.shape[-1], x.dtype)
    y = ops.broadcast_to(eye, a.shape)
    for k in range(18 if a.dtype == "float64" else 12, 0, -1):
        y = eye + ops.matmul(x, y) / k

    def square(trip: Size, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        return [ops.where(halvings > trip, ops.matmul(carried[0], carried[0]), carried[0])], []

    trips = ops.data_dim(ops.cast(ops.max_of(halvings), "int64"))
    return ops.cast(ops.for_loop(square, [y], trips)[0][0], a.dtype)


def _info(fails: Value, is_checked: bool) -> Value:
    """The first step that failed, counted from 1, or 0."""
    first = ops.min_of(ops.where(fails, ops.positions(fails.shape, -1), 2**31 - 1), -1)
    info = ops.cast(ops.where(first < 2**31 - 1, first + 1, 0), "int32")
    if is_checked:
        require_true(ops.equal(info, 0), "a matrix is singular, or not positive definite")
    return info


def _swaps(pivots: Value) -> Value:
    """LAPACK's pivots as `solvers` takes them."""
    return ops.cast(pivots, "int64") - 1


def _eye(n: Size, dtype: str) -> Value:
    return ops.cast(ops.equal(ops.unsqueeze(ops.arange(n), 1), ops.arange(n)), dtype)
