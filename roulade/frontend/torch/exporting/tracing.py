"""The settings under which PyTorch traces a model."""

import gc
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo.config
import torch.export._trace
import torch.fx.experimental._config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.proxy import TracerBase

from ....errors import RouladeError, RouladeWarning
from ..diagnostics.failures import explained, is_users_own
from ..diagnostics.lines import Line, frames_to_record, noting_fixed_sizes, users_line

# Tracing sets flags and replaces methods for the whole process.
process_wide = threading.RLock()


@contextmanager
def tracing(purpose: str, suspect: Line | None = None) -> Iterator[None]:
    """An error names the user's line that raised it, or else the `suspect`."""
    with (
        process_wide,
        torch.inference_mode(False),
        torch.no_grad(),
        warnings.catch_warnings(),
        _quietly(),
        _collecting_rarely(),
        replacing(TracerBase, "_filter_traceback_frames", frames_to_record),
        replacing(ShapeEnv, "_set_replacement", noting_fixed_sizes(ShapeEnv._set_replacement)),
        torch._dynamo.config.patch(allow_rnn=True),
        # Otherwise PyTorch assumes that no symbolic size is 1, and leaves no record of it.
        torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
    ):
        # What a call assigns becomes state. The other is about PyTorch's own internals.
        warnings.filterwarnings("ignore", ".*(assigned during export|LeafSpec)")
        try:
            yield
        except RouladeWarning:
            raise
        except RouladeError as error:
            if (line := users_line(error)) and line.file not in str(error):
                error.args = (f"{error}\n  at {line}",)
            raise
        except Exception as error:
            # PyTorch's traceback has graphs in it, and a hundred lines that are not the user's.
            cause = error if is_users_own(error) else None
            raise explained(error, purpose, suspect) from cause


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs or prints a failure, with its graph so far, and then raises it as well."""
    tracer = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING or threading.get_ident() != tracer

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.export._trace, "print", lambda *_, **__: None))
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.startswith("torch.") and isinstance(logger, logging.Logger):
                logger.addFilter(is_kept)
                stack.callback(logger.removeFilter, is_kept)
        yield


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Most objects that tracing makes are nodes, which last: looking for garbage is wasted."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, 100_000), *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)


@contextmanager
def replacing(owner: object, name: str, method: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)
