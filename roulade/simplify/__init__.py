"""Passes that make a graph smaller or cheaper. Constants fold as nodes are built, in `ops`."""

from .concats import merge_concats
from .dead import remove_dead
from .halving import halve_exact_weights
from .layouts import choose_layouts
from .narrowing import narrow_matmuls
from .quantized import keep_quantized, widen_quantized
from .subexpressions import eliminate_common_subexpressions, share_constants
from .weights import Weights, check_patterns, patterns_of, shrink_weights
