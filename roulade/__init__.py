"""Roulade compiles PyTorch and ONNX models to native libraries, and keeps their loops rolled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

try:
    from roulade_runtime.model import Model, load
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("roulade_runtime"):
        raise
    raise ModuleNotFoundError(
        "roulade_runtime is missing. `roulade` and `roulade-runtime` both hold it, so uninstalling "
        "either removes it. Install `roulade` again, with pip's --force-reinstall --no-deps.",
        name=error.name,
    ) from None

from roulade_runtime import __version__
from roulade_runtime.vm import import_tvm

from .errors import InputError, ModelError, RouladeError, RouladeWarning, UnsupportedError

if TYPE_CHECKING:
    from .compiler import Method, Tuning, compile, custom_op, from_te, tune
    from .verification import verify

__all__ = [
    "InputError",
    "Method",
    "Model",
    "ModelError",
    "RouladeError",
    "RouladeWarning",
    "Tuning",
    "UnsupportedError",
    "compile",
    "custom_op",
    "from_te",
    "load",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The compiler takes seconds to import, which a program that only loads a library is spared."""
    if name not in __all__:
        raise AttributeError(f"module 'roulade' has no attribute {name!r}")
    import_tvm()
    return getattr(
        import_module(".verification" if name == "verify" else ".compiler", __name__), name
    )
