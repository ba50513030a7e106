"""Passes that know loops."""

from .hoisting import hoist
