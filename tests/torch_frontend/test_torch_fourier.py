"""Fourier transforms of any length."""

import pytest
import torch
from torch.export import Dim
from torch_checks import check, check_table, randn

# The last is a stage, and then Bluestein's method.
LENGTHS = 1, 131, 2 * 523


def transforms(x):
    half = torch.fft.rfft(x, norm="ortho")
    whole = torch.fft.ifft(torch.complex(x, x.flip(0)), norm="ortho")
    back = torch.fft.irfft(half * (1 + 1j), x.shape[-1], norm="ortho")
    return torch.view_as_real(half), torch.view_as_real(whole), back, half.angle()[:, ::200]


def test_fixed_lengths():
    table = {f"{n}": lambda x, n=n: torch.fft.rfft(x, n, norm="ortho").imag for n in LENGTHS}
    check_table(table | {"all": transforms}, randn(2, 400), tolerance=2e-5)


def test_a_symbolic_length():
    def model(x):
        return torch.fft.irfft(torch.fft.rfft(x, 2 * x.shape[1], norm="ortho") * 1j, norm="ortho")

    also = [(randn(2, n),) for n in (2, 256, 257, 5003)]
    check(model, randn(2, 30), also=also, dynamic_shapes=({1: Dim("n")},), tolerance=2e-5)


@pytest.mark.parametrize(("n", "flops"), [(1 << 16, 2000), (65521, 5000)])
def test_the_work_is_far_from_quadratic(n, flops):
    report = check(lambda x: torch.fft.rfft(x, norm="ortho").abs(), randn(n)).report
    assert sum(task.flops * task.weight for task in report.tasks) < flops * n
