"""Greedy decoding as one native call: the loop, and its test for the end token, are compiled.

A small encoder and decoder learn to reverse a string of digits, and one library then serves every
length. The result's length depends on data.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import roulade

START, END, TOKENS = 10, 11, 12
LONGEST = 5


class Reverser(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(TOKENS, width)
        self.encoder = nn.GRU(width, width)
        self.decoder = nn.GRUCell(width, width)
        self.head = nn.Linear(width, TOKENS)

    def encode(self, digits: Tensor) -> Tensor:
        return self.encoder(self.embed(digits))[1][0]

    def forward(self, digits: Tensor) -> Tensor:
        def goes_on(count: Tensor, token: Tensor, h: Tensor, written: Tensor) -> Tensor:
            return (count <= LONGEST) & (token[0] != END)

        def step(count: Tensor, token: Tensor, h: Tensor, written: Tensor) -> tuple[Tensor, ...]:
            h = self.decoder(self.embed(token), h)
            token = self.head(h).argmax(-1)
            return count + 1, token, h, written.index_put((count[None],), token)

        blank = torch.full((LONGEST + 1,), END)
        first = torch.tensor(0), torch.tensor([START]), self.encode(digits[:, None]), blank
        written = torch.while_loop(goes_on, step, first)[-1]
        return written[written != END]


def train(model: Reverser, steps: int = 600, batch: int = 64) -> None:
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(steps):
        digits = torch.randint(10, (1 + step % LONGEST, batch))
        target = F.pad(F.pad(digits.flip(0), (0, 0, 1, 0), value=START), (0, 0, 0, 1), value=END)
        h, logits = model.encode(digits), []
        for token in target[:-1]:
            h = model.decoder(model.embed(token), h)
            logits.append(model.head(h))
        optimiser.zero_grad()
        F.cross_entropy(torch.cat(logits), target[1:].flatten()).backward()
        optimiser.step()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    model = Reverser()
    train(model)
    model.eval().requires_grad_(False)

    example, length = torch.tensor([1, 2, 3]), torch.export.Dim("T")
    compiled = roulade.compile(model, (example,), dynamic_shapes=({0: length},))
    print(compiled.report)
    for digits in [7], [4, 2], [3, 1, 4, 1, 5]:
        decoded = compiled(torch.tensor(digits))
        torch.testing.assert_close(decoded, model(torch.tensor(digits)))
        print(digits, "->", decoded.tolist())


if __name__ == "__main__":
    main()
