"""PyTorch models, read through `torch.export`.

`exporting` traces one call, `interpreter` runs the `converters` over its graph, and `joining` makes
one program of the traces of all states and sizes.
"""

from . import converters
from .registry import supported_operators
from .source import TorchSource
