"""Weights in fewer bits."""

import numpy as np
import pytest
import torch
from torch import nn

import roulade


@pytest.mark.parametrize(
    ("weights", "tolerance", "share"),
    [("float16", 1e-3, 0.55), ("int8", 2e-2, 0.3), ("int4", 0.15, 0.17)],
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


def test_bfloat16_is_rounded_as_pytorch_does_in_dense_and_sparse_weights():
    model = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 130)).requires_grad_(False)
    model[1].weight.mul_(torch.rand(130, 256) < 0.05)
    x = torch.randn(3, 128)
    compiled = roulade.compile(model, (x,), weights="bfloat16")
    for layer in model:
        layer.weight.copy_(layer.weight.bfloat16())
    torch.testing.assert_close(compiled(x), model(x))
    assert [x.storage for x in compiled.report.weights] == ["bfloat16"] * 2


def test_int4_keeps_what_four_bits_hold_in_each_block():
    model = nn.Conv1d(50, 120, 3, padding=1, bias=False).requires_grad_(False)
    codes, scales = torch.randint(-7, 8, (120, 160)), 2.0 ** torch.randint(-9, 3, (120, 5))
    codes[:, ::32] = -8
    weight = (codes * scales.repeat_interleave(32, 1))[:, :150]
    model.weight.copy_(weight.reshape(120, 3, 50).mT)
    x = torch.randint(0, 2, (1, 50, 9)).float()
    compiled = roulade.compile(model, (x,), weights="int4")
    torch.testing.assert_close(compiled(x), model(x), atol=1e-3, rtol=1e-5)
    assert compiled.report.weights[0].storage == "int4 in blocks of 32"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(200, 128), nn.GRU(128, 128)
        self.head = nn.Linear(128, 200)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0])


def test_the_first_pattern_that_matches_decides_and_the_report_tells(tmp_path):
    patterns = {"head.*": None, "rnn.weight_hh*": "int4", "*": "int8"}
    compiled = roulade.compile(Tied().eval(), (torch.arange(5),), weights=patterns)
    compiled.export(tmp_path / "model.so")
    report = roulade.load(tmp_path / "model.so").report
    assert {(x.name, x.storage) for x in report.weights} == {
        ("embedding.weight, head.weight", "float32"),
        ("rnn.weight_ih_l0", "int8"),
        ("rnn.weight_hh_l0", "int4 in blocks of 32"),
    }
    assert "int4 in blocks of 32" in repr(report)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({"haed.*": None}, "'haed.*' .* matches no weight.*rnn.weight"),
        ({"*": "int3"}, "int3"),
        (["int8"], "dict"),
    ],
)
def test_a_wrong_choice_of_weights_is_an_error(weights, words):
    with pytest.raises(roulade.InputError, match=words):
        roulade.compile(Tied().eval(), (torch.arange(5),), weights=weights)


@pytest.mark.parametrize(("weights", "tolerance"), [("bfloat16", 0.05), ("int8", 0.2)])
def test_a_tied_table_shrinks_with_its_matmul(weights, tolerance):
    model, tokens = Tied().eval().requires_grad_(False), torch.tensor([7, 199, 0])
    compiled = roulade.compile(model, (tokens,), weights=weights)
    torch.testing.assert_close(compiled(tokens), model(tokens), atol=tolerance, rtol=0)
    assert "float32" not in {x.storage for x in compiled.report.weights}


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8"])
def test_a_scan_widens_the_weights_of_its_heads(weights):
    weight = torch.randn(16, 32, 32) / 8

    def heads(xs):
        h = xs[0]
        for x in xs:
            h = (h @ weight + x).tanh()
        return h

    xs = torch.randn(20, 16, 1, 32)
    compiled = roulade.compile(heads, (xs,), weights=weights)
    torch.testing.assert_close(compiled(xs), heads(xs), atol=0.03, rtol=0)
    assert any("scan" in kernel.name for kernel in compiled.report.kernels)
    assert [x.storage for x in compiled.report.weights] == [weights]
