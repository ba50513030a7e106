"""Keeps the machine's speed and load out of the results of tuning."""

from types import SimpleNamespace

import pytest
from tuning_cases import PATIENCE

from roulade.scheduler import measuring, remote, tuning
from roulade.scheduler.workers import Worker


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """Only a kernel that was made to hang runs into a timeout. Workers know what they hold."""
    load, ask = measuring._load, Worker.ask

    def remembering(worker, candidate, slot):
        worker.slots = getattr(worker, "slots", {}) | {slot: candidate}
        worker.hanging = False
        load(worker, candidate, slot)
        worker.hanging = getattr(candidate, "hangs", False)

    def waiting(worker, commands, timeout):
        return ask(worker, commands, timeout + PATIENCE * (not getattr(worker, "hanging", False)))

    monkeypatch.setattr(measuring, "_load", remembering)
    monkeypatch.setattr(Worker, "ask", waiting)
    monkeypatch.setattr(remote, "_NETWORK_SECONDS", PATIENCE)


@pytest.fixture
def clock(monkeypatch):
    """The clock of budgets, which stands still unless the test moves `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(tuning, "time", clock)
    return clock
