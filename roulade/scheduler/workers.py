"""Starts the processes of c/worker.c, talks to them, and shares out work among them."""

import logging
import os
import queue
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from roulade_runtime.files import temporary_folder
from roulade_runtime.threads import unpinned

from ..codegen import Target
from ..errors import RouladeError
from ..linker import compiler
from ..linker.linking import SOURCES
from .tuning import Budget

Item = TypeVar("Item")
Result = TypeVar("Result")

POLL_SECONDS = 0.1  # How soon a wait notices that the budget has ended.

log = logging.getLogger("roulade.tuning")


class Failure(Exception):
    """A candidate did not build, did not run, or was wrong."""


class OutOfTime(Exception):
    """The budget ended before the work did."""


class Lost(Exception):
    """A machine is gone, through no fault of the candidate."""


class Worker:
    """A process on this machine, started when it is needed and again after it has died."""

    def __init__(self, folder: Path, budget: Budget) -> None:
        self.folder, self.budget = folder, budget
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, commands: Sequence[str], timeout: float) -> list[float]:
        """The answer to each command."""
        if self.budget.overdue:
            raise OutOfTime
        try:
            reply = self._exchange(f"{' '.join(commands)} end\n".encode(), timeout)
            if b"!" in reply:
                raise Failure(reply.partition(b"!")[2].decode(errors="replace").strip())
            return [float(answer) for answer in reply.split()]
        except BaseException:
            self.stop()
            raise

    def provide(self, names: Iterable[str]) -> None:
        """Makes files of the local folder readable to the process."""

    def withdraw(self, names: Iterable[str]) -> None:
        """Undoes `provide`."""

    def read(self, name: str) -> bytes:
        """A file that the process has written."""
        return (self.folder / name).read_bytes()

    def cpuinfo(self) -> str:
        self.ask(["cpu cpuinfo"], 10)
        return self.read("cpuinfo").decode(errors="replace")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()

    def close(self) -> None:
        self.stop()

    def _exchange(self, request: bytes, timeout: float) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            with unpinned():
                self._process = subprocess.Popen(
                    [self.folder / "worker"],
                    cwd=self.folder,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # Ctrl-C is for the parent alone.
                )
        process, reply, deadline = self._process, b"", time.monotonic() + timeout
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
        answers = select.poll()
        answers.register(process.stdout, select.POLLIN)
        while not reply.endswith(b"\n"):
            if answers.poll(POLL_SECONDS * 1000):
                reply += (chunk := os.read(process.stdout.fileno(), 4096))
                if not chunk:
                    raise died(process.wait())
            elif self.budget.overdue:
                raise OutOfTime
            elif time.monotonic() > deadline:
                raise hung(timeout)
        return reply


def died(code: int) -> Failure:
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    return Failure(f"the worker died: {how}")


def hung(timeout: float) -> Failure:
    return Failure(f"no answer in {timeout:.1f} s")


class Pool:
    """The workers of a run: one for each machine."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = list(workers)

    def map(
        self, work: Callable[[Worker, Item], Result], items: Sequence[Item]
    ) -> list[Result | Failure | None]:
        """The result for each item, or None if time or machines ran out before it."""
        results: list[Result | Failure | None] = [None] * len(items)
        waiting = queue.SimpleQueue[int]()
        for k in range(len(items)):
            waiting.put(k)

        def serve(worker: Worker) -> None:
            with suppress(queue.Empty):
                while True:
                    k = waiting.get_nowait()
                    try:
                        results[k] = work(worker, items[k])
                    except OutOfTime:
                        pass
                    except (Failure, OSError) as error:
                        results[k] = Failure(str(error))
                    except Lost as error:
                        log.warning("%s", error)
                        self.workers.remove(worker)
                        waiting.put(k)
                        return

        while self.workers and not waiting.empty():
            if len(self.workers) == 1:
                serve(self.workers[0])
                continue
            with ThreadPoolExecutor(len(self.workers)) as threads:
                list(threads.map(serve, list(self.workers)))
        return results

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


def install(folder: Path, name: str, target: Target, *options: str) -> None:
    """Compiles a source of c/ to a file of that name."""
    cc = compiler(target.platform)
    (folder / name).write_bytes(_compiled(name, *cc.command, *cc.openmp, *options))
    (folder / name).chmod(0o700)


@cache
def _compiled(name: str, *command: str) -> bytes:
    source = (Path(__file__).parent / "c" / name).with_suffix(".c")
    command += "-O1", f"-I{SOURCES}"
    with temporary_folder() as folder:
        done = subprocess.run(
            [*command, str(source), "-ldl", "-o", name],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        if done.returncode:
            raise RouladeError(f"the C compiler {command[0]!r} failed:\n{done.stderr[-2000:]}")
        return (folder / name).read_bytes()
