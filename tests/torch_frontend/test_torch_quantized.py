"""Modules that PyTorch's own tools have quantised."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.export import Dim

import roulade

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*(deprecated|reduce_range)"
)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 8, bidirectional=True), nn.GRU(16, 6)
        self.cell, self.out = nn.LSTMCell(6, 5), nn.Linear(5, 3)

    def forward(self, x):
        y = self.gru(self.lstm(x)[0])[0]
        return y, self.out(self.cell(y[-1])[0])


def matmuls(compiled):
    return {x.name.partition("matmul")[0] for x in compiled.report.kernels if "matmul" in x.name}


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (quantization.per_channel_dynamic_qconfig, "int8_"),
        (quantization.float16_dynamic_qconfig, ""),
    ],
    ids=["int8", "float16"],
)
def test_dynamically_quantised_layers(config, kind):
    torch.manual_seed(0)
    model = quantization.quantize_dynamic(Stack().eval(), {"": config})
    compiled = roulade.compile(
        model, (torch.randn(5, 2, 4),), dynamic_shapes=({0: Dim("T", min=2)},)
    )
    assert matmuls(compiled) == {kind}
    for x in torch.randn(3, 2, 4), torch.randn(7, 2, 4), torch.zeros(2, 2, 4):
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.tanh = nn.GRUCell(4, 7), nn.RNNCell(7, 6)
        self.relu = nn.RNNCell(6, 5, nonlinearity="relu")

    def forward(self, x, g, h):
        g = self.gru(x, g)
        h = self.tanh(g, h)
        return g, h, self.relu(h)


def test_dynamically_quantised_cells():
    torch.manual_seed(0)
    model = quantization.quantize_dynamic(Cells().eval())
    assert all("quantized" in type(cell).__module__ for cell in model.children())
    state = torch.randn(3, 7), torch.randn(3, 6)
    compiled = roulade.compile(model, (torch.randn(3, 4), *state))
    assert matmuls(compiled) == {"int8_"}
    for x in torch.randn(4, 3, 4):
        want = model(x, *state)
        torch.testing.assert_close(compiled(x, *state), want, atol=1e-4, rtol=1e-4)
        state = want[:2]


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_a_model_that_was_trained_with_fake_quantisation(version):
    torch.manual_seed(1)
    layers = quantization.QuantStub(), nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Linear(6, 4)
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 6, 6)
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    model(x)
    model.eval().requires_grad_(False)
    if version:
        with pytest.raises(roulade.UnsupportedError, match="disable_observer"):
            roulade.compile(model, (x,))
    compiled = roulade.compile(model.apply(quantization.disable_observer), (x,))
    torch.testing.assert_close(compiled(2 * x), model(2 * x))
    assert "int8_" in matmuls(compiled)
