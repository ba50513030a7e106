"""The stages of `roulade.compile` one by one, so that a model is imported once for many builds."""

import tempfile
from functools import partial

import roulade
from roulade import Tuning, pipeline
from roulade.backend import choose_executor
from roulade.cache import Builds
from roulade.codegen import make_target
from roulade.frontend import open_model
from roulade.frontend.source import Call
from roulade.ops.primitive import Kind
from roulade.partition.kernels import Alias
from roulade.scheduler import choose_schedules, rounds  # noqa: F401  Its import is not tuning.
from roulade.scheduler.bench import open_bench
from roulade.scheduler.limits import Limits, footprint
from roulade.scheduler.tuning import Budget
from roulade.schedules import template_for

TARGET = make_target()


def endless_bench():
    return open_bench(TARGET, Budget(Tuning(trials=1)), None)


class Lowered:
    def __init__(self, model, x=None, weights=None, **options):
        example = None if x is None else Call((x,), {})
        self.program = open_model(model, example, {}, **options).convert(None)
        self.tasks = pipeline.lower(self.program, weights, TARGET)
        args = example and example.args
        self._compile = partial(roulade.compile, model, args, weights=weights, **options)

    def defaults(self):
        with tempfile.TemporaryDirectory() as empty:
            return choose_schedules(self.tasks, TARGET, None, empty)

    def tune(self, tuning):
        """From an empty cache, as `compile` does it: the model, and its tasks' choices."""
        with tempfile.TemporaryDirectory() as cache:
            compiled = self._compile(tune=tuning, cache_dir=cache, check=False)
            return compiled, choose_schedules(self.tasks, TARGET, None, cache)

    def build(self, choices):
        executor, builds = choose_executor(self.program, "auto"), Builds(None)
        builds.limit = 0  # Neither reads nor fills the user's cache.
        return pipeline.build(self.program, choices, TARGET, executor, builds)

    def limit(self):
        """Seconds for the matmuls alone, at the measured peak of arithmetic or of reading.

        The other kernels count as free. Probes only ever err low, so each is the best of three.
        """
        matmuls = [template_for(t, TARGET) for t in self.tasks if t.kind is Kind.MATMUL]
        with endless_bench() as bench:
            probes = [Limits(bench) for _ in range(3)]
            return sum(
                t.task.weight * min(p.floor(t, footprint(t.task, self.tasks)) for p in probes)
                for t in matmuls
            )

    def activation_bytes(self):
        """Of the inputs and of every result outside the loops' bodies, if none shared memory."""
        graph = self.program.graph
        made = (x for n in graph.nodes if not isinstance(n.op, Alias) for x in n.outputs)
        return sum(x.nbytes for x in (*graph.inputs, *made))
