"""`verify`."""

import math
from argparse import Namespace
from typing import Any

import numpy as np

from ..errors import InputError
from ..runtime.report import table
from .arrays import listed, spec, specs_of, type_of
from .models import feeds_for, is_model, open_file, open_library
from .originals import run_original
from .outcome import Exit, Outcome


def verify(options: Namespace) -> Outcome:
    original, library = options.file, options.library
    if library and is_model(library):
        original, library = library, original
    if not is_model(original) or (library and is_model(library)):
        raise InputError("verify takes one .onnx or .pt2 file, and then perhaps its library")
    model = open_library(library, options, ("constant",)) if library else open_file(options)
    feeds = feeds_for(model, options)
    results = model.run(feeds)
    engine, expected = run_original(original, feeds, dict(options.constant))
    if list(results) != list(expected):
        raise InputError(f"the model gives {list(expected)}, but the library {list(results)}")
    outputs = [_compare(name, x, expected[name], options) for name, x in results.items()]
    ok, inputs = all(x["ok"] for x in outputs), specs_of(feeds)
    rows = (
        (x["name"], type_of(x), "-" if x["error"] is None else f"{x['error']:.2g}", x["verdict"])
        for x in outputs
    )
    lines = (
        listed("Input" if options.inputs else "Random input", inputs),
        table(("Output", "Type", "Largest error", "Verdict"), rows),
        f"The results {'match' if ok else 'differ from'} those of {engine}.",
    )
    facts = {"ok": ok, "reference": engine, "inputs": inputs, "outputs": outputs}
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
