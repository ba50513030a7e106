"""From operators to TIR, and from TIR to a shared library with the C runtime in it."""

from .builder import Builder
from .linking import link
from .target import Target, make_target
