"""Times decoders that are written as Python loops against eager PyTorch, and how long loops take to
compile at several lengths.

    python benchmarks/python_loops.py
"""

import runpy
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import torch
from results import milliseconds, show
from torch import Tensor, nn
from workloads import NormalisedLstm

import roulade

EXAMPLE = Path(__file__).parents[1] / "examples/greedy_rnnt.py"
ANY_LENGTH = ({0: torch.export.Dim("T", min=1)},)
FRAMES, ROUNDS = 200, 9


class Translator(nn.Module):
    """A decoder with attention that stops at the end token."""

    def __init__(self, words: int = 200, width: int = 48) -> None:
        super().__init__()
        self.encoder, self.cell = nn.GRU(20, width), nn.GRUCell(2 * width, width)
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)

    def forward(self, source: Tensor) -> Tensor:
        memory, h = self.encoder(source)
        word, words = torch.zeros(1, dtype=torch.long), []
        while len(words) < 40:
            context = (h @ memory.T).softmax(-1) @ memory
            h = self.cell(torch.cat([self.embed(word), context], 1), h)
            word = self.head(h).argmax(-1)
            words.append(word)
            if word == 1:
                break
        return torch.cat(words)


def speed(name: str, model: nn.Module) -> dict[str, str]:
    frames = torch.randn(FRAMES, 20)
    compiled = roulade.compile(model, (frames,), dynamic_shapes=ANY_LENGTH)
    tokens = list(map(int, model(frames)))
    assert list(map(int, compiled(frames))) == tokens
    # The two take turns, so that a busy moment costs both.
    calls = partial(model, frames), partial(compiled, frames)
    rounds = [[timeit.timeit(call, number=10) / 10 for call in calls] for _ in range(ROUNDS)]
    eager, ours = map(statistics.median, zip(*rounds, strict=True))
    return {
        "Model": name,
        "Tokens": str(len(tokens)),
        "PyTorch, ms": milliseconds(eager),
        "Roulade, ms": milliseconds(ours),
        "Speedup": f"{eager / ours:.1f}",
    }


def compile_time(model: nn.Module, steps: int | None) -> dict[str, str]:
    """From an empty cache, and without the check, which runs the model in PyTorch."""
    frames, seconds = torch.randn(steps or 32, 1, 128), []
    options = {"dynamic_shapes": None if steps else ANY_LENGTH, "check": False}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            start = time.perf_counter()
            report = roulade.compile(model, (frames,), cache_dir=cache, **options).report
            seconds.append(time.perf_counter() - start)
    return {
        "Steps": f"{steps:,}" if steps else "symbolic",
        "Seconds": f"{statistics.median(seconds):.2f}",
        "Kernels": str(len(report.kernels)),
    }


@torch.no_grad()
def main() -> None:
    decoders = {
        "transducer": runpy.run_path(str(EXAMPLE))["untrained"](),
        "translator": Translator(),
    }
    show(f"{FRAMES} frames", [speed(name, model.eval()) for name, model in decoders.items()])
    cell = NormalisedLstm(128, 256).eval()
    show("Compiling layernorm-lstm", [compile_time(cell, steps) for steps in (32, 1000, None)])


if __name__ == "__main__":
    main()
