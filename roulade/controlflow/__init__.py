"""Passes that know loops."""

from .growth import append_in_place
from .hoisting import hoist
from .products import merge_products, sink_products, split_products
from .rolling import roll
