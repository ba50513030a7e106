"""Roulade against MetaSchedule's own task scheduler, on the same tasks with the same weights.

MetaSchedule has its own rules, evolutionary search, cost model and gradient scheduler. To be fair:
- No import is on its clock, no build has a timeout, and its last round may end late.
- Its rounds and its population are smaller than stock, which would not get through its first round
  of all tasks in the time.
- Its candidates run in Roulade's worker, on Roulade's threads. So it searches under the conditions
  that it is judged by, and both sides are timed alike.
- Its three best schedules of each task are measured again, and the fastest counts.

Its functions are checked against Roulade's kernels, before the search and after it.
With --show, the saved results are only printed.
"""

import argparse
import logging
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import results
import tvm
from builds import TARGET, Lowered, endless_bench
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock
from tvm_ffi import libinfo
from tvm_tasks import module_of
from workloads import WORKLOADS, workload

from roulade import Tuning
from roulade.codegen.linking import SOURCES
from roulade.linker import compiler
from roulade.ops.primitive import Kind
from roulade.scheduler.candidates import Candidate
from roulade.scheduler.limits import footprint
from roulade.scheduler.measuring import sample
from roulade.scheduler.operands import OperandFile, mismatch
from roulade.scheduler.records import Store
from roulade.scheduler.task_tuner import TaskTuner
from roulade.scheduler.workers import Failure
from roulade.schedules import template_for

MACHINE = tvm.target.Target(dict(TARGET.tvm.export()) | {"num-cores": TARGET.threads})
THEIRS, FINALISTS, RUN_SECONDS = "MetaSchedule", 3, 30


def cc(*arguments):
    subprocess.run([*compiler(TARGET.platform).command, "-O2", "-fopenmp", *arguments], check=True)


class Arena:
    """Builds either side's kernels for one worker, with the same operands."""

    def __init__(self, tasks, bench):
        self.bench, self.tasks = bench, {task.key: task for task in tasks}
        store = Store(bench.folder, TARGET, "")
        self.tuners = {
            task: TaskTuner(template_for(task, TARGET), bench, store, footprint(task, tasks), 0)
            for task in tasks
        }
        self.plain, self.expected = {}, {}
        for task, tuner in self.tuners.items():
            default = self.ours(task, tuner.template.default())
            self.expected[task], operands = self.sample(default)[1], list(default.operands)
            if task.packed is not None:
                weight, name = task.constants[task.packed].data, f"{task.key}-weight"
                weight.tofile(bench.folder / name)
                operands[task.packed] = OperandFile("c", weight.nbytes, name)
            self.plain[task] = replace(default, operands=operands)
        cc("-c", SOURCES / "runtime.c", "-o", bench.folder / "runtime.o")

    def task_of(self, module):
        return self.tasks[module["main"].attrs["task"]]

    def ours(self, task, knobs):
        (built,) = self.bench.build([self.tuners[task].recipe(knobs)])
        assert isinstance(built, Candidate), built
        return built

    def theirs(self, module, packing=False):
        """Without `packing` it takes the weight for packed, and has only the right speed."""
        if not packing:
            module = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
        shapes = [list(info.shape) for info in ms.arg_info.ArgInfo.from_prim_func(module["main"])]
        numbers = ",".join(str(n) for shape in shapes for n in (len(shape), *shape))
        with tempfile.TemporaryDirectory(dir=self.bench.folder) as scratch:
            tvm.tirx.build(module, MACHINE).write_to_file(f"{scratch}/kernel.o")
            cc(
                *("-shared", "-Wl,-Bsymbolic", f"-DOPERANDS={len(shapes)}", f"-DSHAPES={numbers}"),
                *(f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"),
                *(Path(__file__).with_name("tvm_kernel.c"), self.bench.folder / "runtime.o"),
                *(f"{scratch}/kernel.o", "-lm", "-o", f"{scratch}.so"),
            )
        return replace(self.plain[self.task_of(module)], library=f"{Path(scratch).name}.so")

    def sample(self, candidate):
        """Seconds for one run, and the outputs."""
        samples, outputs = sample(self.bench.pool.workers[0], candidate, RUN_SECONDS)
        return median(samples), outputs

    def check(self, module):
        task, built = self.task_of(module), self.theirs(module, packing=True)
        wrong = mismatch(task, self.expected[task], self.sample(built)[1])
        assert not wrong, f"{task.name}: {wrong}"

    def in_turns(self, candidates, turns):
        times = [[self.sample(candidate)[0] for candidate in candidates] for _ in range(turns)]
        return np.median(times, 0).tolist()


def context_of(module, options):
    """TuneContext's constructor would spend a minute on importing intrinsics for integers."""
    space = ms.space_generator.PostOrderApply(None, "llvm", "llvm", "llvm")
    strategy = ms.search_strategy.EvolutionarySearch(population_size=options.population)
    log = ms.logging.get_logging_func(logging.getLogger(__name__))
    name, create = module["main"].attrs["task"], "s_tir.meta_schedule.TuneContext"
    facts = module, MACHINE, space, strategy, name, TARGET.threads, 1 + options.seed, log
    return tvm.get_global_func(create)(*facts)


def search(arena, modules, options):
    """Each task's trials, as their seconds, module and candidate."""
    trials, built, ended, start = defaultdict(list), {}, threading.Event(), time.monotonic()

    def build(given):
        try:
            candidate = arena.theirs(given.mod)
        except Exception as error:
            print(f"A candidate does not build: {str(error)[-200:]}")
            return ms.builder.BuilderResult(None, str(error))
        built[candidate.library] = given.mod, candidate
        return ms.builder.BuilderResult(candidate.library, None)

    def run(given):
        module, candidate = built.pop(given.artifact_path)
        try:
            seconds = arena.sample(candidate)[0]
        except Failure as error:
            print(f"A candidate does not run: {error}")
            return LocalRunnerFuture(error_message=str(error))
        trials[arena.task_of(module)].append((seconds, module, candidate))
        return LocalRunnerFuture([seconds])

    @derived_object
    class Builder(ms.builder.PyBuilder):
        def build(self, inputs):
            if time.monotonic() - start > options.seconds:
                ended.set()
                raise RuntimeError("its scheduler has no other way to stop at a time")
            with ThreadPoolExecutor(TARGET.threads) as threads:
                return list(threads.map(build, inputs))

    @derived_object
    class Runner(ms.runner.PyRunner):
        def run(self, inputs):
            futures = [run(given) for given in inputs]
            count, elapsed = sum(map(len, trials.values())), time.monotonic() - start
            total = sum(task.weight * min(t[0] for t in own) for task, own in trials.items())
            where = f"{count} trials, {total * 1e3:.3g} ms for {len(trials)} tasks"
            print(f"{THEIRS} after {elapsed:.0f} s: {where}", flush=True)
            return futures

    np.random.seed(options.seed)  # Its cost model guesses with this at first.
    try:
        ms.task_scheduler.GradientBased(seed=1 + options.seed).tune(
            tasks=[context_of(module, options) for module in modules],
            task_weights=[arena.task_of(module).weight for module in modules],
            max_trials_global=1 << 20,
            max_trials_per_task=1 << 20,
            num_trials_per_iter=options.round,
            builder=Builder(),
            runner=Runner(),
            measure_callbacks=[
                ms.measure_callback.AddToDatabase(),
                ms.measure_callback.UpdateCostModel(),
            ],
            database=ms.database.MemoryDatabase(),
            cost_model=ms.cost_model.XGBModel(num_tuning_cores=TARGET.threads),
        )
    except RuntimeError:
        if not ended.is_set():
            raise
    return trials


def compare(options):
    lowered, budget = Lowered(*workload(options.model)), options.our_seconds or options.seconds / 5
    # The largest go first, in case the time ends before MetaSchedule's first round of all tasks.
    tasks = sorted(lowered.tasks, key=lambda task: -task.weight * task.flops)
    modules, rows = {task: module_of(task) for task in tasks}, []
    with endless_bench() as bench:
        arena = Arena(tasks, bench)
        for module in modules.values():
            arena.check(module)
        _, tuned = lowered.tune(Tuning(seconds=budget, seed=options.seed, early_stop=False))
        trials = search(arena, list(modules.values()), options)
        for task in tasks:
            finalists = [t[1:] for t in sorted(trials[task], key=lambda t: t[0])[:FINALISTS]]
            finalists = finalists or [(modules[task], arena.theirs(modules[task]))]
            module, theirs = finalists[np.argmin(arena.in_turns([f[1] for f in finalists], 3))]
            arena.check(module)
            knobs = arena.tuners[task].template.default(), tuned[task].knobs
            seconds = arena.in_turns([theirs, *(arena.ours(task, k) for k in knobs)], options.turns)
            row = {"name": task.name, "weight": task.weight, "product": task.kind is Kind.MATMUL}
            rows.append(
                row | {"seconds": seconds, "trials": [len(trials[task]), tuned[task].trials]}
            )
    sides = [f"{THEIRS}, {options.seconds:g} s", "Roulade, untuned", f"Roulade, {budget:g} s"]
    settings = {"round": options.round, "population": options.population}
    name = f"{options.model}, {options.seconds:g} s, seed {options.seed}"
    results.save(options.results, name, {"sides": sides, "tasks": rows} | settings)


def line(name, tasks, sides):
    theirs, _, ours = totals = sum(task["weight"] * np.array(task["seconds"]) for task in tasks)
    trials = sum(np.array(task["trials"]) for task in tasks)
    cells = {"Task": name, "Weight": str(sum(task["weight"] for task in tasks))}
    cells |= dict(zip(sides, map(results.milliseconds, totals), strict=True))
    return cells | {"Ratio": f"{theirs / ours:.2f}x", "Trials": "{} and {}".format(*trials)}


def summarise(name, run):
    tasks = run["tasks"]
    groups = [(task["name"], [task]) for task in tasks]
    groups += [("all products", [task for task in tasks if task["product"]]), ("all", tasks)]
    title = f"{name}. Milliseconds in one inference; a task with no trial is left unscheduled."
    results.show(title, [line(*group, run["sides"]) for group in groups])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", default="crnn", choices=WORKLOADS)
    add("--seconds", type=float, default=900, help="for MetaSchedule")
    add("--our-seconds", type=float, help="for Roulade; by default a fifth of that")
    add("--round", type=int, default=16, help="MetaSchedule's trials a round; stock is 64")
    add("--population", type=int, default=64, help="of its evolution; stock is 512")
    add("--seed", type=int, default=0)
    add("--turns", type=int, default=7, help="of the final timing")
    add("--results", type=Path, default=results.FOLDER / "metaschedule.json")
    add("--show", action="store_true")
    options = parser.parse_args()
    logging.getLogger("roulade").setLevel(logging.WARNING)
    if not options.show:
        compare(options)
    for name, run in results.load(options.results).items():
        summarise(name, run)


if __name__ == "__main__":
    main()
