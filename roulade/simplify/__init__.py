"""Passes that make a graph smaller or cheaper. Constants fold as nodes are built, in `ops`."""

from .dead import remove_dead
from .joins import merge_joins
from .layouts import choose_layouts
from .repeated import merge_repeated
from .weights import STORAGES, shrink_weights
