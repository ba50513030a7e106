"""A small model whose weights can be found in a file, and flipped bits in that file."""

import os

import numpy as np
import torch

import roulade
from roulade_runtime.checksum import check

WEIGHT, X = np.float32(1234.567), np.ones((1, 8), "float32")


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.arange(8) + float(WEIGHT))

    def forward(self, x):
        return x.tanh() + self.bias


def compiled(**options):
    return roulade.compile(Lookup(), (torch.from_numpy(X),), check=False, **options)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def weights_in(path):
    return path.read_bytes().index(WEIGHT.tobytes())


def unnoticed(path, places):
    """Those at which a flipped bit passes. Any error but a `ModelError` comes out."""
    data, passed = path.read_bytes(), []
    with path.open("r+b") as file:
        for place in places:
            os.pwrite(file.fileno(), bytes([data[place] ^ (1 << place % 7)]), place)
            try:
                check(file)
                passed.append(place)
            except roulade.ModelError:
                pass
            os.pwrite(file.fileno(), data[place : place + 1], place)
    return passed
