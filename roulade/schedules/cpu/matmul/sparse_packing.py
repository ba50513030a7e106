"""Lays a block of a sparse weight out in steps. See sparse.py for the words.

Each function takes [column, k], and `shift`, the place in the copy of the first k.
"""

from typing import NamedTuple

import numpy as np


class SparseSteps(NamedTuple):
    lengths: np.ndarray  # For each group of columns, how many steps it has.
    places: np.ndarray  # For each step, a row of uint16.
    weights: np.ndarray  # For each step, one for each column of its group.


def chained(block: np.ndarray, shift: int, kc: int, together: int, width: int) -> SparseSteps:
    """A step has a k for each chain. Padding has the k `kc`."""
    chains, abreast = block.reshape(len(block) // width, width, -1), together // width
    chain, k = np.nonzero((chains != 0).any(1))
    counts = np.bincount(chain, minlength=len(chains))
    lengths = counts.reshape(-1, abreast).max(1)
    rank = np.arange(len(chain)) - (np.cumsum(counts) - counts)[chain]
    at = (np.cumsum(lengths) - lengths)[chain // abreast] + rank, chain % abreast
    places = np.full((lengths.sum(), abreast), kc, "uint16")
    weights = np.zeros((*places.shape, width), block.dtype)
    places[at], weights[at] = k + shift, chains[chain, :, k]
    return SparseSteps(lengths, places, weights.reshape(len(places), together))


def windowed(block: np.ndarray, shift: int, kc: int, together: int, window: int) -> SparseSteps:
    """A step has its window's first k, and then a byte for each column: its k in the window.

    The window starts at the earliest k that a column still needs. Columns that need none of
    it have a weight of zero.
    """
    column, k = np.nonzero(block)
    values, k = np.append(block[column, k], block.dtype.type(0)), np.append(k + shift, 0)
    counts = np.bincount(column, minlength=len(block)).reshape(-1, together)
    ends = np.cumsum(counts).reshape(counts.shape)
    at, none = ends - counts, np.zeros((0, together), "uint8")
    steps = [(np.zeros(0, int), np.zeros(0, int), none, none.astype(block.dtype))]
    while (groups := np.flatnonzero((at < ends).any(1))).size:
        own = at[groups]
        wanted = np.where(own < ends[groups], k[own], kc + window)
        first = np.minimum(wanted.min(1), kc - window)
        taken = wanted < first[:, None] + window
        offsets = np.where(taken, wanted - first[:, None], 0).astype("uint8")
        steps.append((groups, first, offsets, values[np.where(taken, own, -1)]))
        at[groups] += taken
    groups, first, offsets, weights = map(np.concatenate, zip(*steps, strict=True))
    order = np.argsort(groups, kind="stable")
    places = np.column_stack([first.astype("uint16"), offsets.view("uint16")])
    return SparseSteps(np.bincount(groups, minlength=len(counts)), places[order], weights[order])
