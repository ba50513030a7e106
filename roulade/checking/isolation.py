"""Runs work that may never end, or may crash, in a child process."""

import faulthandler
import os
import resource
import select
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_MORE_MEMORY = 4 << 30


def isolated(work: Callable[[], str], seconds: float) -> str:
    """What the work gives. Raises `ChildProcessError` if it fails, or does not end in time."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe:
        try:
            # Python warns that a lock may stay held in the child, which then runs out of time.
            with warnings.catch_warnings(action="ignore"):
                child = os.fork()
            if not child:
                _serve(work, writing)
        finally:
            os.close(writing)
        try:
            poll = select.poll()
            poll.register(pipe)
            answer = pipe.readline() if poll.poll(seconds * 1000) else b""
        finally:
            with suppress(ChildProcessError, ProcessLookupError):  # SIGCHLD may be ignored.
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if not answer.startswith(b"+"):
        raise ChildProcessError(answer[1:].decode().strip() or "it crashed or ran out of time")
    return answer[1:-1].decode()


def _serve(work: Callable[[], str], pipe: int) -> NoReturn:
    """Answers with one line."""
    try:
        try:
            _confine()
            answer = f"+{work()}"
        except Exception as error:
            answer = f"-{error!r}"
        with os.fdopen(pipe, "wb") as file:
            file.write(" ".join(answer.splitlines()).encode(errors="replace") + b"\n")
    finally:
        os._exit(0)


def _confine() -> None:
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    for stream in 1, 2:
        os.dup2(sys.stdout.fileno(), stream)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (used + _MORE_MEMORY,) * 2)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
