"""A streamed model, called as the offline one is."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from roulade_runtime.inputs import is_torch, solve_sizes
from roulade_runtime.model import Model

_FIRST_CHUNKS = 1, 0, 2, 1, 5, 8


def as_offline(model: Model) -> Model:
    """A model that is no stream stays as it is. A stream is left as it was."""
    if model.report.stream is None or isinstance(model, _Offline):
        return model
    twin = model.clone()
    twin.__class__ = _Offline
    return twin


class _Offline(Model):
    """Each call is a whole stream, in uneven chunks."""

    def _compute(self, tensors: Sequence[Any], profile: int | None = None) -> list[Any]:
        description, axes = self.description, self.report.time_axes
        specs, names = description["inputs"], [size["name"] for size in description["sizes"]]
        time, shapes = names.index(self.report.stream), [tuple(x.shape) for x in tensors]
        self.reset()
        calls = [
            Model._compute(self, [_cut(*x, time, *ends) for x in zip(tensors, specs, strict=True)])
            for ends in _chunks(solve_sizes(description, shapes)[time])
        ]
        calls.append(Model._compute(self.flush, []))
        return [
            _joined(parts, axes[name]) if name in axes else parts[-1]
            for name, *parts in zip(self.output_names, *calls, strict=True)
        ]


def _chunks(length: int) -> Iterator[tuple[int, int]]:
    start = 0
    for count in cycle((*_FIRST_CHUNKS, length // 4, length // 3)):
        yield start, min(start + count, length)
        if (start := start + count) >= length:
            return


def _cut(x: Any, spec: dict[str, Any], time: int, start: int, end: int) -> Any:
    for axis, n in enumerate(spec["shape"]):
        if not isinstance(n, int) and n["size"] == time:
            part = x[*(slice(None),) * axis, start * n["scale"] : end * n["scale"]]
            return part.contiguous() if is_torch(part) else np.ascontiguousarray(part)
    return x


def _joined(parts: list[Any], axis: int) -> Any:
    if not is_torch(parts[0]):
        return np.concatenate(parts, axis)
    return parts[0].new_tensor(np.concatenate([x.cpu().numpy() for x in parts], axis))
