"""Fourier transforms, and the complex arithmetic that usually stands around them.

A complex tensor is two real ones, and exists only inside a model.
"""

from collections.abc import Sequence

from torch.fx import Node

from .... import ops
from ....ir import Size, Value
from ..dtypes import Complex, working
from ..registry import converts, converts_by_parts
from ..scalars import Operand, as_tensor
from . import arithmetic, creation, indexing, reductions, views

converts_by_parts(
    *(views.reshape, views.flatten, views.unflatten, views.permute, views.transpose, views.flip),
    *(views.reverse_axes, views.unsqueeze, views.squeeze, views.expand, views.slice_, views.select),
    *(views.narrow, views.unbind, views.split, views.split_with_sizes, views.chunk),
    *(creation.identity, indexing.index, indexing.index_select, reductions.mean),
)


@converts("_fft_r2c", on_complex=True)
def fft_of_real(x: Value, dims: Sequence[int], norm: int, onesided: bool) -> Complex:
    length = x.shape[dims[-1]]
    y = _scaled(ops.dft([x], dims[-1], length, onesided=onesided), length, norm)
    return fft(Complex(*y), dims[:-1], norm, True)


@converts("_fft_c2c", on_complex=True)
def fft(x: Complex, dims: Sequence[int], norm: int, forward: bool) -> Complex:
    for dim in dims:
        length = x.real.shape[dim]
        x = Complex(*_scaled(ops.dft([x.real, x.imag], dim, length, not forward), length, norm))
    return x


@converts("_fft_c2r", on_complex=True)
def fft_to_real(x: Complex, dims: Sequence[int], norm: int, length: Size) -> Value:
    x = fft(x, dims[:-1], norm, False)
    return _scaled(ops.dft([x.real, x.imag], dims[-1], length, True, True), length, norm)[0]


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


def _scaled(parts: list[Value], length: Size, norm: int) -> list[Value]:
    """`norm` is the power of the length's square root that the result is divided by."""
    count = ops.as_value(length, working(parts[0].dtype))
    factor = ops.cast(1 / (count if norm == 2 else ops.sqrt(count)), parts[0].dtype)
    return [part * factor for part in parts] if norm else parts
