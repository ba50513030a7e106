"""Finds how to move a weight from one layout to another, knowing neither, and says it briefly.

Packing a weight whose elements are their own numbers shows where each one goes. That gives a long
list of moves, which repeats itself as the loops that packed it do. Recompression (Jeż, 2015) finds
those loops again: in turn, it names each repeat of one symbol, and some pairs of neighbours, until
one symbol is left. c/repacking.h follows the rules of that grammar.
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

Packer = Callable[[np.ndarray], np.ndarray]  # From a weight to its packed bytes.


class Rule(IntEnum):
    """The first of a rule's three numbers."""

    MOVE = 0  # So many bytes, after skipping so many of the source.
    CLEAR = 1  # So many bytes.
    PAIR = 2  # One rule, and then another.
    REPEAT = 3  # So many times, a rule.


def places_in(source: Packer, stored: np.ndarray, wanted: Packer, weight: np.ndarray) -> np.ndarray:
    """For each element of `wanted(weight)`, its place in `source(stored)`, or -1 for padding.

    That holds only if both do no more than move elements, which the caller has to check.
    """
    numbers, places = _numbers(source, stored), np.full(weight.size + 1, -1)
    places[np.minimum(numbers, weight.size)] = np.arange(len(numbers))
    places[0] = -1
    return places[np.minimum(_numbers(wanted, weight), weight.size)]


def _numbers(pack: Packer, weight: np.ndarray) -> np.ndarray:
    """Which element lies at each place, from 1. Narrow ones take their numbers digit by digit."""
    bits, digit = 8 * weight.itemsize, f"uint{8 * weight.itemsize}"
    kind = np.promote_types(digit, np.min_scalar_type(weight.size))
    numbers = np.arange(1, weight.size + 1, dtype=kind).reshape(weight.shape)
    found = np.zeros((), kind)
    for shift in range(0, weight.size.bit_length(), bits):
        digits = (numbers >> shift).astype(digit, copy=False).view(weight.dtype)
        found = found | pack(digits).view(digit).astype(kind, copy=False) << shift
    return found


def rules_for(places: np.ndarray, itemsize: int) -> np.ndarray:
    """[rule, 3]. The last rule gathers the elements at `places` of a source."""
    is_padding = places < 0
    follows = np.where(is_padding[:-1], is_padding[1:], places[1:] == places[:-1] + 1)
    starts = np.flatnonzero(np.append(True, ~follows))
    lengths, moves = np.diff(starts, append=len(places)), ~is_padding[starts]
    firsts, skips = places[starts[moves]], np.zeros_like(lengths)
    skips[moves] = firsts - np.append(0, (firsts + lengths[moves])[:-1])
    grammar, text = _Grammar(), np.empty_like(lengths)
    for kind, own in (Rule.MOVE, moves), (Rule.CLEAR, ~moves):
        text[own] = grammar.name(kind, lengths[own] * itemsize, skips[own] * itemsize)
    while len(text) > 1:
        text = grammar.pair(grammar.repeat(text))
    return np.array(grammar.rules, "int64")


class _Grammar:
    """A symbol is the number of a rule."""

    def __init__(self) -> None:
        self.rules: list[tuple[int, int, int]] = []
        self._random = np.random.default_rng(0)

    def name(self, kind: Rule, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """A new symbol for each distinct pair of operands."""
        firsts, seconds = np.unique(a), np.unique(b)
        keys = firsts.searchsorted(a) * len(seconds) + seconds.searchsorted(b)
        distinct, before = np.unique(keys), len(self.rules)
        self.rules += (
            (kind, firsts[k // len(seconds)], seconds[k % len(seconds)]) for k in distinct
        )
        return before + distinct.searchsorted(keys)

    def repeat(self, text: np.ndarray) -> np.ndarray:
        starts = np.flatnonzero(np.append(True, text[1:] != text[:-1]))
        counts, text = np.diff(starts, append=len(text)), text[starts]
        many = counts > 1
        text[many] = self.name(Rule.REPEAT, counts[many], text[many])
        return text

    def pair(self, text: np.ndarray) -> np.ndarray:
        """Each symbol may only begin a pair or only end one, so equal stretches pair up alike."""
        begins = (self._random.random(len(self.rules)) < 0.5)[text]
        at = np.flatnonzero(begins[:-1] & ~begins[1:])
        text[at] = self.name(Rule.PAIR, text[at], text[at + 1])
        return np.delete(text, at + 1)
