"""PyTorch models, read through `torch.export`.

`capture` exports the model, `decompose` leaves only operators that have a converter, and `program`
runs the converters over what is left.
"""

from . import converters
from .registry import supported_operators
from .source import TorchSource
