"""Roulade compiles PyTorch and ONNX models to native libraries, and keeps their loops rolled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from roulade_runtime.model import Model, load
from roulade_runtime.vm import import_tvm

from .errors import InputError, ModelError, RouladeError, RouladeWarning, UnsupportedError

if TYPE_CHECKING:
    from .compiler import Method, Tuning, compile, custom_op, from_te, tune
    from .verification import verify

__version__ = "0.1.0"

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
