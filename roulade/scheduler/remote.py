"""Workers on the servers of a TVM RPC tracker. A server needs TVM, and nothing of Roulade."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from tvm import rpc

from ..errors import RouladeError
from .records import cpu_model
from .tuning import Budget, split_tracker
from .workers import POLL_SECONDS, Failure, Lost, OutOfTime, Worker, died, hung

_ANSWERED, _LATE = 1000, 1001  # As in c/relay.c.
_CONNECT_SECONDS = 3.0
_NETWORK_SECONDS = 10.0  # Allowed for any call, on top of its own work.
_BYTES_PER_SECOND = 1e6  # The slowest network that is not taken for a dead one.

log = logging.getLogger("roulade.tuning")


def connect(address: str, folder: Path, budget: Budget) -> tuple[list[Worker], str]:
    """A worker on every free server of the first one's CPU model, and that model."""
    parts = split_tracker(address)
    assert parts is not None
    host, port, key = parts
    try:
        # TVM's own client would try for a minute.
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
        tracker = _within(_CONNECT_SECONDS, None, lambda: rpc.connect_tracker(host, port))
        free = _free_servers(tracker, key)
    except (OSError, RuntimeError, UnicodeError) as error:
        raise RouladeError(f"cannot reach an RPC tracker at {host}:{port}: {error}") from error
    if not free:
        raise RouladeError(f"the RPC tracker at {host}:{port} has no free server of key {key!r}")
    workers: list[Worker] = []
    models: list[str] = []
    for number in range(1, free + 1):
        worker = RemoteWorker(folder, budget, f"RPC server {number} of {address}")
        try:
            worker.open(lambda: tracker.request(key, max_retry=1))
            models.append(cpu_model(worker.cpuinfo()))
            if models[-1] != models[0]:
                raise Failure(f"its CPU, {models[-1]}, is not the first server's")
            workers.append(worker)
        except OutOfTime:
            return workers, models[0] if models else cpu_model()
        except (Lost, Failure) as error:
            log.warning("not using %s: %s", worker.name, error)
            worker.close()
    if not workers:
        raise RouladeError(f"no RPC server of {address} could run Roulade's worker")
    return workers, models[0]


def _free_servers(tracker: Any, key: str) -> int:
    """Waits a moment for servers that are registered, but are still ending another session."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        summary = _within(_CONNECT_SECONDS, None, tracker.summary)
        known = sum(server.get("key") == f"server:{key}" for server in summary["server_info"])
        free = int(summary["queue_info"].get(key, {}).get("free", 0))
        if free >= max(1, known) or time.monotonic() > deadline:
            return free
        time.sleep(POLL_SECONDS)


class RemoteWorker(Worker):
    def __init__(self, folder: Path, budget: Budget, name: str) -> None:
        super().__init__(folder, budget)
        self.name = name
        self._session: Any = None
        self._relay: Any = None
        self._lost: str | None = None  # How.
        self._uploaded: set[str] = set()
        self._largest = 0  # Of the uploads: a guess at the size of a download.

    def open(self, request: Callable[[], Any]) -> None:
        self._session = self._call(request)
        self.provide(["worker", "relay.so"])
        self._relay = self._call(lambda: self._session.load_module("relay.so"))

    def provide(self, names: Iterable[str]) -> None:
        for name in set(names) - self._uploaded:
            self._upload(name, (self.folder / name).read_bytes())
            self._uploaded.add(name)

    def withdraw(self, names: Iterable[str]) -> None:
        gone = self._uploaded.intersection(names)
        self._uploaded -= gone
        with suppress(Lost, OutOfTime):  # The next piece of work finds out.
            self._call(lambda: [self._session.remove(name) for name in gone])

    def read(self, name: str) -> bytes:
        seconds = self._largest / _BYTES_PER_SECOND
        return bytes(self._call(lambda: self._session.download(name), seconds))

    def stop(self) -> None:
        with suppress(Lost, OutOfTime):
            self._call(lambda: self._relay["stop"]())

    def close(self) -> None:
        """Ends the session, and so the worker, and gives the server back to the tracker."""
        self._session = self._relay = None

    def _exchange(self, request: bytes, timeout: float) -> bytes:
        self._upload("request", request)
        code = self._call(lambda: self._relay["ask"](int(timeout * 1000)), timeout)
        if code != _ANSWERED:
            raise hung(timeout) if code == _LATE else died(code)
        return self.read("reply")

    def _upload(self, name: str, data: bytes) -> None:
        self._largest = max(self._largest, len(data))
        seconds = len(data) / _BYTES_PER_SECOND
        self._call(lambda: self._session.upload(bytearray(data), name), seconds)

    def _call(self, function: Callable[[], Any], seconds: float = 0.0) -> Any:
        if self._lost is None:
            try:
                return _within(seconds + _NETWORK_SECONDS, self.budget, function)
            except OutOfTime:
                raise
            except Exception as error:  # TVM has no one type for a broken connection.
                self._lost = str(error).strip().rpartition("\n")[2]
                self.close()
        raise Lost(f"lost {self.name}: {self._lost}")


def _within(seconds: float, budget: Budget | None, function: Callable[[], Any]) -> Any:
    """TVM's calls have no timeouts. One that does not return is left behind, on its thread."""
    future, deadline = Future[Any](), time.monotonic() + seconds

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    if budget and budget.overdue:
        raise OutOfTime
    threading.Thread(target=run, daemon=True).start()
    while not wait([future], POLL_SECONDS).done:
        if budget and budget.overdue:
            raise OutOfTime
        if time.monotonic() > deadline:
            raise TimeoutError(f"no answer in {seconds:.0f} s")
    return future.result()
