"""From a command's options to a model that can be called, and its inputs."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import roulade
from roulade_runtime.model import Model, load

from ..checking.inputs import made_up
from ..errors import InputError
from ..frontend.source import Call
from .arguments import in_flags
from .arrays import feeds_of, read_call


def is_model(path: Path) -> bool:
    return path.suffix.lower() in (".onnx", ".pt2", ".ort")  # The last is refused by its name.


def example_of(options: Namespace) -> Call | None:
    """A .pt2 file has an example of its own, whose nesting flat arrays cannot give."""
    is_onnx = options.file.suffix.lower() == ".onnx"
    return read_call(options.inputs) if options.inputs and is_onnx else None


def frontend_options(options: Namespace) -> dict[str, Any]:
    if options.method is not None:
        raise InputError(f"--method is for a library, but {str(options.file)!r} is a model")
    given = {"shapes": options.shape, "constants": options.constant, "state": options.state}
    return {name: dict(pairs) or None for name, pairs in given.items()} | {"stream": options.stream}


def compile_file(options: Namespace, tuning: Any = None) -> Any:
    args, kwargs = example_of(options) or (None, None)
    compiled = roulade.compile(
        options.file,
        args,
        kwargs,
        sizes=dict(options.size),
        target=options.target or "cpu",
        system=options.system or "linux",
        executor=options.executor or "auto",
        tune=tuning,
        weights=options.weights,
        threads=options.threads,
        cache_dir=options.cache_dir,
        check=options.check,
        **frontend_options(options),
    )
    if missing := getattr(compiled, "missing", None):
        raise InputError(needs(missing))
    return compiled


def needs(missing: str) -> str:
    return in_flags(f"compiling needs {missing.replace('inputs', 'inputs (--inputs)', 1)}")


def open_file(options: Namespace) -> Model:
    if not is_model(options.file):
        return open_library(options.file, options)
    if options.system not in (None, "linux"):
        raise InputError(f"a library for {options.system} cannot run here: leave out --system")
    compiled = compile_file(options)
    return compiled if isinstance(compiled, Model) else compiled.latest


def refuse_compiling(path: Path, options: Namespace, allowed: tuple[str, ...] = ()) -> None:
    for name in "shape", "constant", "state", "stream", "target", "system", "executor", "weights":
        if getattr(options, name) and name not in allowed:
            raise InputError(f"--{name} is for compiling, but {str(path)!r} is already a library")


def open_library(path: Path, options: Namespace, allowed: tuple[str, ...] = ()) -> Model:
    refuse_compiling(path, options, allowed)
    model = load(path)
    if options.method is not None:
        model = model.method(options.method)
    elif model.methods and not model.is_callable:
        raise InputError(f"give --method, one of {model.methods}")
    known = [size["name"] for size in model.description["sizes"]]
    if unknown := [name for name, _ in options.size if name not in known]:
        raise InputError(f"--size names {unknown}, but the library's symbolic sizes are {known}")
    model.contexts.threads = min(model.contexts.threads, options.threads or model.contexts.threads)
    return model


def feeds_for(model: Model, options: Namespace) -> dict[str, Any]:
    if options.inputs:
        return feeds_of(read_call(options.inputs), model.input_names)
    return made_up(model.description, dict(options.size))


def check_output(path: Path, options: Namespace) -> None:
    """Before the work, which a path that cannot be written would waste."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {str(path)!r}: it is a folder or a device")
    read = (x for x in (options.file, options.inputs) if x and x.exists())
    if is_model(path) or (path.exists() and any(map(path.samefile, read))):
        raise InputError(f"will not write {str(path)!r}, which names a model or an input")
