"""The discrete Fourier transform, of any length, made of matmuls.

A short transform is one matmul. One of n1 * n2 points is n2 transforms of n1 points, a twiddle, and
n1 transforms of n2 points (Cooley and Tukey). A length with no small factor, or a symbolic one,
becomes a convolution of a length that has them (Bluestein).
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ..ir import Size, Value
from ..ir.sizes import ceildiv, minimum
from .checks import require
from .concatenation import concat, pad
from .contraction import matmul
from .elementwise import apply, arange, cast, equal, fmod, where
from .elementwise import minimum as lesser
from .primitive import constant
from .reductions import widened
from .views import copy, move_axis, narrow, reshape, split, swap_axes, unsqueeze

Parts: TypeAlias = Sequence[Value]  # The real part, and the imaginary one if there is any.

_DIRECT = 128  # The most points for one matmul, unless the length has no factor up to `_RADIX`.
_DIRECT_PRIME = 512
_RADIX = 64
_SYMBOLIC_RADIX = 32


def dft(
    x: Parts, axis: int, length: Size, inverse: bool = False, onesided: bool = False
) -> list[Value]:
    """The transform of `x`, cut or padded to `length`. It is not scaled in either direction.

    `onesided` gives only the bins up to the middle one. With `inverse` it takes those, and gives
    the real signal alone.
    """
    require(1, length, f"{length} is not the length of a transform")
    half, to_real = length // 2 + 1, inverse and onesided
    used = minimum(x[0].shape[axis], half if to_real else length)
    rows = [narrow(move_axis(widened(part), axis, -1), -1, 0, used) for part in x]
    if to_real:  # A bin that is not its own mirror image stands for that too.
        is_own = _is_own_mirror(used, length)
        rows = [where(is_own, 0 if k else part, part * 2) for k, part in enumerate(rows)]
    bins = half if onesided and not inverse else length
    y = _transform(rows, length, bins, 1 if inverse else -1, to_real)
    if len(x) == 1 and not to_real:  # Exactly, so that the angle of such a bin is 0 or pi.
        y[1] = where(_is_own_mirror(bins, length), 0, y[1])
    return [cast(move_axis(part, -1, axis), x[0].dtype) for part in y]


def _is_own_mirror(bins: Size, length: Size) -> Value:
    return equal(arange(bins), 0) | equal(arange(bins) * 2, length)


def _transform(x: Parts, n: Size, bins: Size, sign: int, to_real: bool = False) -> list[Value]:
    """The first `bins` of `n`, along the last axis, which may lack trailing zeros."""
    if not isinstance(n, int):
        return _bluestein(x, n, bins, sign)[: 2 - to_real]
    radix = _radix(n)
    if n <= (_DIRECT if radix > 1 else _DIRECT_PRIME):
        return _direct(x, n, bins, sign, to_real)
    if radix == 1:
        return _bluestein(x, n, bins, sign)[: 2 - to_real]
    first = _first_stage(x, radix, n // radix, sign)
    return _in_order(_transform(first, n // radix, ceildiv(bins, radix), sign, to_real), bins)


def _radix(n: int) -> int:
    """The factor that is nearest the square root, which makes the two stages' sum least."""
    factors = [k for k in range(2, _RADIX + 1) if n % k == 0 and k < n]
    return min(factors, key=lambda k: k + n // k, default=1)


def _direct(x: Parts, n: Size, bins: Size, sign: int, to_real: bool = False) -> list[Value]:
    points = x[0].shape[-1]
    if isinstance(n, int):  # The matrix is a constant, even if the signal's length is not.
        points = points if isinstance(points, int) else n
        x = [_padded(part, points) for part in x]
    cos, sin = _roots(points, bins, n, sign, x[0].dtype)
    blocks = [[cos, sin], [-sin, cos]][: len(x)]
    matrix = concat([concat(row[: 2 - to_real], 1) for row in blocks], 0)
    return list(split(matmul(concat(x, -1), matrix), -1, [bins] * (2 - to_real)))


def _first_stage(x: Parts, n1: int, n2: Size, sign: int) -> list[Value]:
    """From x[j1 * n2 + j2] to the twiddled [k1, j2], whose rows remain to be transformed."""
    *batch, points = x[0].shape
    rows = -(-points // n2) if isinstance(points, int) and isinstance(n2, int) else n1
    columns = [swap_axes(reshape(_padded(part, rows * n2), (*batch, rows, n2))) for part in x]
    y = _times(_direct(columns, n1, n1, sign), _roots(n2, n1, n1 * n2, sign, x[0].dtype))
    return [swap_axes(part) for part in y]


def _in_order(y: Parts, bins: Size) -> list[Value]:
    """From [k1, k2] to the bin k1 + n1 * k2. A copy transposes in registers, as no view would."""
    *batch, n1, n2 = y[0].shape
    return [narrow(reshape(copy(swap_axes(part)), (*batch, n1 * n2)), -1, 0, bins) for part in y]


def _bluestein(x: Parts, n: Size, bins: Size, sign: int) -> list[Value]:
    """Since 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution with a chirp."""
    r, dtype = _SYMBOLIC_RADIX, x[0].dtype
    rest = ceildiv(2 * n - 1, r * r)
    if isinstance(rest, int) and rest > _DIRECT:
        rest = 1 << (rest - 1).bit_length()
    m = r * r * rest

    def chirp(j: Value, sign: int) -> list[Value]:
        return _turned(j * j, 2 * n, sign, dtype)

    def transform(x: Parts, bins: Size, sign: int) -> list[Value]:
        if isinstance(m, int):
            return _transform(x, m, bins, sign)
        twice = _first_stage(_first_stage(x, r, r * rest, sign), r, rest, sign)
        return _in_order(_in_order(_direct(twice, rest, rest, sign), r * rest), bins)

    if isinstance(n, int) and isinstance(m, int):  # It may be too large to fold.
        j = np.minimum(np.arange(m), m - np.arange(m))
        spectrum = np.fft.fft(np.exp(-sign * 1j * np.pi * (j * j % (2 * n)) / n), norm="forward")
        kernel = [constant(part.astype(dtype)) for part in (spectrum.real, spectrum.imag)]
    else:
        mirrored = chirp(lesser(arange(m), m - arange(m)), -sign)
        kernel = [part / m for part in transform(mirrored, m, -1)]
    signal = transform(_times(x, chirp(arange(x[0].shape[-1]), sign)), m, -1)
    convolved = transform(_times(signal, kernel), bins, 1)
    return _times(convolved, chirp(arange(bins), sign))


def _roots(rows: Size, columns: Size, n: Size, sign: int, dtype: str) -> list[Value]:
    """The matrix exp(sign * 2 pi i * row * column / n)."""
    if isinstance(rows, int) and isinstance(columns, int):
        return _turned(constant(np.outer(np.arange(rows), np.arange(columns))), n, sign, dtype)
    return _turned(unsqueeze(arange(rows), 1) * arange(columns), n, sign, dtype)


def _turned(steps: Value, n: Size, sign: int, dtype: str) -> list[Value]:
    """exp(sign * 2 pi i * steps / n). Whole turns are taken away in integers."""
    if steps.data is not None and isinstance(n, int):
        roots = np.exp(sign * 2j * np.pi * (steps.data % n) / n).round(15)  # Zeros are exact.
        return [constant(part.astype(dtype)) for part in (roots.real, roots.imag)]
    angles = cast(fmod(steps + n // 2, n) - n // 2, dtype) / n * (sign * 2 * math.pi)
    return [apply("cos", angles), apply("sin", angles)]


def _times(a: Parts, b: Parts) -> list[Value]:
    if len(a) == 1:
        return [a[0] * b[0], a[0] * b[1]]
    return [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]


def _padded(x: Value, length: Size) -> Value:
    if x.shape[-1] == length:
        return x
    y = pad(x, [*[(0, 0)] * (x.rank - 1), (0, length - x.shape[-1])])
    return narrow(y, -1, 0, length)
