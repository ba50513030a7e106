"""`compile`, `run`, `bench` and `profile`."""

import statistics
import time
from argparse import Namespace
from dataclasses import asdict, replace

import roulade
from roulade_runtime.report import Profile, duration, printable
from roulade_runtime.signature import Signature

from ..checking.streams import as_offline
from ..errors import InputError
from .arrays import listed, specs_of, write_arrays
from .models import check_output, compile_file, feeds_for, open_file
from .outcome import Outcome, facts_of, platform_facts


def compile(options: Namespace) -> Outcome:
    path, tuning = options.output, None
    check_output(path, options)
    if options.static and options.target in ("cuda", "opencl", "wasm32"):
        raise InputError(f"--static is for a CPU's library, not for --target {options.target}")
    if options.tune is not None or options.trials is not None:
        budget = options.trials, options.tune
        tuning = roulade.Tuning(*budget, log_dir=options.log_dir, rpc=options.rpc)
    elif options.log_dir or options.rpc:
        raise InputError("--log-dir and --rpc are for tuning: add --tune SECONDS")
    compiled = compile_file(options, tuning)
    compiled.export(path, static=options.static)
    facts = {"output": str(path), "bytes": path.stat().st_size, **facts_of(compiled.report)}
    facts |= platform_facts(path)
    text = f"{compiled.report}\nWrote {printable(str(path))} ({facts['bytes']:,} bytes)"
    return Outcome(facts, text)


def run(options: Namespace) -> Outcome:
    if options.output:
        check_output(options.output, options)
    model = open_file(options)
    if model.input_names and not options.inputs:
        raise InputError(f"give --inputs, an .npz file with the arrays {model.input_names}")
    results = as_offline(model).run(feeds_for(model, options))
    outputs = specs_of(results)
    text = listed("Output", outputs)
    if options.output:
        write_arrays(options.output, results)
        text += f"\nWrote {printable(str(options.output))}"
    return Outcome({"outputs": outputs, "output": options.output and str(options.output)}, text)


def bench(options: Namespace) -> Outcome:
    model = open_file(options)
    feeds = feeds_for(model, options)

    def timed(runs: int | None, seconds: float) -> list[float]:
        times, end = list[float](), time.perf_counter() + seconds
        while not times or (len(times) < runs if runs else time.perf_counter() < end):
            start = time.perf_counter()
            model.run(feeds)
            times.append(time.perf_counter() - start)
        return sorted(times)

    timed(None, options.seconds / 10)  # Warms the caches and the threads up.
    times, inputs = timed(options.runs, options.seconds), specs_of(feeds)
    latency = {"median": statistics.median(times), "min": times[0]}
    latency |= {"p90": times[len(times) * 9 // 10], "max": times[-1]}
    facts = {"inputs": inputs, "runs": len(times), "threads": model.contexts.threads, **latency}
    summary = ", ".join(f"{name} {duration(seconds)}" for name, seconds in latency.items())
    calls = f"{len(times):,} calls on {model.contexts.threads} thread(s)"
    return Outcome(facts, f"{listed('Input', inputs)}\n\n{calls}: {summary}")


def profile(options: Namespace) -> Outcome:
    model = open_file(options)
    feeds = feeds_for(model, options)
    model.run(feeds)
    signature, tensors = Signature(**model.description["signature"]), list(feeds.values())
    nested = {name: signature.nest(tensors, tree) for name, tree in signature.parameters.items()}
    runs = [model.profile(**nested) for _ in range(options.runs)]
    medians = (
        replace(same[0], seconds=statistics.median(kernel.seconds for kernel in same))
        for same in zip(*runs, strict=True)
    )
    kernels, inputs = Profile(sorted(medians, key=lambda k: -k.seconds)), specs_of(feeds)
    total = sum(kernel.seconds for kernel in kernels)
    facts = {"inputs": inputs, "seconds": total, "kernels": list(map(asdict, kernels))}
    return Outcome(facts, f"{listed('Input', inputs)}\n\n{kernels}\nIn kernels: {duration(total)}")
