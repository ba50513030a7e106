"""Trains a denoiser on whole recordings, and exports it as a stream, with no second model.

    python examples/streaming_denoiser.py denoiser.so

That writes the library and the header that streaming_denoiser.c uses. To need no data, it learns to
tell hummed tones from hiss.
"""

import argparse
import math

import torch
from torch import nn
from torch.nn import functional as F

import roulade

RATE, FRAME, HOP = 16000, 256, 128
BINS = FRAME // 2 + 1


class Denoiser(nn.Module):
    """Samples in, samples out. It knows nothing of chunks."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(FRAME))
        self.context = nn.Conv1d(BINS, width, 3)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.gain = nn.Linear(width, BINS)
        self.direct = nn.Conv2d(1, 1, (5, 1), padding=(2, 0))

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(noisy, FRAME, HOP, window=self.window, return_complex=True)
        levels = torch.log1p(spectrum.abs())
        hidden, _ = self.memory(self.context(F.pad(levels, (2, 0))).relu().mT)
        gain = torch.sigmoid(self.gain(hidden).mT + self.direct(levels[:, None])[:, 0])
        return torch.istft(spectrum * gain, FRAME, HOP, window=self.window, length=noisy.shape[1])


def recordings(count: int, samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy ones, and the same without their noise."""
    time, harmonics = torch.arange(samples) / RATE, torch.arange(1, 5)[:, None]
    pitch = 100 + 300 * torch.rand(count, 1, 1)
    tone = (torch.sin(2 * math.pi * pitch * harmonics * time) / harmonics).sum(1)
    clean = 0.2 * tone * torch.sin(2 * math.pi * (2 * time + torch.rand(count, 1))).relu()
    return clean + 0.1 * torch.randn(count, samples), clean


def trained(steps: int) -> Denoiser:
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        noisy, clean = recordings(8, RATE // 4)
        optimizer.zero_grad()
        F.mse_loss(model(noisy), clean).backward()
        optimizer.step()
    return model.eval()


def decibels(signal: torch.Tensor, clean: torch.Tensor) -> float:
    return 10 * math.log10(clean.square().sum() / (signal - clean).square().sum())


def main(library: str, steps: int = 150) -> Denoiser:
    torch.manual_seed(0)
    model, (noisy, clean) = trained(steps), recordings(1, RATE)
    denoise = roulade.compile(
        model,
        (noisy,),
        stream={"noisy": {1: torch.export.Dim("samples")}},
        sizes={"samples": 160},  # A typical chunk: 10 ms.
    )
    chunks = [denoise(chunk) for chunk in noisy.split(160, 1)]
    denoised = torch.cat([*chunks, denoise.flush()], 1)
    print(
        f"Signal to noise: from {decibels(noisy, clean):.1f} to {decibels(denoised, clean):.1f} dB"
    )
    print(f"Look-ahead: {1000 * denoise.report.lookahead / RATE:.1f} ms")
    denoise.export(library)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library")
    main(parser.parse_args().library)
