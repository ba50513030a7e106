"""`verify` of a model."""

import math
from argparse import Namespace
from typing import Any

import numpy as np

from roulade_runtime.library import checksums
from roulade_runtime.report import table
from roulade_runtime.vm import import_tvm

from ..checking.provenance import Provenance
from ..checking.streams import as_offline
from ..errors import InputError
from ..frontend import open_original
from ..frontend.original import Run
from .arrays import listed, spec, specs_of, type_of
from .models import feeds_for, is_model, open_file, open_library
from .outcome import Exit, Outcome


def verify(options: Namespace) -> Outcome:
    path, library = options.file, options.library
    if library and is_model(library):
        path, library = library, path
    if not is_model(path) or (library and is_model(library)):
        raise InputError("verify takes one .onnx or .pt2 file, a library, or one of each")
    if library:
        checksums(library, required=False)
    options.check = False  # That would do part of this work first.
    model = open_library(library, options, ("constant",)) if library else open_file(options)
    import_tvm()
    from ..verification import failure_of, first_difference, summary

    feeds, known = feeds_for(model, options), Provenance.of_library(model)
    original = open_original(path, None, known.constants | dict(options.constant), known.state)

    def results_of(run: Run) -> dict[str, Any]:
        """Its tensors, but for the arguments that it has left alone."""
        if run.error:
            raise failure_of(original, run.error)
        fed, (found,) = set(map(id, feeds.values())), run.results
        return {k: x for k, x in found.items() if isinstance(x, np.ndarray) and id(x) not in fed}

    results = results_of(original.run_library(as_offline(model), [feeds]))
    run = original.run([feeds])
    expected = results_of(run)
    # A size in the result is a number to PyTorch, and a tensor to the library.
    numbers = (k for k in results if isinstance(run.results[0].get(k), int | float))
    expected |= {k: np.asarray(run.results[0][k], results[k].dtype) for k in numbers}
    if results.keys() != expected.keys():
        raise InputError(f"the model gives {list(expected)}, but the library {list(results)}")
    outputs = [_compare(name, x, expected[name], options) for name, x in results.items()]
    ok, inputs = all(x["ok"] for x in outputs), specs_of(feeds)
    first = None if ok else first_difference(original, model, [feeds])
    rows = (
        (x["name"], type_of(x), "-" if x["error"] is None else f"{x['error']:.2g}", x["verdict"])
        for x in outputs
    )
    lines = (
        listed("Input" if options.inputs else "Random input", inputs),
        table(("Output", "Type", "Largest error", "Verdict"), rows),
        summary(ok, original.engine, first),
    )
    facts = {"ok": ok, "reference": original.engine, "inputs": inputs, "outputs": outputs}
    facts["first_difference"] = first
    return Outcome(facts, "\n\n".join(lines), Exit.OK if ok else Exit.MISMATCH)


def _compare(name: str, x: np.ndarray, expected: np.ndarray, options: Namespace) -> dict[str, Any]:
    own, other = specs_of({name: x})[0], spec(name, expected.dtype.name, expected.shape)
    if own != other:
        return own | {"ok": False, "error": None, "verdict": f"expected {type_of(other)}"}
    rtol, atol = (1e-2, 1e-2) if x.dtype == np.float16 else (1e-3, 1e-4)
    rtol = rtol if options.rtol is None else options.rtol
    atol = atol if options.atol is None else options.atol
    with np.errstate(all="ignore"):
        a, b = x.astype(np.float64), expected.astype(np.float64)
        same = (x == expected) | (np.isnan(a) & np.isnan(b))
        close = same | np.isclose(a, b, rtol, atol) if x.dtype.kind == "f" else same
        error = float(np.where(same, 0, abs(a - b)).max(initial=0))
    wrong = x.size - int(np.count_nonzero(close))
    verdict = f"{wrong:,} of {x.size:,} differ" if wrong else "ok"
    if x.size and not wrong and not np.isfinite(b).any():
        verdict += ", but no value is finite: try other inputs"
    largest = error if math.isfinite(error) else None
    return own | {"ok": not wrong, "error": largest, "verdict": verdict}
