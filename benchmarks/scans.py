"""Loops whose channels do not mix, untuned, against another checkout such as the last release.

    git worktree add ../release a2040fa && python benchmarks/scans.py ../release

The options are those of release.py. `scans:NAME` picks a job, from `OTHERS` too.
"""

import release
import torch
from torch import nn


class SelectiveScan(nn.Module):
    """Mamba's recurrence, with what feeds it computed beforehand for all steps."""

    def __init__(self, channels, states):
        super().__init__()
        self.rates = nn.Parameter(-1 - 7 * torch.rand(channels, states))

    def forward(self, x):
        channels, states = self.rates.shape
        delta, u, b, c = x.split([channels, channels, states, states], -1)
        delta, u = (0.1 * delta.abs()).mT[..., None], u.mT[..., None]
        decays, inputs = torch.exp(self.rates[:, None] * delta), delta * b[:, None] * u
        h, ys = x.new_zeros(len(x), channels, states), []
        for t in range(x.size(1)):
            h = decays[:, :, t] * h + inputs[:, :, t]
            ys.append(torch.matmul(h, c[:, t, :, None]).squeeze(-1))
        return torch.stack(ys, -1)


class LinearAttention(nn.Module):
    """Each head keeps a gated sum of the outer products of its keys and values."""

    def __init__(self, heads, width):
        super().__init__()
        self.heads, self.width = heads, width

    def forward(self, x):
        q, k, v, gates = (0.2 * x).unflatten(-1, (4, self.heads, self.width)).unbind(2)
        memory, ys = x.new_zeros(len(x), self.heads, self.width, self.width), []
        for t in range(x.size(1)):
            news = torch.matmul(k[:, t, :, :, None], v[:, t, :, None])
            memory = memory * torch.sigmoid(gates[:, t, :, :, None]) + news
            ys.append(torch.matmul(q[:, t, :, None], memory).squeeze(2))
        return torch.stack(ys, 1)


class MinGru(nn.Module):
    def forward(self, x):
        candidates, gates = x.chunk(2, -1)
        h, ys = torch.zeros_like(gates[:, 0]), []
        for t in range(x.size(1)):
            h = torch.lerp(h, candidates[:, t], gates[:, t].sigmoid())
            ys.append(h)
        return torch.stack(ys, 1)


class Cumsum(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


SCANS = {
    "selective-scan": (lambda: SelectiveScan(512, 16), (1, 256, 2 * 512 + 2 * 16)),
    "linear-attention": (lambda: LinearAttention(8, 64), (1, 256, 4 * 8 * 64)),
}
OTHERS = {
    "selective-scan-odd": (lambda: SelectiveScan(200, 12), (3, 100, 2 * 200 + 2 * 12)),
    "linear-attention-odd": (lambda: LinearAttention(5, 40), (3, 100, 4 * 5 * 40)),
    "min-gru": (MinGru, (4, 256, 1024)),
    "cumsum-row": (Cumsum, (1, 1_000_000)),
    "cumsum-rows": (Cumsum, (256, 4000)),
}


def case(name):
    """A module and its arguments, the same in every process."""
    torch.manual_seed(0)
    module, shape = (SCANS | OTHERS)[name]
    return module().requires_grad_(False), (torch.randn(shape),)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    release.main([f"scans:{name}" for name in SCANS])
