"""The data that a task's candidates run on, and the check of what they compute."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..ir import Value
from ..ops.lookups import Bounded
from ..partition import Task
from ..schedules import Knobs, Template

# Room for a sum in another order, as a share of an element's size plus that of a typical one.
_TOLERANCE = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-9}
_INTEGERS = 100  # Made-up integers are below this, unless they are checked indices.


class OperandFile(NamedTuple):
    kind: str  # "i" for an input, "c" for a constant and "o" for an output.
    nbytes: int
    file: str = "-"  # Or zeros.
    skew: int = 0  # How many bytes into a cache line it starts.


class Operands:
    """Files in the workers' folder: the model's constants, and examples or made-up activations."""

    def __init__(self, task: Task, folder: Path, seed: int) -> None:
        self._task, self._folder, self._seed = task, folder, seed
        self._layouts: dict[tuple[int, ...], int] = {}

    def of(self, template: Template, knobs: Knobs) -> list[OperandFile]:
        task = self._task
        inputs = [self._input(k, x, template, knobs) for k, x in enumerate(task.graph.inputs)]
        return inputs + [OperandFile("o", task.typical(x.nbytes)) for x in task.graph.outputs]

    def awkward(
        self, files: list[OperandFile], spoil: Callable[[np.ndarray], None]
    ) -> list[OperandFile]:
        """The same, with activations that are aligned only to their dtype, and spoilt as inputs."""
        graph, result = self._task.graph, []
        for x, operand in zip(graph.inputs + graph.outputs, files, strict=True):
            if operand.kind == "i":
                name = operand.file + spoil.__name__
                if not (self._folder / name).exists():
                    spoil(data := np.fromfile(self._folder / operand.file, x.dtype))
                    _write(self._folder / name, [data])
                operand = operand._replace(file=name)
            skew = 0 if operand.kind == "c" else np.dtype(x.dtype).itemsize
            result.append(operand._replace(skew=skew))
        return result

    def _input(self, place: int, x: Value, template: Template, knobs: Knobs) -> OperandFile:
        task = self._task
        data = task.constants[place].data if place in task.constants else None
        name = f"{task.key}-{place}"
        if place == task.packed:
            layout = template.layout(knobs)
            name += f"-{self._layouts.setdefault(layout, len(self._layouts))}"
        path = self._folder / name
        if not path.exists():
            if data is None and place in task.examples:
                _write(path, [task.examples[place]])
            elif data is None:
                _write(path, [made_up(task, x, np.random.default_rng([self._seed, place]))])
            else:
                _write(path, template.pack(knobs, data) if place == task.packed else [data])
        return OperandFile("i" if data is None else "c", path.stat().st_size, name)


def made_up(task: Task, x: Value, random: np.random.Generator) -> np.ndarray:
    """Values for an input. Integers are valid as indices, and as divisors."""
    count = task.typical(x.count)
    if x.dtype in _TOLERANCE:
        return random.standard_normal(count, np.float32).astype(x.dtype, copy=False)
    if x.dtype == "bool":
        return random.random(count) < 0.5
    extents = (task.typical(n.op.extent) for n in task.graph.nodes if isinstance(n.op, Bounded))
    high = max(1, min(min(extents, default=_INTEGERS), np.iinfo(x.dtype).max))
    return random.integers(min(1, high - 1), high, count).astype(x.dtype)


def mismatch(task: Task, expected: bytes, found: bytes) -> str | None:
    """How the outputs of a candidate, end to end, differ from those of the default schedule."""
    if expected == found:
        return None
    return first_difference(_split(task, expected), _split(task, found))


def first_difference(expected: Iterable[np.ndarray], found: Iterable[np.ndarray]) -> str | None:
    """Beyond the rounding of a sum in another order."""
    for k, (want, got) in enumerate(zip(expected, found, strict=True)):
        if want.shape != got.shape:
            return f"wrong result: output {k} has the shape {got.shape}, not {want.shape}"
        want, got = want.ravel(), got.ravel()
        if tolerance := _TOLERANCE.get(want.dtype.name):
            sizes = np.abs(want[np.isfinite(want) & (want != 0)])
            typical = float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0
            with np.errstate(all="ignore"):
                close = np.isclose(got, want, tolerance, tolerance * typical, equal_nan=True)
        else:
            close = got == want
        if not close.all():
            at = int(np.argmin(close))
            return f"wrong result: element {at} of output {k} is {got[at]}, not {want[at]}"
    return None


def _split(task: Task, outputs: bytes) -> Iterator[np.ndarray]:
    offset = 0
    for x in task.graph.outputs:
        dtype = "uint8" if x.dtype == "bool" else x.dtype  # As a bool, junk would pass for True.
        yield np.frombuffer(outputs, dtype, task.typical(x.count), offset)
        offset += task.typical(x.nbytes)


def _write(path: Path, chunks: Iterable[np.ndarray]) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk).data)
    partial.replace(path)
