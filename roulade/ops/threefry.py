"""The block cipher behind random numbers. It only adds, rotates and xors, as every target can."""

from .terms import Term

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key: Term, counter: Term) -> Term:
    """Threefry-2x32 with 20 rounds. Each uint64 holds two words, the first in its low half."""
    low, high = _words(key)
    keys = low, high, low ^ high ^ _PARITY
    x, y = (word + added for word, added in zip(_words(counter), keys, strict=False))
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << bits) | (y >> 32 - bits)) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return x.to("uint64") | (y.to("uint64") << 32)


def _words(x: Term) -> tuple[Term, Term]:
    return x.to("uint32"), (x >> 32).to("uint32")
