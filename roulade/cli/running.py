"""Runs a command, and turns its outcome into text or JSON, and an exit code."""

import io
import json
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

from roulade_runtime.report import printable

from ..errors import InputError, ModelError, RouladeError, RouladeWarning, UnsupportedError
from .arguments import in_flags, parser
from .outcome import Exit, Outcome

FORMAT = 1  # Of the JSON.

_CODES: dict[type, Exit] = {
    InputError: Exit.USAGE,
    ModelError: Exit.MODEL,
    UnsupportedError: Exit.UNSUPPORTED,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        outcome = _outcome(words)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if "--json" in words:
            print(json.dumps({"format": FORMAT, **outcome.facts}, indent=2), flush=True)
        elif outcome.text:
            print(_safe(outcome.text), flush=True)
        return outcome.code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 128 + signal.SIGPIPE


def _outcome(words: list[str]) -> Outcome:
    try:
        options = parser().parse_args(words or ["--help"])
        module, name = options.handler.split(":")
        # Whatever a library prints is not ours to parse.
        with redirect_stdout(sys.stderr), _warnings_shown() as shown:
            outcome = getattr(import_module(f".{module}", __package__), name)(options)
        return outcome._replace(facts=outcome.facts | {"warnings": shown})
    except (RouladeError, OSError, MemoryError) as error:
        return _failure(error, _CODES.get(type(error), Exit.ENVIRONMENT))
    except Exception as error:
        traceback.print_exc()
        return _failure(error, Exit.BUG)


@contextmanager
def _warnings_shown() -> Iterator[list[str]]:
    """Ours are printed as errors are, since there is no line of Python to point at."""
    shown, show_other = list[str](), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, RouladeWarning):
            return show_other(message, category, *place)
        shown.append(in_flags(str(message)))
        print(f"roulade: warning: {_safe(shown[-1])}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=RouladeWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield shown


def _failure(error: Exception, code: Exit) -> Outcome:
    message = in_flags(str(error))
    print(f"roulade: error: {_safe(message)}", file=sys.stderr)
    facts = {"kind": type(error).__name__, "message": message}
    return Outcome({"error": facts}, "", code)


def _safe(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
