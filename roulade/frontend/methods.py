"""`Method`, and the programs of a model's methods."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from roulade_runtime.methods import MAIN, check_method_name

from ..errors import InputError, within
from ..ir import Program
from . import open_model
from .source import Call, Source, check_names, check_typical, example_of


@dataclass(frozen=True)
class Method:
    """An entry point for `compile(methods=...)`, with its example arguments.

    It runs the model's attribute of its name, or else `model`: a callable, or a model of its own.
    """

    args: Any = None
    kwargs: Mapping[str, Any] | None = None
    _: KW_ONLY
    dynamic_shapes: Any = None
    shapes: Mapping[str, Any] | None = None
    constants: Mapping[str, Any] | None = None
    state: Mapping[str, str] | None = None
    model: Any = None


class Converted(NamedTuple):
    source: Source
    example: Call | None
    constants: Mapping[str, Any] | None
    program: Program


def convert_methods(
    model: Any, methods: Mapping[str, Method], sizes: Mapping[str, int], state: Any
) -> dict[str, Converted]:
    """Python's callables share what they reach. ONNX files share what `state` binds."""
    sources = {name: _open(model, name, method, state) for name, method in methods.items()}
    if traced := {name: x for name, x in sources.items() if is_traced(x)}:
        from .torch.joining.methods import convert_methods

        programs = convert_methods(None if _is_file(model) else model, traced)  # type: ignore[arg-type]
    else:
        programs = {}
    for name in (name for name in sources if name not in traced):
        with within(f"the method {name!r}"):
            program = programs[name] = sources[name].convert(None)
        program.state_names = [
            x if x in (state or ()) or name == MAIN else f"{name}.{x}" for x in program.state_names
        ]
    if state is not None:
        from .onnx.state import share_state

        share_state([x for name, x in programs.items() if name not in traced], state)
    _set_typical(list(programs.values()), sizes)
    return {
        name: Converted(sources[name], example_of(x.args, x.kwargs), x.constants, programs[name])
        for name, x in methods.items()
    }


def check_methods(methods: Any) -> None:
    if not isinstance(methods, Mapping) or not methods:
        raise InputError(f"methods= must be a dict of roulade.Method by name, got {methods!r}")
    for name, method in methods.items():
        check_method_name(name)
        if not isinstance(method, Method):
            got = type(method).__name__
            raise InputError(f"the method {name!r} must be a roulade.Method, got a {got}")


def _open(model: Any, name: str, method: Method, state: Any) -> Source:
    own = method.model
    if own is None and (name in (MAIN, "forward") or _is_file(model)):
        own = model  # Called as a whole, so that a module's hooks run.
    elif own is None and (own := getattr(model, name, None)) is None:
        raise InputError(f"the model has no method {name!r}: give Method a model= of its own")
    options = {k: getattr(method, k) for k in ("dynamic_shapes", "shapes", "constants", "state")}
    example = example_of(method.args, method.kwargs)
    source = open_model(own, example, {}, **options, shared=state)
    if source.missing:
        raise InputError(f"the method {name!r} needs {source.missing}")
    return source


def _is_file(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto"


def is_traced(source: Source) -> bool:
    """Whether it is Python's code, and not a file or an exported program."""
    return getattr(source, "is_traced", False)


def _set_typical(programs: list[Program], sizes: Mapping[str, int]) -> None:
    known = dict.fromkeys(symbol.name for program in programs for symbol in program.sizes)
    check_names("sizes", sizes, "symbolic sizes", known)
    for program in programs:
        for symbol in (symbol for symbol in program.sizes if symbol.name in sizes):
            check_typical(symbol, sizes[symbol.name])
            program.sizes[symbol] = sizes[symbol.name]
