"""Lays a block of a sparse weight out in steps. See sparse.py for the words.

Each function takes [column, term], and `shift`, the place in the copy of the first term.
"""

from typing import NamedTuple

import numpy as np


class Steps(NamedTuple):
    lengths: np.ndarray  # For each group of columns, how many steps it has.
    places: np.ndarray  # For each step, a row of uint16.
    weights: np.ndarray  # For each step, one for each column of its group.


def chained(terms: np.ndarray, shift: int, depth: int, together: int, width: int) -> Steps:
    """A step has a term for each chain. Padding has the term `depth`."""
    chains, abreast = terms.reshape(len(terms) // width, width, -1), together // width
    chain, term = np.nonzero((chains != 0).any(1))
    counts = np.bincount(chain, minlength=len(chains))
    lengths = counts.reshape(-1, abreast).max(1)
    rank = np.arange(len(chain)) - (np.cumsum(counts) - counts)[chain]
    at = (np.cumsum(lengths) - lengths)[chain // abreast] + rank, chain % abreast
    places = np.full((lengths.sum(), abreast), depth, "uint16")
    weights = np.zeros((*places.shape, width), terms.dtype)
    places[at], weights[at] = term + shift, chains[chain, :, term]
    return Steps(lengths, places, weights.reshape(len(places), together))


def windowed(terms: np.ndarray, shift: int, depth: int, together: int, window: int) -> Steps:
    """A step has its window's first term, and then a byte for each column: its term in the window.

    The window starts at the earliest term that a column still needs. Columns that need none of
    it have a weight of zero.
    """
    column, term = np.nonzero(terms)
    values, term = np.append(terms[column, term], terms.dtype.type(0)), np.append(term + shift, 0)
    counts = np.bincount(column, minlength=len(terms)).reshape(-1, together)
    ends = np.cumsum(counts).reshape(counts.shape)
    at, none = ends - counts, np.zeros((0, together), "uint8")
    steps = [(np.zeros(0, int), np.zeros(0, int), none, none.astype(terms.dtype))]
    while (groups := np.flatnonzero((at < ends).any(1))).size:
        own = at[groups]
        wanted = np.where(own < ends[groups], term[own], depth + window)
        first = np.minimum(wanted.min(1), depth - window)
        taken = wanted < first[:, None] + window
        offsets = np.where(taken, wanted - first[:, None], 0).astype("uint8")
        steps.append((groups, first, offsets, values[np.where(taken, own, -1)]))
        at[groups] += taken
    groups, first, offsets, weights = map(np.concatenate, zip(*steps, strict=True))
    order = np.argsort(groups, kind="stable")
    places = np.column_stack([first.astype("uint16"), offsets.view("uint16")])
    return Steps(np.bincount(groups, minlength=len(counts)), places[order], weights[order])
