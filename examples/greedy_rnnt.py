"""Greedy RNN-T decoding, written as plain Python and compiled to one native call.

    python examples/greedy_rnnt.py [--export rnnt.so]

One library serves any number of frames. The weights are random, so the tokens mean nothing: load a
trained model's in their place. greedy_rnnt.c calls the exported library.
"""

import argparse

import torch
from torch import Tensor, nn

import roulade

FEATURES, BLANK = 20, 32
MOST_PER_FRAME = 3


class Transducer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.encoder = nn.LSTM(FEATURES, width, num_layers=2)
        self.embed = nn.Embedding(BLANK + 1, width)
        self.predictor = nn.LSTMCell(width, width)
        self.joiner = nn.Linear(width, BLANK + 1)

    def forward(self, frames: Tensor) -> list[int]:
        tokens = []
        h, c = self.predictor(self.embed(torch.tensor(BLANK)))
        for encoded in self.encoder(frames)[0]:
            for _ in range(MOST_PER_FRAME):
                token = self.joiner(torch.relu(encoded + h)).argmax().item()
                if token == BLANK:
                    break
                tokens.append(token)
                h, c = self.predictor(self.embed(torch.tensor(token)), (h, c))
        return tokens


def untrained() -> Transducer:
    """Larger weights than PyTorch's make the tokens depend on the frames."""
    torch.manual_seed(0)
    model = Transducer().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter *= 4
    model.joiner.bias[BLANK] += 1
    return model


def main(export: str | None = None) -> None:
    model, length = untrained(), torch.export.Dim("T", min=1)
    compiled = roulade.compile(model, (torch.randn(24, FEATURES),), dynamic_shapes=({0: length},))
    print(compiled.report)
    for count in 1, 8, 20:
        frames = torch.randn(count, FEATURES)
        tokens = [int(token) for token in compiled(frames)]
        assert tokens == model(frames)
        print(count, "frames:", tokens)
    if export:
        compiled.export(export)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--export", help="where to write the library, and its header beside it")
    main(parser.parse_args().export)
