"""More layers than `make test` has time for, and the example. `make streams` runs them."""

import os
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from stream_checks import assert_streams_at, streamed
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.skipif("SEEDS" not in os.environ, reason="run `make streams`")
EXAMPLES = Path(__file__).parents[2] / "examples"


def gaps(x, block=1):
    places = torch.arange(x.shape[1]) // block
    return places[:, None] - places


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        ones = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool)
        return self.layer(x, ones.triu(1) | ones.tril(-5))


class StoredMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(64, 64).tril().triu(-3))
        self.bias = nn.Embedding(9, 1)

    def forward(self, x):
        scores = x @ x.mT + self.bias(gaps(x).clamp(-4, 4) + 4)[..., 0]
        hidden = self.mask[: x.shape[1], : x.shape[1]] == 0
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ x


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)

    def forward(self, x):
        hidden, rows = torch.zeros(2, 4), []
        for t in range(x.shape[1]):
            hidden = self.cell(x[:, t], hidden)
            rows.append(hidden)
        return torch.stack(rows, 1), hidden


class DualPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.across = nn.LSTM(1, 2, bidirectional=True, batch_first=True)
        self.along = nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        bands = self.across(x.reshape(-1, 4, 1))[0].reshape(2, -1, 4, 4)
        return self.along(bands.transpose(1, 2).flatten(0, 1))[0]


# With the look-ahead of each. They take [2, time, 4].
LAYERS = {
    "encoder": (Encoder().eval(), 0),
    "stored mask": (StoredMask(), 0),
    "finite mask": (lambda x: (x @ x.mT).masked_fill(gaps(x).abs() > 2, -1e9).softmax(-1) @ x, 2),
    "blocks": (lambda x: F.scaled_dot_product_attention(x, x, x, gaps(x, 4) == 0), 3),
    "python loop": (Stepping(), 0),
    "dual path": (DualPath(), 0),
    "fold": (lambda x: F.fold(x.mT, (1, x.shape[1] * 2 + 2), (1, 4), stride=(1, 2)), 0),
    "within a frame": (lambda x: x.topk(2)[0] + x.argmax(-1, keepdim=True), 0),
    "last frame": (lambda x: x.cumsum(1)[:, -1], 0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    model, lookahead = LAYERS[name]
    compiled = streamed(model, torch.randn(2, 20, 4), 1)
    assert compiled.report.lookahead == lookahead
    assert_streams_at((1, 2, 7, 64), compiled, model, (2, 0, 4), 1)


def test_the_denoiser_streams_from_c(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "streaming_denoiser.py"))
    model = example["main"](str(tmp_path / "denoiser.so"), steps=30)
    command = "cc", "-Wall", "-Werror", "-I.", EXAMPLES / "streaming_denoiser.c", "./denoiser.so"
    subprocess.run(command, cwd=tmp_path, check=True)
    noisy, clean = example["recordings"](1, 8001)
    given = noisy.numpy().tobytes()
    done = subprocess.run("./a.out", cwd=tmp_path, input=given, capture_output=True, check=True)
    denoised = torch.tensor(np.frombuffer(done.stdout, "float32"))[None]
    torch.testing.assert_close(denoised, model(noisy), atol=1e-4, rtol=1e-3)
    assert example["decibels"](denoised, clean) > example["decibels"](noisy, clean) + 3
