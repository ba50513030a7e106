"""Compiles a two-layer LSTM, tunes it, compares it with PyTorch, exports it and loads it.

Usage: python examples/demo.py [SECONDS OF TUNING]
"""

import sys
import tempfile
import timeit
from pathlib import Path

import torch
from torch import nn

import roulade


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(80, 256, num_layers=2, bidirectional=True)
        self.classes = nn.Linear(512, 40)

    def forward(self, frames):
        return self.classes(self.lstm(frames)[0]).log_softmax(-1)


def milliseconds(function, frames):
    return min(timeit.repeat(lambda: function(frames), number=1, repeat=20)) * 1e3


def main(seconds):
    model, frames = Tagger().eval().requires_grad_(False), torch.randn(200, 1, 80)
    compiled = roulade.compile(
        model,
        (frames,),
        dynamic_shapes=({0: torch.export.Dim("T")},),
        tune=roulade.Tuning(seconds=seconds),
    )
    print(compiled.report)

    torch.testing.assert_close(compiled(frames), model(frames), atol=1e-4, rtol=1e-4)
    ours, theirs = milliseconds(compiled, frames), milliseconds(model, frames)
    print(f"The results agree. Roulade takes {ours:.1f} ms, and PyTorch {theirs:.1f} ms.")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tagger.so")
        compiled.export(path)
        loaded, longer = roulade.load(path), torch.randn(1234, 1, 80)
        torch.testing.assert_close(loaded(longer), model(longer), atol=1e-4, rtol=1e-4)
        print(f"Exported {path.stat().st_size / 1e6:.1f} MB, loaded it, and ran 1,234 frames.")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
