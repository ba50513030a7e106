"""The files in `log_dir`. The two logs are only ever appended to; the page is of the last run."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from roulade_runtime.files import replacing

from ..errors import InputError, RouladeError
from .page import page
from .policy import History, Pick
from .progress import total_latency
from .records import Record
from .tuning import Budget, Tuning

log = logging.getLogger("roulade.tuning")


class Logbook:
    def __init__(self, tuning: Tuning, budget: Budget) -> None:
        self._tuning, self._budget = tuning, budget
        self._folder = None if tuning.log_dir is None else Path(tuning.log_dir).expanduser()
        self._run = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._curve: list[tuple[float, float]] = []  # Elapsed seconds, and estimated latency.
        self._warned = False
        try:
            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"log_dir {str(self._folder)!r} cannot be made a folder: {error.strerror}"
            raise InputError(message) from error

    def start(self, histories: Sequence[History]) -> None:
        """Notes the latency before the first round."""
        self._point(histories)

    def round(
        self,
        histories: Sequence[History],
        pick: Pick,
        records: Sequence[Record],
        seconds: Mapping[str, float],
    ) -> None:
        self._point(histories)
        history, (elapsed, total) = histories[pick.task], self._curve[-1]
        entry = {
            "run": self._run,
            "round": len(self._curve) - 1,
            "elapsed": elapsed,
            "task": history.key,
            "name": history.name,
            "reason": pick.reason,
            "search": records[0].search,
            "won": any(record.confirmed for record in records),
            "trials": len(records),
            "errors": [record.error for record in records if record.error],
            "latency": history.latency,
            "speedup": history.speedups[-1],
            "floor": history.floor,
            "estimated_latency": total,
            "seconds": seconds,
        }
        self._append("rounds.jsonl", json.dumps(entry))

    def finish(self, histories: Sequence[History], ending: str, seconds: dict[str, float]) -> None:
        if self._folder is None:
            return
        curve = [*self._curve, (self._budget.elapsed, total_latency(histories))]
        text = page(histories, curve, seconds, ending, self._tuning)
        with self._writing(), replacing(self._folder / "tuning.html") as file:
            file.write(text.encode())

    def _point(self, histories: Sequence[History]) -> None:
        elapsed, total = self._budget.elapsed, total_latency(histories)
        self._curve.append((elapsed, total))
        self._append(
            "total_latency.tsv",
            f"ElapsedTime(s)\t{elapsed:.0f}\tEstimatedLatency(ms)\t{total * 1e3:.6f}"
            f"\tTrials\t{self._budget.spent}",
        )

    def _append(self, name: str, line: str) -> None:
        if self._folder:
            with self._writing(), (self._folder / name).open("a", encoding="utf-8") as file:
                file.write(line + "\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A log that cannot be written is no reason to stop tuning."""
        try:
            yield
        except (OSError, RouladeError) as error:
            if not self._warned:
                log.warning("cannot write the logs in %s: %s", self._folder, error)
            self._warned = True
