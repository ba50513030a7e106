"""Turns a user's model into a `Program`. Each frontend is imported only when it is needed."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from roulade_runtime.foreign import ORT_MODEL, recognize

from ..errors import InputError, ModelError, RouladeError, warn
from .original import Original
from .source import Call, Source

TORCH_VERSION = "2.13.0"  # As the `torch` extra pins it.


def open_model(model: Any, example: Call | None, sizes: dict[str, int], **options: Any) -> Source:
    """`options` are `dynamic_shapes`, and the like, each None unless it was given.

    `shared` is the `state` of all methods, of which this model may have any part.
    """
    if _is_tensor_expressions(model):
        from .te.source import TeSource

        if given := [name for name, x in options.items() if x is not None and name != "shared"]:
            raise InputError(f"{given[0]}= does not apply to tensor expressions")
        return TeSource(model, example, sizes)
    model, is_onnx = _classified(model)
    kind = "ONNX" if is_onnx else "PyTorch"
    own = (*(("shapes", "constants") if is_onnx else ("dynamic_shapes",)), "stream")
    own += ("state",) * is_onnx
    shared = {"shared": options.pop("shared", None)}
    for name, value in options.items():
        if value is not None and name not in own:
            raise InputError(f"{name}= does not apply to {kind} models, which take {own}")
    with _importing(kind):
        if is_onnx:
            from .onnx import OnnxSource as Frontend
        else:
            _check_torch_version()
            from .torch import TorchSource as Frontend  # type: ignore[assignment]
    return Frontend(model, example, sizes, *map(options.get, own), **(shared if is_onnx else {}))


def open_original(
    model: Any, call: Call | None, constants: Mapping[str, Any], state: Mapping[str, Any] = {}
) -> Original:
    """The model as its framework runs it. Calls leave out the ONNX `constants` and `state`."""
    if _is_tensor_expressions(model):
        raise InputError("tensor expressions have no original to be compared with")
    model, is_onnx = _classified(model)
    with _importing("ONNX" if is_onnx else "PyTorch"):
        if is_onnx:
            from .onnx.original import OnnxOriginal

            return OnnxOriginal(model, call, constants, state)
        from .torch.reference.original import TorchOriginal

        return TorchOriginal(model, call)


def open_in_turn(
    originals: Mapping[str, Any], methods: Mapping[str, Callable[..., Any]]
) -> tuple[Original, Callable[..., Any]]:
    """One call of each of a PyTorch model's methods as one call, and the same of a library's."""
    from .torch.reference.original import TorchOriginal, in_turn

    examples = {name: (x.call.args, dict(x.call.kwargs)) for name, x in originals.items()}
    whole = in_turn({name: x.model for name, x in originals.items()})
    return TorchOriginal(whole, Call((), examples)), in_turn(methods)


def _is_tensor_expressions(model: Any) -> bool:
    """Their module imports TVM, which a command that only opens a library is spared."""
    return isinstance(model, getattr(sys.modules.get(f"{__name__}.te.source"), "TeModel", ()))


def _classified(model: Any) -> tuple[Any, bool]:
    """The model, or its `Path`, and whether it is ONNX."""
    if not isinstance(model, str | os.PathLike):
        return model, "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto)
    path = Path(model)
    if "\0" in str(path):
        raise InputError(f"expected the path of a model, got {str(path)!r}")
    if path.suffix.lower() not in (".onnx", ".pt2"):
        cause = _identify(path)
        raise ModelError(f"{str(path)!r} is not named .onnx or .pt2, as a model is{cause}")
    return path, path.suffix.lower() == ".onnx"


@contextmanager
def _importing(kind: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("onnx", "torch"):
            raise
        raise RouladeError(f"{kind} models need `pip install 'roulade[{error.name}]'`") from error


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
