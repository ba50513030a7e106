"""Times a GRU that is written as a loop against `nn.GRU`, both compiled.

python benchmarks/written_loops.py
"""

import argparse
import io
import statistics
import timeit
import warnings
from functools import partial

import onnx
import torch
from torch import nn

import roulade


class Layer(nn.Module):
    def __init__(self, gru: nn.GRU) -> None:
        super().__init__()
        self.gru = gru

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gru(x)[0]


class Cell(nn.Module):
    def __init__(self, gru: nn.GRU) -> None:
        super().__init__()
        self.width = gru.hidden_size
        self.given = nn.Linear(gru.input_size, 3 * self.width)
        self.kept = nn.Linear(self.width, 3 * self.width)
        self.given.weight, self.given.bias = gru.weight_ih_l0, gru.bias_ih_l0
        self.kept.weight, self.kept.bias = gru.weight_hh_l0, gru.bias_hh_l0

    def step(self, x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
        given, kept = self.given(x).chunk(3, 1), self.kept(h).chunk(3, 1)
        r, z = torch.sigmoid(given[0] + kept[0]), torch.sigmoid(given[1] + kept[1])
        return (1 - z) * torch.tanh(given[2] + r * kept[2]) + z * h


class WhileLoop(Cell):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def body(t: torch.Tensor, h: torch.Tensor, out: torch.Tensor) -> tuple[torch.Tensor, ...]:
            h = self.step(x.index_select(0, t[None])[0], h)
            return t + 1, h, out.index_copy(0, t[None], h[None])

        h, out = x.new_zeros(x.size(1), self.width), x.new_zeros(x.size(0), x.size(1), self.width)
        return torch.while_loop(lambda t, *_: t < x.size(0), body, (torch.tensor(0), h, out))[2]


class Appending(Cell):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h, outputs = torch.zeros(x.size(1), self.width), []
        for t in range(x.size(0)):
            h = self.step(x[t], h)
            outputs.append(h)
        return torch.stack(outputs)


class Writing(Cell):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h, out = torch.zeros(x.size(1), self.width), torch.zeros(x.size(0), x.size(1), self.width)
        t = 0
        while t < x.size(0):
            h = self.step(x[t], h)
            out[t] = h
            t += 1
        return out


def scripted(module: nn.Module, x: torch.Tensor) -> onnx.ModelProto:
    file, axes = io.BytesIO(), {"x": {0: "T"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the exporter of scripted modules is deprecated.
        torch.onnx.export(
            torch.jit.script(module), (x,), file, dynamo=False, input_names=["x"], dynamic_axes=axes
        )
    return onnx.load_from_string(file.getvalue())


def forms(gru: nn.GRU, x: torch.Tensor) -> dict[str, roulade.Model]:
    """The layer first. Each serves any length."""
    shapes = ({0: torch.export.Dim("T")},)
    return {
        "nn.GRU": roulade.compile(Layer(gru), (x,), dynamic_shapes=shapes),
        "torch.while_loop": roulade.compile(WhileLoop(gru), (x,), dynamic_shapes=shapes),
        "ONNX, for and append": roulade.compile(scripted(Appending(gru), x), (x.numpy(),)),
        "ONNX, while and out[t]": roulade.compile(scripted(Writing(gru), x), (x.numpy(),)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--width", type=int, default=128)
    options = parser.parse_args()
    gru = nn.GRU(options.width, options.width).eval().requires_grad_(False)
    x = torch.randn(options.steps, options.batch, options.width)
    models, times = forms(gru, x), dict[str, list[float]]()
    for _ in range(30):  # In turns, so that a busy spell slows them all.
        for name, model in models.items():
            seconds = timeit.repeat(partial(model, x.numpy()), number=1, repeat=5)
            times.setdefault(name, []).append(min(seconds))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"{name:24} {seconds * 1e3:8.3f} ms {seconds / medians['nn.GRU']:6.2f}x")


if __name__ == "__main__":
    main()
