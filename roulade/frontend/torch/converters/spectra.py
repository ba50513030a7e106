"""Fourier transforms, and the complex arithmetic that usually stands around them.

A complex tensor is two real ones, and exists only inside a model. A transform is a matmul,
which suits the short frames of a spectrogram.
"""

from collections.abc import Sequence

import numpy as np
from torch.fx import Node

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ..dtypes import Complex
from ..registry import converts, converts_by_parts
from ..scalars import Operand, as_tensor
from . import arithmetic, creation, indexing, reductions, views

# The matrices of a transform of this length take 134 MB.
_LONGEST = 4096

converts_by_parts(
    *(views.reshape, views.flatten, views.unflatten, views.permute, views.transpose, views.flip),
    *(views.reverse_axes, views.unsqueeze, views.squeeze, views.expand, views.slice_, views.select),
    *(views.narrow, views.unbind, views.split, views.split_with_sizes, views.chunk),
    *(creation.identity, indexing.index, indexing.index_select, reductions.mean),
)


@converts("_fft_r2c", on_complex=True)
def fft_of_real(x: Value, dims: Sequence[int], norm: int, onesided: bool) -> Complex:
    length = _length(x.shape[dims[-1]])
    waves = _waves(length, norm, -1)[:, : length // 2 + 1 if onesided else length]
    y = Complex(_along(x, dims[-1], waves.real), _along(x, dims[-1], waves.imag))
    return fft(y, dims[:-1], norm, True)


@converts("_fft_c2c", on_complex=True)
def fft(x: Complex, dims: Sequence[int], norm: int, forward: bool) -> Complex:
    for dim in dims:
        waves = _waves(_length(x.real.shape[dim]), norm, -1 if forward else 1)
        x = Complex(_real_part(x, dim, waves), _real_part(x, dim, -1j * waves))
    return x


@converts("_fft_c2r", on_complex=True)
def fft_to_real(x: Complex, dims: Sequence[int], norm: int, length: Size) -> Value:
    length = _length(length)
    waves = _waves(length, norm, 1)[: length // 2 + 1]
    waves[1 : (length + 1) // 2] *= 2  # These stand for their mirror images too.
    x = fft(x, dims[:-1], norm, False)
    parts = (ops.narrow(part, dims[-1], 0, len(waves)) for part in (x.real, x.imag))
    return _real_part(Complex(*parts), dims[-1], waves)


@converts("complex", on_complex=True)
def from_parts(real: Value, imag: Value) -> Complex:
    shape = ops.broadcast_shapes(real.shape, imag.shape)
    return Complex(ops.broadcast_to(real, shape), ops.broadcast_to(imag, shape))


@converts("_to_copy", on_complex=True)
def to(x: Complex | Value, *, dtype: str, node: Node) -> Complex | Value:
    y = _complex(x, dtype)
    if node.meta["val"].is_complex():
        return from_parts(y.real, y.imag)
    return y.real | y.imag if dtype == "bool" else y.real


@converts("polar", on_complex=True)
def polar(size: Value, phase: Value) -> Complex:
    return Complex(size * ops.apply("cos", phase), size * ops.apply("sin", phase))


@converts("view_as_complex", on_complex=True)
def view_as_complex(x: Value) -> Complex:
    return Complex(ops.select(x, -1, 0), ops.select(x, -1, 1))


@converts("view_as_real", on_complex=True)
def view_as_real(x: Complex) -> Value:
    return ops.stack([x.real, x.imag], -1)


@converts("abs", on_complex=True)
def magnitude(x: Complex) -> Value:
    return arithmetic.hypot(x.real, x.imag)


@converts("angle", on_complex=True)
def angle(x: Complex) -> Value:
    return ops.apply("atan2", x.imag, x.real)


@converts("_conj", "_conj_physical", on_complex=True)
def conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


@converts("add.Tensor", on_complex=True)
def add(a: Complex | Operand, b: Complex | Operand, *, dtype: str) -> Complex:
    x, y = _complex(a, dtype), _complex(b, dtype)
    return from_parts(x.real + y.real, x.imag + y.imag)


@converts("sub.Tensor", on_complex=True)
def sub(a: Complex | Operand, b: Complex | Operand, *, dtype: str) -> Complex:
    x, y = _complex(a, dtype), _complex(b, dtype)
    return from_parts(x.real - y.real, x.imag - y.imag)


@converts("mul.Tensor", on_complex=True)
def mul(a: Complex | Operand, b: Complex | Operand, *, dtype: str) -> Complex:
    x, y = _complex(a, dtype), _complex(b, dtype)
    return Complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


@converts("div.Tensor", on_complex=True)
def div(a: Complex | Operand, b: Complex | Operand, *, dtype: str) -> Complex:
    y = _complex(b, dtype)
    size = magnitude(y)
    rotated = mul(a, Complex(y.real / size, -y.imag / size), dtype=dtype)
    return Complex(rotated.real / size, rotated.imag / size)


def _complex(x: Complex | Operand | complex, dtype: str) -> Complex:
    real, imag = (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)
    return Complex(as_tensor(real, dtype), as_tensor(imag, dtype))


def _length(extent: Size) -> int:
    length = views.fixed(extent, "the length of a Fourier transform")
    if length > _LONGEST:
        raise UnsupportedError(f"a Fourier transform can have {_LONGEST} points, not {length}")
    return length


def _waves(length: int, norm: int, sign: int) -> np.ndarray:
    """`norm` is the power of the length's square root that the result is divided by."""
    k = np.arange(length)
    # Rounding makes the zeros exact, so that a real bin's angle is 0 or pi.
    roots = np.exp(sign * 2j * np.pi * k / length).round(15) + 0.0
    return roots[np.outer(k, k) % length] / length ** (norm / 2)


def _along(x: Value, dim: int, matrix: np.ndarray) -> Value:
    rows = ops.matmul(ops.move_axis(x, dim, -1), ops.constant(matrix.astype(x.dtype)))
    return ops.move_axis(rows, -1, dim)


def _real_part(x: Complex, dim: int, matrix: np.ndarray) -> Value:
    return _along(x.real, dim, matrix.real) - _along(x.imag, dim, matrix.imag)
