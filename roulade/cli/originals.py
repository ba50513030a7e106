"""The inputs that a model's file declares."""

from pathlib import Path
from typing import Any

from .arrays import spec


def likely_state(path: Path) -> dict[str, str]:
    """The outputs that seem meant to feed inputs, by those inputs' names."""
    if path.suffix.lower() != ".onnx":
        return {}
    from ..frontend.onnx.files import read_model
    from ..frontend.onnx.pairing import likely_pairs

    return likely_pairs(read_model(path).graph)


def declared_inputs(path: Path) -> list[dict[str, Any]]:
    if path.suffix.lower() == ".onnx":
        from ..frontend.onnx.files import read_model
        from ..frontend.onnx.inputs import declared_inputs

        inputs = declared_inputs(read_model(path).graph).values()
        return [spec(x.name, x.dtype, x.dims) for x in inputs if not x.has_default]
    from ..frontend.torch.dimensions import default_name
    from ..frontend.torch.dtypes import held_as
    from ..frontend.torch.exported import load

    def shape(name: str, x: Any) -> list[int | str]:
        return [n if isinstance(n, int) else default_name(name, k) for k, n in enumerate(x.shape)]

    program = load(path)
    names = program.graph_signature.user_inputs
    fakes = {x.name: x.meta["val"] for x in program.graph.nodes if x.name in names}
    return [
        spec(name, held_as(x.dtype), shape(name, x))
        for name, x in fakes.items()
        if hasattr(x, "shape")
    ]
