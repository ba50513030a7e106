"""Passes that know loops."""

from .channels import Scan
from .fission import split_loops
from .hoisting import hoist
from .matmuls import merge_matmuls, sink_matmuls, split_matmuls
from .peeled import absorb_peeled
from .rolling import roll
from .scans import find_scans
from .subscripts import resolve_subscripts
from .writes import stack_writes
