"""The ONNX frontend."""

from . import converters
from .source import OnnxSource
from .support import supported_operators
