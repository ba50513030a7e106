"""A causal convolution and GRU in chunks of 8 frames: derived by `stream=`, and written by hand.

    python benchmarks/streams.py [--check]

The target is a derived stream that takes at most 1.1 times as long as the hand-written one.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from engines import ratio, side_by_side, write_case
from torch import nn
from torch.nn import functional as F

import roulade

CHUNK, FEATURES, TAPS = 8, 40, 3


class Offline(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv1d(width if k else FEATURES, width, TAPS, dilation=2**k) for k in range(2)
        )
        self.gru, self.head = nn.GRU(width, width, batch_first=True), nn.Linear(width, FEATURES)

    def forward(self, x):
        for conv in self.convs:
            x = conv(F.pad(x, ((TAPS - 1) * conv.dilation[0], 0))).relu()
        return self.head(self.gru(x.mT)[0])


class ByHand(nn.Module):
    def __init__(self, offline):
        super().__init__()
        self.offline = offline
        self.tails = [
            torch.zeros(1, conv.in_channels, (TAPS - 1) * conv.dilation[0])
            for conv in offline.convs
        ]
        self.hidden = torch.zeros(1, 1, offline.gru.hidden_size)

    def forward(self, x):
        for k, conv in enumerate(self.offline.convs):
            x = torch.cat([self.tails[k], x], 2)
            self.tails[k] = x[..., -self.tails[k].shape[2] :]
            x = conv(x).relu()
        y, self.hidden = self.offline.gru(x.mT, self.hidden)
        return self.offline.head(y)


def libraries(model, chunk, **options):
    time = ({2: torch.export.Dim("T")},)
    return {
        "stream=": roulade.compile(model, (chunk,), stream=time, **options),
        "by hand": roulade.compile(ByHand(model), (chunk,), **options),
        "by hand, any length": roulade.compile(
            ByHand(model), (chunk,), dynamic_shapes=time, **options
        ),
    }


def measure(width, folder, options):
    model, x = Offline(width).eval(), torch.randn(1, FEATURES, 5 * CHUNK)
    chunks, engines = [part.contiguous() for part in x.split(CHUNK, 2)], {}
    case = write_case(folder / "case.npz", [chunks[0].numpy()], model(chunks[0]))
    tune = roulade.Tuning(seconds=options.tune) if options.tune else None
    for k, (label, compiled) in enumerate(libraries(model, chunks[0], tune=tune).items()):
        streamed = torch.cat([compiled(chunk) for chunk in chunks], 1)
        torch.testing.assert_close(streamed, model(x), rtol=1e-4, atol=1e-4)
        print(f"Width {width}, {label}: {len(compiled.profile(chunks[0]))} kernels")
        compiled.export(path := folder / f"stream_{width}_{k}.so")
        engines[label] = case, "roulade", path
    if not options.check:
        found = side_by_side(engines, options.rounds)
        for label, engine in found.items():
            seconds, slower = statistics.median(engine["times"]), ratio(found["stream="], engine)
            print(f"Width {width}, {label}: {seconds * 1e6:.1f} us; stream= takes {slower:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--check", action="store_true", help="compare the results, and time nothing"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="for each library")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for width in [128] if options.check else [64, 128, 256]:
            measure(width, Path(folder), options)


if __name__ == "__main__":
    main()
