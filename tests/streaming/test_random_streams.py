"""Random models with a bounded look-ahead, in random chunks. SEEDS=n runs more of them."""

import os

import numpy as np
import pytest
import torch
from stream_checks import assert_streams, streamed
from torch import nn
from torch.nn import functional as F

WIDTH = 4  # Every layer takes and gives [batch, WIDTH, time].


class Layer(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Layers:
    """Those up to `branches` keep the length."""

    SAME = "causal", "centred", "recurrent", "running", "norm", "attention", "delay", "branches"
    OTHERS = "strided", "pooling", "transposed", "repeated", "cropped", "u_net"

    def __init__(self, rng):
        self.rng, self.names = rng, []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def any(self, names):
        self.names.append(name := self.pick(*names))
        return getattr(self, name)()

    def causal(self):
        size, dilation = self.pick(2, 3, 5), self.pick(1, 2, 3)
        conv = nn.Conv1d(WIDTH, WIDTH, size, dilation=dilation, groups=self.pick(1, 2, WIDTH))
        reach, mode = (size - 1) * dilation, self.pick("constant", "constant", "replicate")
        return Layer(lambda x, conv: conv(F.pad(x, (reach, 0), mode)).tanh(), conv)

    def centred(self):
        half, mode = self.pick(1, 2), self.pick("zeros", "reflect", "replicate")
        return nn.Conv1d(WIDTH, WIDTH, 2 * half + 1, padding=half, padding_mode=mode)

    def recurrent(self):
        layer = self.pick(nn.GRU, nn.LSTM, nn.RNN)(WIDTH, WIDTH, batch_first=True)
        return Layer(lambda x, layer: layer(x.mT)[0].mT, layer)

    def running(self):
        return Layer(lambda x: x - x.cumsum(2) / torch.arange(1, x.shape[2] + 1))

    def norm(self):
        return Layer(lambda x, norm: norm(x.mT).mT.sigmoid() + x, nn.LayerNorm(WIDTH, 0.1))

    def attention(self):
        block, past, future = self.pick(1, 1, 3), self.pick(0, 1, 4), self.pick(0, 0, 1)

        def attend(x, linear):
            place = torch.arange(x.shape[2]) // block
            gap = place[:, None] - place
            query, key, value = linear(x.mT).chunk(3, -1)
            seen = (gap <= past) & (gap >= -future)
            return F.scaled_dot_product_attention(query, key, value, seen).mT

        return Layer(attend, nn.Linear(WIDTH, 3 * WIDTH))

    def delay(self):
        shift = self.pick(1, 3)
        return Layer(lambda x: F.pad(x, (shift, 0), value=0.5)[..., :-shift])

    def branches(self):
        first, second = self.any(self.SAME[:-1]), self.any(self.SAME[:-1])
        return Layer(lambda x, first, second: first(x) * second(x) + x, first, second)

    def strided(self):
        return nn.Conv1d(WIDTH, WIDTH, self.pick(1, 3, 4), self.pick(2, 3), self.pick(0, 1, 2))

    def pooling(self):
        kind, size = self.pick(nn.MaxPool1d, nn.AvgPool1d), self.pick(2, 3)
        return kind(size, self.pick(1, 2), self.pick(0, 1), ceil_mode=self.pick(False, True))

    def transposed(self):
        stride = self.pick(1, 2, 3)
        options = self.pick(2, 3, 5), stride, self.pick(0, 1), self.pick(0, stride - 1)
        return nn.ConvTranspose1d(WIDTH, WIDTH, *options)

    def repeated(self):
        return nn.Upsample(scale_factor=self.pick(2, 3), mode=self.pick("nearest", "linear"))

    def cropped(self):
        start, end, step = self.pick(0, 2), self.pick(None, -1), self.pick(1, 2)
        return Layer(lambda x: x[..., start:end:step] * 2)

    def u_net(self):
        down, inner = nn.Conv1d(WIDTH, WIDTH, 3, 2, 1), self.any(self.SAME[:-1])
        parts = nn.Sequential(down, inner, nn.ConvTranspose1d(WIDTH, WIDTH, 4, 2))
        return Layer(lambda x, parts: x + parts(x)[..., : x.shape[2]], parts)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 2))))
def test_a_random_model_in_random_chunks(seed):
    torch.manual_seed(seed)
    layers = Layers(rng := np.random.default_rng(seed))
    model = nn.Sequential(*(layers.any(Layers.SAME + Layers.OTHERS) for _ in range(3))).eval()
    print(layers.names, model)
    batch = int(rng.integers(1, 3))
    compiled, taken = streamed(model, torch.randn(batch, WIDTH, 120), 2), 0
    for length in 1, 2, 3, 5, 8, 13, 31, 64, 150, 301:
        x = torch.randn(batch, WIDTH, length)
        try:
            model(x)
        except RuntimeError:  # It is too short for the offline model too.
            continue
        assert_streams(compiled, model, x, 2, seed=length)
        taken += 1
    assert taken >= 2
    assert all(None not in state.shape for state in compiled.report.state)
