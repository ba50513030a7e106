"""`inspect`."""

import shlex
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from roulade_runtime.files import replacing
from roulade_runtime.library import Library
from roulade_runtime.methods import MAIN, main_of
from roulade_runtime.report import Report, StateReport, duration, printable, states_of, table
from roulade_runtime.vm import import_tvm

from ..errors import InputError, UnsupportedError
from .arrays import listed, spec
from .models import (
    check_output,
    example_of,
    frontend_options,
    is_model,
    needs,
    refuse_compiling,
)
from .originals import declared_inputs, likely_state
from .outcome import Exit, Outcome, facts_of, platform_facts


def inspect(options: Namespace) -> Outcome:
    page = Path(f"{options.file.stem}.html") if options.html is True else options.html
    if page:
        check_output(page, options)
    if not is_model(options.file):
        return _of_library(options)
    try:
        return _of_model(options, page)
    except UnsupportedError as error:
        if not error.operators:
            raise
        inputs = declared_inputs(options.file)
        found = [{"operator": what, "places": at} for what, at in error.operators.items()]
        text = f"{listed('Input', inputs)}\n\nT{str(error)[1:]}"
        return Outcome({"inputs": inputs, "unsupported": found}, text, Exit.UNSUPPORTED)


def _of_model(options: Namespace, page: Path | None) -> Outcome:
    import_tvm()
    from .. import pipeline
    from ..backend import choose_executor
    from ..codegen import make_targets
    from ..frontend import open_model
    from ..scheduler import choose_schedules
    from ..streaming import streamed
    from .page import draw

    target = make_targets(options.target or "cpu", options.threads, options.system or "linux")[0]
    sizes = dict(options.size)
    source = open_model(options.file, example_of(options), sizes, **frontend_options(options))
    if source.missing and page:
        raise InputError(needs(source.missing))
    if source.missing:  # The inputs are what one has to see to supply it.
        inputs, lack = declared_inputs(options.file), needs(source.missing)
        text = f"{listed('Input', inputs)}\n\nThe kernels are not known yet: {printable(lack)}"
        facts = {"inputs": inputs, "unsupported": [], "missing": lack}
        return _suggesting(Outcome(facts, text), options)
    program = source.convert(None)
    program = streamed(program)[0] if program.time else program
    state = list(
        zip(program.state_names, program.graph.inputs[len(program.input_names) :], strict=True)
    )
    tasks = pipeline.lower(program, options.weights, target)
    executor = choose_executor(program, options.executor or "auto")
    choices = choose_schedules(tasks, target.for_schedules, None, options.cache_dir)
    report, graph = pipeline.report_of(program, choices, executor), program.graph
    inputs, outputs = (
        [spec(name, x.dtype, x.shape) for name, x in zip(names, values, strict=False)]
        for names, values in (
            (program.input_names, graph.inputs),
            (program.output_names, graph.outputs),
        )
    )
    typical = {symbol.name: size for symbol, size in program.sizes.items()}
    report.state[:] = (
        StateReport(name, x.dtype, tuple(n if isinstance(n, int) else None for n in x.shape))
        for name, x in state
        if not name.startswith("#")
    )
    outcome = _suggesting(_outcome(report, inputs, outputs, typical), options)
    if page is None:
        return outcome
    with replacing(page) as file:
        file.write(draw(options.file.name, program, report).encode())
    text = f"{outcome.text}\nWrote {printable(str(page))}"
    return Outcome(outcome.facts | {"html": str(page)}, text)


def _suggesting(outcome: Outcome, options: Namespace) -> Outcome:
    """With the pairs for `--state`, unless it was given."""
    if options.state or not (pairs := likely_state(options.file)):
        return outcome
    flags = " ".join(f"--state {shlex.quote(f'{x}={y}')}" for x, y in pairs.items())
    advice = (
        f"These outputs seem to feed inputs. To keep them in the library:\n  {printable(flags)}"
    )
    return Outcome(outcome.facts | {"suggested_state": pairs}, f"{outcome.text}\n\n{advice}")


def _of_library(options: Namespace) -> Outcome:
    refuse_compiling(options.file, options)
    library = Library(options.file)  # It may be for another machine.
    entries = library.entry_points
    name = options.method or main_of(entries) or next(iter(entries))
    methods = [name for name in entries if name != MAIN]
    if name not in entries:
        raise InputError(f"--method names {name!r}, but the library's methods are {methods}")
    about = entries[name].description
    if options.html:
        raise InputError("a library does not hold its graph: give --html the .onnx or .pt2 file")
    inputs = [
        spec(x["name"], x["dtype"], [n if isinstance(n, int) else n["text"] for n in x["shape"]])
        for x in about["inputs"]
    ]
    outputs = [spec(x["name"], x["dtype"], ["?"] * x["rank"]) for x in about["outputs"]]
    typical = {size["name"]: size.get("typical") for size in about["sizes"]}
    report = Report.from_json(about["report"], library.level)
    report.state[:] = states_of(about["state"])
    facts, text, _ = _outcome(report, inputs, outputs, typical)
    shown = f"Methods: {', '.join(methods)}. This is {name or 'the plain call'}."
    return Outcome(
        facts | {"methods": methods} | platform_facts(options.file),
        f"{printable(shown)}\n\n{text}" if methods else text,
    )


def _outcome(report: Report, inputs: list[Any], outputs: list[Any], sizes: Any) -> Outcome:
    sites = Counter(kernel.task for kernel in report.kernels)
    loops = (
        ("by data" if loop.trips is None else loop.trips, loop.origin) for loop in report.loops
    )
    tasks = (
        (t.name, sites[t.key], t.weight, f"{t.flops:,}", duration(t.latency), t.source)
        for t in report.tasks
    )
    state = [
        spec(x.name, x.dtype, ["?" if n is None else n for n in x.shape]) for x in report.state
    ]
    counts = f"Kernels: {len(report.kernels)}. Tasks: {len(sites)}. Loops: {len(report.loops)}."
    sections = (
        listed("Input", inputs),
        listed("Output", outputs),
        state and listed("State", state),
        sizes and table(("Size", "Typical"), ((name, n or "?") for name, n in sizes.items())),
        report.loops and table(("Trips", "Loop"), loops),
        table(("Task", "Kernels", "Weight", "FLOPs", "Latency", "Schedule"), tasks),
        report.stream and f"Look-ahead: {report.lookahead} frame(s) of {printable(report.stream)}",
        "\n".join(map(printable, report.notes)),
        report.levels and report.levels_line,
        f"{counts} Executor: {report.executor} ({printable(report.reason)})",
    )
    facts = {"inputs": inputs, "outputs": outputs, "sizes": sizes, "unsupported": []}
    return Outcome(facts | facts_of(report), "\n\n".join(map(str, filter(None, sections))))
