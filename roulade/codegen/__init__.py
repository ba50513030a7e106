"""From operators to TIR, and from TIR to a shared library with the C runtime in it."""

from .builder import Builder
from .levels import make_targets
from .linking import link
from .target import Target, make_target

# The version of the code generator, which is part of every task's key. Raise it when the same knobs
# come to run at another speed: what was measured before is then only a starting point for tuning.
GENERATOR = 1
