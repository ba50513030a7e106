"""Passes that know loops."""

from .growth import append_in_place
from .hoisting import hoist
from .matmuls import merge_matmuls, sink_matmuls, split_matmuls
from .rolling import roll
