"""`verify`: whether a library gives what a model gives, and if not, where they part."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from roulade_runtime.model import Model
from roulade_runtime.report import printable, table

from .checking.comparison import Compared, Comparison, compare
from .checking.provenance import Provenance
from .checking.streams import as_offline
from .compiler import compile
from .errors import InputError, RouladeError
from .frontend import open_original
from .frontend.original import Feeds, Original, new_since
from .frontend.source import Call, example_of
from .variants import Variants


@dataclass(frozen=True, repr=False)
class Verdict:
    ok: bool
    # The qualified name of the first submodule, or the first ONNX node, whose own result differs.
    # "" is the model's own `forward`. None if nothing differs, or if no part can be blamed.
    first_difference: str | None
    reference: str  # What ran the original.
    results: list[Compared]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = (
            (x.name, x.call, x.type, "-" if x.error is None else f"{x.error:.2g}", x.remark)
            for x in self.results
        )
        heads = "Result", "Call", "Type", "Largest error", "Verdict"
        return f"{table(heads, rows)}\n{summary(self.ok, self.reference, self.first_difference)}"


def verify(
    model: Any,
    compiled: Model | Variants,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    calls: int = 3,
) -> Verdict:
    """Compares calls in a row, and leaves both models as they were. See docs/checking.md."""
    if not isinstance(compiled, Model | Variants):
        raise InputError(f"expected what compile or load gives, got a {type(compiled).__name__}")
    if not isinstance(calls, Integral) or calls < 1:
        raise InputError(f"calls must be a positive integer, got {calls!r}")
    call = example_of(args, kwargs)
    if call is None:
        raise InputError("verify needs arguments to call the models with")
    library = compiled.library_for(call) if isinstance(compiled, Variants) else compiled
    library, known = as_offline(library), Provenance.of_library(library)
    fixed = {name: x for name, x in known.constants.items() if name not in call.kwargs}
    original = open_original(model, call, fixed, known.state)
    assert original.example is not None
    feeds = [original.example] * calls
    found = _compared(original, library.clone(), feeds)
    if found.wrong and library.contexts.description["state"]:
        # Perhaps only the library has been called since it was compiled.
        (fresh := library.clone()).reset()
        found = min(_compared(original, fresh, feeds), found, key=lambda x: len(x.wrong))
    first = first_difference(original, library, feeds) if found.wrong else None
    return Verdict(not found.wrong, first, original.engine, found.results)


def first_difference(original: Original, library: Model, calls: list[Feeds]) -> str | None:
    """Either the model is not the one that was compiled, or a part of it compiles wrongly."""
    changed = original.first_changed(calls, new_since(Provenance.of_library(library).digests))
    if changed is not None:
        return changed
    with suppress(Exception):  # The engine may refuse a model that was taken apart.
        return original.first_miscompiled(calls, _differing)
    return None


def summary(ok: bool, engine: str, first: str | None) -> str:
    where = "the model's own code or weights" if first == "" else printable(repr(first))
    outcome = f"The results {'match' if ok else 'differ from'} those of {engine}"
    return f"{outcome}." if first is None else f"{outcome}, first in {where}."


def _compared(original: Original, library: Model, calls: list[Feeds]) -> Comparison:
    found = compare(original, library, calls, Provenance.of_library(library).precision)
    if found.failure:
        raise failure_of(original, found.failure)
    if found.refusal:
        raise found.refusal
    return found


def failure_of(original: Original, error: Exception) -> RouladeError:
    if isinstance(error, RouladeError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return RouladeError(f"verifying needs {original.engine}: `pip install 'roulade[verify]'`")
    return RouladeError(f"{original.engine} cannot run the model: {error}")


def _differing(
    part: Any, args: Sequence[Any], kwargs: Mapping[str, Any], calls: list[Feeds]
) -> list[str]:
    try:
        built = compile(part, args, kwargs, check=False)
    except RouladeError:
        return []
    model = built if isinstance(built, Model) else built.latest
    original = open_original(part, Call(tuple(args), kwargs), {})
    return [
        x.name
        for x in compare(original, model, calls, Provenance.of_library(model).precision).wrong
    ]
