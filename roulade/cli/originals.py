"""A model's file, read and run without Roulade's compiler."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, RouladeError
from ..frontend.source import check_names
from .arrays import spec


def declared_inputs(path: Path) -> list[dict[str, Any]]:
    if path.suffix.lower() == ".onnx":
        from ..frontend.onnx.files import read_model
        from ..frontend.onnx.inputs import declared_inputs

        inputs = declared_inputs(read_model(path).graph).values()
        return [spec(x.name, x.dtype, x.dims) for x in inputs if not x.has_default]
    from ..frontend.torch.dimensions import default_name
    from ..frontend.torch.exported import load

    def shape(name: str, x: Any) -> list[int | str]:
        return [n if isinstance(n, int) else default_name(name, k) for k, n in enumerate(x.shape)]

    program = load(path)
    names = program.graph_signature.user_inputs
    fakes = {x.name: x.meta["val"] for x in program.graph.nodes if x.name in names}
    return [
        spec(name, str(x.dtype).removeprefix("torch."), shape(name, x))
        for name, x in fakes.items()
        if hasattr(x, "shape")
    ]


def run_original(
    path: Path, feeds: Mapping[str, np.ndarray], constants: Mapping[str, Any]
) -> tuple[str, dict[str, np.ndarray]]:
    """What ran the model, and its results by name."""
    is_onnx = path.suffix.lower() == ".onnx"
    engine = "ONNX Runtime" if is_onnx else "PyTorch"
    try:
        return engine, _run_onnx(path, feeds, constants) if is_onnx else _run_torch(path, feeds)
    except RouladeError:
        raise
    except ModuleNotFoundError as error:
        extra = "verify" if is_onnx else "torch"
        raise RouladeError(f"verifying needs {engine}: `pip install 'roulade[{extra}]'`") from error
    except Exception as error:
        raise RouladeError(f"{engine} cannot run {str(path)!r}: {error}") from error


def _run_onnx(
    path: Path, feeds: Mapping[str, np.ndarray], constants: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    from ..frontend.onnx.files import read_model
    from ..frontend.onnx.inputs import declared_inputs

    inputs = declared_inputs(read_model(path).graph)
    check_names("constants", constants, "inputs", inputs)
    given = {name: inputs[name].array(x) for name, x in constants.items()} | dict(feeds)
    needed = [name for name, x in inputs.items() if not x.has_default]
    if not set(needed) <= given.keys() <= inputs.keys():
        hint = "if it was compiled with --constant, give that again"
        raise InputError(f"the model takes {needed}, but the library {list(feeds)}: {hint}")
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # Its errors come as exceptions too.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, given), strict=True))


def _run_torch(path: Path, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    import torch
    from torch.utils._pytree import tree_leaves, tree_unflatten

    from ..frontend.torch.exported import adopt, load

    program = load(path)
    (trace,) = adopt(program, None).traces
    if trace.input_names != list(feeds):
        raise InputError(f"the model takes {trace.input_names}, but the library {list(feeds)}")
    given = dict(zip(trace.placeholders, map(torch.tensor, feeds.values()), strict=False))
    leaves = [given.get(str(x), x) for x in program.graph_signature.user_inputs]
    args, kwargs = tree_unflatten(leaves, program.call_spec.in_spec)
    with torch.no_grad():
        results = tree_leaves(program.module()(*args, **kwargs))
    tensors = (x for x in results if not isinstance(x, str | None))
    arrays = (torch.as_tensor(x).numpy(force=True) for x in tensors)
    return dict(zip(trace.results, arrays, strict=False))
