"""Linear systems, experts, special functions, and what PyTorch computes from weights alone."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_checks import Net, check, check_table, randn, seeded

import roulade


def test_triangular_systems_read_one_triangle():
    def model(a, b):
        lower = torch.where(
            torch.ones_like(a).tril() > 0, a / 20 + torch.eye(a.shape[-1]), math.nan
        )
        return (
            torch.linalg.solve_triangular(lower, b, upper=False, unitriangular=True),
            torch.linalg.solve_triangular(lower.mT, b.mT, upper=True, left=False),
            torch.linalg.solve_triangular(lower[0].mT, b, upper=True),
        )

    check(model, randn(2, 20, 20), randn(2, 20, 3))
    n, also = Dim("n"), [(randn(2, n, n), randn(2, n, 3)) for n in (1, 40)]
    check(model, randn(2, 5, 5), randn(2, 5, 3), also=also, dynamic_shapes=({1: n, 2: n}, {1: n}))


def test_large_matrices_are_factored_in_panels():
    def model(a):
        square = a[..., :70]
        positive = square @ square.mT + torch.eye(70)
        broken = positive * (1 - 2 * (torch.arange(70) == 40))
        return (
            torch.linalg.cholesky(positive),
            torch.linalg.cholesky_ex(broken).info,
            torch.linalg.lu_factor(a),
            torch.linalg.lu_factor(a[0].T),
        )

    check(model, randn(2, 70, 75).double())


def test_solving_and_its_error():
    compiled = check(
        lambda a, b: (torch.linalg.solve(a, b), a.det(), torch.linalg.cholesky(a @ a.mT)),
        randn(2, 4, 4),
        randn(2, 4),
    )
    with pytest.raises(roulade.InputError, match="singular"):
        compiled(torch.ones(2, 4, 4), randn(2, 4))


def test_experts_with_many_rows_and_with_none():
    weights = randn(5, 16, 8).bfloat16()

    def model(x, choices):
        ends = torch.histc(choices.float(), 5, 0, 4).cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(x, weights, ends)

    calls = [(randn(n, 16).bfloat16(), torch.arange(n) ** 2 % 5) for n in (6, 1, 50)]
    shapes = ({0: Dim("n")}, {0: Dim("n")})
    check(model, *calls[0], also=calls[1:], dynamic_shapes=shapes, tolerance=1e-2)


def test_an_orthogonal_rnn_costs_what_a_plain_one_does():
    plain, model = seeded(nn.RNN, 3, 4), seeded(nn.RNN, 3, 4)
    nn.utils.parametrizations.orthogonal(model, "weight_hh_l0")
    tasks = [check(x.eval(), randn(5, 2, 3)).report.tasks for x in (plain, model)]
    assert [task.name for task in tasks[0]] == [task.name for task in tasks[1]]


def test_weights_fold_but_state_does_not():
    def step(self, x):
        return x @ torch.linalg.svdvals(self.w).cumsum(0) + self.small.float()

    buffers = {"w": randn(3, 3), "small": randn(2).to(torch.float8_e4m3fn)}
    assert len(check(Net(step, buffers), randn(2, 3)).report.tasks) == 1

    def changing(self, x):
        self.w.mul_(2)
        return step(self, x)

    with pytest.raises(roulade.UnsupportedError, match="svd"):
        roulade.compile(Net(changing, buffers), (randn(2, 3),))


def test_special_functions_from_end_to_end():
    special = torch.special
    x = torch.cat(
        [randn(40) * 9, torch.tensor([0, 1e-20, 1e-3, 19.9, 20.1, 26, 60, -40, math.nan])]
    )
    table = {f.__name__: f for f in (special.digamma, special.erfcx, special.log_ndtr, special.i1e)}
    table |= {
        "i0": torch.i0,
        "polygamma": lambda x: special.polygamma(2, x),
        "erfinv": lambda x: x.tanh().float().erfinv(),
        "ndtri": lambda x: special.ndtri((-x * x / 6).exp()),
    }
    compiled = check_table(table, x.double(), tolerance=1e-6)
    assert compiled(x.double())["erfinv"][41].item() == pytest.approx(
        0.8862269e-20, rel=1e-6, abs=0
    )
