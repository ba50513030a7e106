"""The settings under which PyTorch traces a model."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch._dynamo.config
import torch.fx.experimental._config

from ...errors import ModelError, RouladeError, RouladeWarning

# Tracing sets flags and replaces methods for the whole process.
_lock = threading.RLock()


@contextmanager
def tracing(purpose: str) -> Iterator[None]:
    with (
        _lock,
        torch.inference_mode(False),
        torch.no_grad(),
        warnings.catch_warnings(),
        torch._dynamo.config.patch(allow_rnn=True),
        # Otherwise PyTorch assumes that no symbolic size is 1, and leaves no record of it.
        torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
    ):
        # The first is checked by `attributes`, and the second is about PyTorch's own internals.
        warnings.filterwarnings("ignore", ".*(assigned during export|LeafSpec)")
        try:
            yield
        except (RouladeError, RouladeWarning):
            raise
        except Exception as error:
            hint = ""
            if type(error).__name__ == "GuardOnDataDependentSymNode":
                hint = "Python cannot branch on a tensor's values: use torch.cond or while_loop. "
            cause = f"{type(error).__name__}: {error}"
            raise ModelError(f"torch.export could not {purpose}. {hint}{cause}") from error


@contextmanager
def replacing(owner: type, name: str, method: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)
