"""Tells whether two graphs compute the same, and which of their inputs they need."""

import re
from collections import defaultdict
from collections.abc import Hashable
from itertools import count

import numpy as np
import xxhash

from ....ir import Graph, Symbol, Value
from ....ir.printer import show
from ....simplify import remove_dead


def needed(graph: Graph) -> set[Value | Symbol]:
    """What the graph's outputs and checks depend on. The other nodes are removed."""
    live: set[Value | Symbol] = set()
    remove_dead(graph, live)
    return live


def fingerprint(graph: Graph) -> Hashable:
    """Equal only for graphs that do the same with their inputs, taken in order."""
    needed(graph)
    numbers = defaultdict[str, int](count().__next__)  # Each conversion makes its own symbols.
    text = re.sub(r"([?@])\d+", lambda found: f"{found[1]}{numbers[found[0]]}", show(graph))
    constants = (x.data for x in graph.captures() if x.data is not None and x.count != 1)
    return text, tuple(xxhash.xxh3_128_digest(np.ascontiguousarray(x).data) for x in constants)
