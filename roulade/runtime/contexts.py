"""Runs a library on arrays. Each call in progress has a native context to itself."""

import ctypes
import sys
import threading
import weakref
from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ..errors import InputError, RouladeError
from . import format_1
from .faults import Head, explain, no_memory_for
from .inputs import as_array, is_torch, solve_sizes
from .library import Library
from .threads import cores
from .written import check_written, write_back

_SHAPES_KEPT = 256


class Contexts:
    def __init__(self, library: Library, threads: int) -> None:
        self.library, self.description = library, library.description
        self.threads = min(threads, self.description["threads"], len(cores()))
        self._native, self._vm = library.functions, library.machine
        self._old = self.description["format"] == 1
        outputs = list(enumerate(self.description["outputs"]))
        # The results that lie in the context's memory, and those that overwrite an input.
        self._owned = [k for k, spec in outputs if spec["shape"] is None]
        self._written = {k: s["writes"] for k, s in outputs if s["writes"] is not None}
        self._idle: list[int] = []
        self._plans: dict[tuple[Any, ...], tuple[list[int], list[tuple[int, ...]]]] = {}
        # State lives in a context, so a model with state has one context, and calls take turns.
        self._turn: AbstractContextManager[Any] = (
            threading.Lock() if self.description["state"] else nullcontext()
        )
        weakref.finalize(self, _destroy, library, self._idle).atexit = False

    def reset(self) -> None:
        with self._turn:
            for context in self._idle if self.description["state"] else ():
                self._native["reset_context"](context)

    def compute(self, tensors: Sequence[Any], profile: int | None = None) -> list[Any]:
        """Gives torch tensors if it gets any. An argument that is written is its own result."""
        specs = self.description["inputs"]
        inputs = list(map(self._dense, tensors, specs))
        if self._written:
            check_written(tensors, set(self._written.values()), [spec["name"] for spec in specs])
        results = self.run(inputs, profile)
        if any(map(is_torch, tensors)):
            results = self._as_torch(results)
        for output, k in self._written.items():
            results[output] = write_back(tensors[k], inputs[k])
        return results

    def run(self, inputs: Sequence[np.ndarray], profile: int | None = None) -> list[np.ndarray]:
        """`profile` is the address of two zeros, as doubles, for each site."""
        with self._turn:
            context = self._context()
            try:
                return self._run(context, inputs, profile)
            finally:
                self._idle.append(context)

    def save_state(self) -> list[np.ndarray] | None:
        """A copy of the state, or None if there is none or it has never been used."""
        with self._turn:
            if not self.description["state"] or not self._idle:
                return None
            context, specs = self._idle[0], self.description["state"]
            state = list(map(empty, self._state_shapes(context), (s["dtype"] for s in specs)))
            if self._old:
                format_1.copy_state(context, state, True, partial(self._copy, context))
            elif not self._native["save_state"](context, _addresses(state)):
                raise self._error(context, [])
            return state

    def load_state(self, state: Sequence[np.ndarray] | None) -> None:
        """Goes on from what `save_state` gave."""
        if state is None:
            return self.reset()
        with self._turn:
            self._idle.append(context := self._context())
            extents = _numbers([n for x in state for n in x.shape])
            if self._old:
                format_1.copy_state(context, state, False, partial(self._copy, context))
            elif not self._native["load_state"](context, extents, _addresses(state)):
                raise self._error(context, [])

    def take_state(self, other: "Contexts") -> None:
        """Goes on from where another library of the same model stands."""
        if self.description["state"] != other.description["state"]:
            raise InputError("these inputs change which buffers the model writes to")
        self.load_state(other.save_state())

    def _dense(self, x: Any, spec: dict[str, Any]) -> Any:
        return as_array(x, spec)

    def _as_torch(self, results: list[Any]) -> list[Any]:
        return list(map(sys.modules["torch"].from_numpy, results))

    def _state_shapes(self, context: int) -> list[tuple[int, ...]]:
        shapes = [spec["shape"] for spec in self.description["state"]]
        extents = _numbers([n or 0 for shape in shapes for n in shape])
        if not self._old:
            self._native["state_extents"](context, extents)
        rest = iter(extents)
        return [tuple(islice(rest, len(shape))) for shape in shapes]

    def _copy(self, context: int, to: int, source: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def _context(self) -> int:
        try:
            return self._idle.pop()
        except IndexError:
            if context := self._native["create_context"]():
                return context
        raise RouladeError("there is not enough memory for the model's state")

    def _run(
        self, context: int, inputs: Sequence[np.ndarray], profile: int | None
    ) -> list[np.ndarray]:
        key, specs = tuple(x.shape for x in inputs), self.description["outputs"]
        sizes, shapes = self._plans.get(key) or self._plan(context, key)
        results = [empty(shape, spec["dtype"]) for shape, spec in zip(shapes, specs, strict=True)]
        for output, k in self._written.items():
            results[output] = inputs[k]
        self._execute(context, sizes, [x.ctypes.data for x in (*inputs, *results)], profile)
        if self._owned:
            shapes, addresses = self._results(context, None)
            for k in self._owned:
                results[k] = empty(shapes[k], specs[k]["dtype"])
                ctypes.memmove(results[k].ctypes.data, addresses[k], results[k].nbytes)
        return results

    def _execute(
        self, context: int, sizes: list[int], addresses: list[int], profile: int | None
    ) -> None:
        arguments = array("q", sizes + addresses).tobytes()  # ctypes takes much longer.
        threads = 1 if self._old and format_1.lost_threads() else self.threads
        if self._vm is None:
            failed = self._native["run_context"](context, arguments, threads, profile, None)
        else:
            failed = self._vm.drive(
                lambda by: self._native["run_context"](context, arguments, threads, profile, by)
            )
        if failed:
            raise self._error(context, sizes)

    def _plan(self, context: int, key: tuple[Any, ...]) -> tuple[list[int], list[tuple[int, ...]]]:
        """The sizes, and the shapes to allocate: a scalar where no result is to be written."""
        sizes = solve_sizes(self.description, key)
        shapes = self._results(context, _numbers(sizes))[0]
        for k in *self._owned, *self._written:
            shapes[k] = ()
        plan = sizes, shapes
        if len(self._plans) >= _SHAPES_KEPT:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _results(self, context: int, sizes: Any) -> tuple[list[tuple[int, ...]], list[int]]:
        """The shapes of the results, and their addresses."""
        ranks = [spec["rank"] for spec in self.description["outputs"]]
        numbers = _numbers([0] * (sum(ranks) + len(ranks)))
        self._native["results"](context, sizes, numbers)
        rest = iter(numbers)
        return [tuple(islice(rest, rank)) for rank in ranks], list(rest)

    def _error(self, context: int, sizes: list[int]) -> RouladeError:
        return explain(Head.from_address(context), self.description, sizes)


def empty(shape: Sequence[int], dtype: str) -> np.ndarray:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise no_memory_for(shape, dtype) from None


def _addresses(arrays: Sequence[np.ndarray]) -> Any:
    return _numbers([x.ctypes.data for x in arrays])


def _numbers(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _destroy(library: Library, contexts: list[int]) -> None:
    for context in contexts:
        library.functions["destroy_context"](context)
