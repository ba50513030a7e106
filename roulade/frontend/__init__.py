"""Turns a user's model into a `Program`. Each frontend is imported only when it is needed."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import InputError, ModelError, RouladeError, warn
from ..runtime.foreign import ORT_MODEL, recognize
from .source import Call, Source
from .te.source import TeModel, TeSource

TORCH_VERSION = "2.13.0"  # As the `torch` extra pins it.


def open_model(model: Any, example: Call | None, sizes: dict[str, int], **options: Any) -> Source:
    """`options` are `dynamic_shapes`, `shapes` and `constants`, each None unless it was given."""
    if isinstance(model, TeModel):
        if given := [name for name, value in options.items() if value is not None]:
            raise InputError(f"{given[0]}= does not apply to tensor expressions")
        return TeSource(model, example, sizes)
    if isinstance(model, str | os.PathLike):
        model = Path(model)
        if "\0" in str(model):
            raise InputError(f"expected the path of a model, got {str(model)!r}")
        if model.suffix.lower() not in (".onnx", ".pt2"):
            cause = _identify(model)
            raise ModelError(f"{str(model)!r} is not named .onnx or .pt2, as a model is{cause}")
        is_onnx = model.suffix.lower() == ".onnx"
    else:
        is_onnx = "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto)
    kind, own = ("ONNX", ("shapes", "constants")) if is_onnx else ("PyTorch", ("dynamic_shapes",))
    for name, value in options.items():
        if value is not None and name not in own:
            raise InputError(f"{name}= does not apply to {kind} models, which take {own}")
    try:
        if is_onnx:
            from .onnx import OnnxSource as Frontend
        else:
            _check_torch_version()
            from .torch import TorchSource as Frontend  # type: ignore[assignment]
    except ModuleNotFoundError as error:
        if error.name not in ("onnx", "torch"):
            raise
        raise RouladeError(f"{kind} models need `pip install 'roulade[{error.name}]'`") from error
    return Frontend(model, example, sizes, *(options.get(name) for name in own))


def _check_torch_version() -> None:
    """Before the frontend is imported, which another version may break."""
    if (found := str(import_module("torch").__version__)).partition("+")[0] != TORCH_VERSION:
        warn(
            f"Roulade is made for torch {TORCH_VERSION}, but this is torch {found}. Tracing relies "
            "on PyTorch's internals, so it may fail, or go wrong: "
            f"`pip install torch=={TORCH_VERSION}`"
        )


def _identify(path: Path) -> str:
    if path.suffix.lower() == ".ort":
        return f": {ORT_MODEL}"
    try:
        with path.open("rb") as file:
            cause = recognize(file.read(64))
    except OSError as error:
        cause = error.strerror
    return f": {cause}" if cause else ""
