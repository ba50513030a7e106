"""A model with each kind of kernel that holds large tiles, with no more work than that takes."""

import torch
from torch import nn
from torch.nn import functional as F


class LargeTiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.long = nn.Linear(512, 256), nn.Linear(8192, 32)
        self.int8, self.int4 = nn.Linear(2048, 64), nn.Linear(2048, 64)
        self.winograd = nn.Conv2d(128, 128, 3, padding=1)
        self.stencil = nn.Conv2d(3, 3, 5, padding=2)
        self.lstm = nn.LSTM(64, 64, num_layers=2)

    def forward(self, x):
        heads = x.view(1, 4, 256, 64)
        state, states = torch.zeros(512), []
        for row in x.view(128, 512).unbind()[:32]:
            states.append(state := state * 0.5 + row)
        return (
            self.dense(x.view(128, 512)),
            self.long(x.view(8, 8192)),
            self.int8(x.view(32, 2048)),
            self.int4(x.view(32, 2048)),
            self.winograd(x.view(2, 128, 16, 16)),
            self.stencil(x[:49152].view(1, 3, 128, 128)),
            F.scaled_dot_product_attention(heads, heads * 0.5, heads + 1, is_causal=True),
            self.lstm(x.view(256, 4, 64))[0],
            torch.stack(states),
            x.view(16, 4096).exp().softmax(1),
            x.sort().values,
        )


WEIGHTS = {"int8.*": "int8", "int4.*": "int4"}
