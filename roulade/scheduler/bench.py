"""Where a run's candidates are built and measured: a temporary folder, and the workers."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..codegen import Target
from ..errors import RouladeError
from .candidates import Candidate, Recipe, build
from .records import cpu_model
from .tuning import Budget
from .workers import Failure, Pool, Result, Worker, install


@dataclass
class Bench:
    """It does one thing at a time, so that nothing is built or trained while a kernel is timed."""

    target: Target
    budget: Budget
    folder: Path
    pool: Pool
    cpu: str  # The workers'.
    crowded: bool = False  # Whether other programs have been seen on their cores.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # By activity.

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds[activity] += time.monotonic() - start

    def build(self, recipes: Sequence[Recipe]) -> list[Candidate | Failure | None]:
        with self.doing("building"):
            return build(recipes, self.target, self.folder, self.budget)

    def run(
        self,
        measure: Callable[[Worker, Candidate], Result],
        candidates: Sequence[Candidate | Failure | None],
    ) -> list[Result | Failure | None]:
        """Measures those of the candidates that were built."""

        def work(worker: Worker, candidate: Candidate | Failure | None) -> Result | Failure | None:
            if not isinstance(candidate, Candidate):
                return candidate
            start = time.monotonic()
            try:
                return measure(worker, candidate)
            finally:
                candidate.seconds += time.monotonic() - start

        with self.doing("running"):
            return self.pool.map(work, candidates)

    def discard(self, names: Iterable[str]) -> None:
        names = list(names)
        for worker in self.pool.workers:
            worker.withdraw(names)
        for name in names:
            (self.folder / name).unlink(missing_ok=True)


@contextmanager
def open_bench(target: Target, budget: Budget, rpc: str | None) -> Iterator[Bench]:
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="roulade-")))
            install(folder, "worker", target)
            if rpc is not None:
                install(folder, "relay.so", target, "-shared", "-fPIC")
        except OSError as error:
            raise RouladeError(f"cannot write to a temporary folder for tuning: {error}") from error
        if rpc is None:
            workers, cpu = [Worker(folder, budget)], cpu_model()
        else:
            from .remote import connect

            workers, cpu = connect(rpc, folder, budget)
        yield Bench(target, budget, folder, stack.enter_context(closing(Pool(workers))), cpu)
