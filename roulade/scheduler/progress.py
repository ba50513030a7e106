"""Shows a run as it goes: a live table on a terminal, and plain lines anywhere else."""

import logging
import sys
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from roulade_runtime.report import duration, gigaflops, printable, table

from .policy import History, finished
from .tuning import Budget, Tuning

HEADS = ("Task", "Weight", "Latency", "GFLOP/s", "Share", "Gain", "Trials", "Failed")

log = logging.getLogger("roulade.tuning")


def total_latency(histories: Sequence[History]) -> float:
    return sum(history.total for history in histories)


def total_gain(histories: Sequence[History]) -> float:
    """How many times as fast as with the default schedules."""
    untuned = sum(history.total * history.speedups[-1] for history in histories)
    return untuned / total_latency(histories) if untuned else 1.0


def rows(histories: Sequence[History]) -> list[tuple[History, list[str]]]:
    """The cells under `HEADS`, with the tasks that take longest first."""
    total = total_latency(histories) or 1.0

    def cells(h: History) -> list[str]:
        times = duration(h.latency), gigaflops(h.flops, h.latency)
        shares = f"{h.total / total:.0%}", f"{h.speedups[-1]:.2f}x"
        return [printable(h.name), str(h.weight), *times, *shares, str(h.trials), str(h.failures)]

    return [(h, cells(h)) for h in sorted(histories, key=lambda history: -history.total)]


class Progress:
    def __init__(self, histories: Sequence[History], tuning: Tuning, budget: Budget) -> None:
        self._histories, self._tuning, self._budget = histories, tuning, budget
        self._live: Live | None = None
        self._rounds = 0

    def __enter__(self) -> Self:
        if _wanted() and sys.stderr is not None and sys.stderr.isatty():
            console = Console(file=sys.stderr, force_jupyter=False)
            # It has no thread of its own, which would run while candidates are timed.
            self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)
            self._live.start()
        self._show(f"Tuning {len(self._histories)} task(s)")
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def refresh(self) -> None:
        if self._live:
            self._live.update(self._table(self._live.console, self._summary()), refresh=True)

    def round(self, history: History) -> None:
        self._rounds += 1
        task = f"{printable(history.name)} {duration(history.latency)}"
        self._show(f"Round {self._rounds}: {task}, {history.speedups[-1]:.2f}x. {self._summary()}")

    def finish(self, ending: str) -> None:
        summary = f"{self._summary(ended=True)}: {ending}"
        if self._live:
            self._live.update(self._table(self._live.console, summary), refresh=True)
            return
        stop = self._tuning.early_stop
        body = [[*row, finished(history, stop) or ""] for history, row in rows(self._histories)]
        lines = [line.rstrip() for line in table((*HEADS, "Stopped"), body).splitlines()]
        self._show("\n".join([*lines, summary]))

    def _summary(self, ended: bool = False) -> str:
        histories, budget = self._histories, self._budget
        measured = sum(history.latency is not None for history in histories)
        parts = [f"Estimated total {duration(total_latency(histories) or None)}"]
        if measured < len(histories):
            parts.append(f"{measured} of {len(histories)} tasks measured")
        parts += (
            f"{total_gain(histories):.2f}x",
            f"{budget.spent} trials",
            f"{budget.elapsed:.0f} s",
        )
        if not ended and (left := budget.expected_left()) is not None:
            parts.append(f"{left:.0f} s left")
        return ", ".join(parts)

    def _table(self, console: Console, caption: str) -> Table:
        numbers = (Column(head, justify="right", no_wrap=True) for head in HEADS[1:])
        names = Column(HEADS[0], no_wrap=True, max_width=max(12, console.width - 60))
        grid = Table(names, *numbers, box=None, padding=(0, 1, 0, 0), caption_justify="left")
        everything, room = rows(self._histories), max(3, console.height - 5)
        for history, row in everything[:room]:
            done = finished(history, self._tuning.early_stop)
            grid.add_row(*map(Text, row), style="dim" if done else None)
        if len(everything) > room:
            grid.add_row(f"and {len(everything) - room} more")
        grid.caption = Text(caption)
        return grid

    def _show(self, line: str) -> None:
        if self._live:
            self.refresh()
        elif log.isEnabledFor(logging.INFO) and log.hasHandlers():
            log.info("%s", line)
        elif _wanted() and sys.stderr is not None:
            print(line, file=sys.stderr, flush=True)


def _wanted() -> bool:
    """Progress is logged at INFO, and also shows where nobody has chosen a level."""
    levels = log.level, logging.getLogger("roulade").level, logging.root.level
    untouched = levels == (logging.NOTSET, logging.NOTSET, logging.WARNING)
    disabled = log.disabled or logging.root.manager.disable >= logging.INFO
    return log.isEnabledFor(logging.INFO) or (untouched and not disabled)
