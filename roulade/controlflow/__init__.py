"""Passes that know loops."""

from .hoisting import hoist
from .matmuls import merge_matmuls, sink_matmuls, split_matmuls
from .peeled import absorb_peeled
from .rolling import roll
from .subscripts import resolve_subscripts
from .writes import stack_writes
