"""Weights in fewer bits."""

import numpy as np
import pytest
import torch
from torch import nn

import roulade


@pytest.mark.parametrize(
    ("weights", "tolerance", "share"), [("float16", 1e-3, 0.55), ("int8", 2e-2, 0.3)]
)
def test_smaller_weights_stay_close_and_fused(weights, tolerance, share, tmp_path):
    torch.manual_seed(0)
    model, x = nn.LSTM(256, 513).eval().requires_grad_(False), torch.randn(30, 3, 256)
    compiled = roulade.compile(model, (x,), weights=weights)
    torch.testing.assert_close(compiled(x), model(x), atol=tolerance, rtol=0)
    assert len(compiled.report.kernels) == 2
    compiled.export(tmp_path / "model.so")
    full = sum(parameter.nbytes for parameter in model.parameters())
    assert (tmp_path / "model.so").stat().st_size < share * 1.06 * full


@pytest.mark.parametrize(("weights", "odd"), [("float16", 1e6), ("int8", float("inf"))])
def test_a_weight_that_would_not_fit_stays_as_it_is(weights, odd):
    model, x = nn.Linear(128, 256).requires_grad_(False), torch.ones(2, 128)
    model.weight[3, 5] = odd
    torch.testing.assert_close(roulade.compile(model, (x,), weights=weights)(x), model(x))


def test_each_channel_has_a_scale_of_its_own():
    model, x = (
        nn.Conv1d(128, 128, 3, groups=2, bias=False).requires_grad_(False),
        torch.rand(1, 128, 9),
    )
    model.weight.abs_().mul_(torch.logspace(-6, 6, 128)[:, None, None])[7] = 0
    compiled = roulade.compile(model, (x,), weights="int8")
    torch.testing.assert_close(compiled(x), model(x), rtol=5e-3, atol=0)


@pytest.mark.parametrize("part", [np.s_[:], np.s_[3], np.s_[:, 5]], ids=["all", "output", "input"])
def test_a_weight_too_small_for_float16_stays_as_it_is(part):
    model, x = nn.Linear(128, 256, bias=False).requires_grad_(False), torch.eye(128)
    model.weight[part] *= 1e-6
    compiled = roulade.compile(model, (x,), weights="float16")
    torch.testing.assert_close(compiled(x), model(x), atol=0, rtol=1e-6)


def test_int8_does_not_drop_an_input_whose_weights_are_all_small():
    model, x = nn.Linear(128, 256, bias=False).requires_grad_(False), torch.ones(1, 128)
    model.weight[:, 5] *= 1e-4
    x[0, 5] = 1e4
    torch.testing.assert_close(roulade.compile(model, (x,), weights="int8")(x), model(x))


def test_a_few_tiny_elements_do_not_keep_a_weight_large():
    model, x = nn.Linear(8192, 2, bias=False).requires_grad_(False), torch.eye(4, 8192)
    model.weight[:, 0] = 1e-9
    y = roulade.compile(model, (x,), weights="float16")(x)
    torch.testing.assert_close(y, model(x).half().float(), atol=0, rtol=0)
