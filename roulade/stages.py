"""Shows on a terminal which stage a long compile is in."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 2.0

# There is one terminal, so of several compiles at once only one is shown.
_terminal = threading.Lock()


class Stages:
    """The line is erased after each stage, which leaves the terminal to warnings and the tuner."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        if not _is_terminal(sys.stderr) or not _terminal.acquire(blocking=False):
            yield
            return
        try:
            with self._showing(name):
                yield
        finally:
            _terminal.release()

    @contextmanager
    def _showing(self, name: str) -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        def line() -> Text:
            text = f"Roulade is {name} ({time.monotonic() - self._start:.0f} s)"
            return Text(text, no_wrap=True, overflow="ellipsis")

        live = Live(
            console=Console(file=sys.stderr, force_jupyter=False, soft_wrap=True),
            get_renderable=line,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=_is_terminal(sys.stdout),
        )
        wait = self._start + _QUIET_SECONDS - time.monotonic()
        timer = threading.Timer(wait, live.start, kwargs={"refresh": True})
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            live.stop()


def _is_terminal(stream: object) -> bool:
    return not getattr(stream, "closed", False) and getattr(stream, "isatty", bool)()
