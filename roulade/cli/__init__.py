"""The `roulade` command. See docs/command-line.md.

Nothing here imports TVM, torch or onnx before a command needs it.
"""

from .running import main
