"""TorchScript. Traced modules and scripted functions run under tracing, scripted modules do not."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.jit import RecursiveScriptModule, ScriptModule, TracedModule

from ....errors import UnsupportedError
from .lines import Line


def refuse_scripted(model: Any) -> None:
    """For the model itself. One inside it is refused if it is called."""
    if isinstance(model, RecursiveScriptModule):
        raise scripted_refusal("", None)


def scripted_in(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, ScriptModule):
        for child in module.children():
            yield from scripted_in(child)
    elif not isinstance(module, TracedModule):
        yield module


def scripted_refusal(path: str, line: Line | None) -> UnsupportedError:
    subject = f"{path!r} is" if path else "the model calls" if line else "the model is"
    return UnsupportedError(
        f"{subject} a scripted module, from torch.jit.script or "
        "torch.jit.load, and TorchScript cannot be exported"
        + (f"\n  at {line}" if line else "")
        + "\nPass the original module in its place, or export it to ONNX and compile that."
    )
