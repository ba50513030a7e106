"""Runs a library on arrays. Each call in progress has a native context to itself."""

import ctypes
import math
import struct
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from ctypes import addressof, c_char, c_void_p
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy import ndarray

from . import format_1
from .errors import InputError, RouladeError
from .faults import Head, explain, no_memory_for
from .inputs import as_array, is_torch, solve_sizes
from .library import Library
from .methods import FLUSH, EntryPoint, Plan
from .settings import Settings
from .threads import cores, default_threads
from .written import check_written, write_back

_SHAPES_KEPT = 256
_LARGEST_HEAP_BLOCK = 31 << 20  # glibc learns nothing from a larger one.
_window: Any = (c_char * 0).from_buffer


class Contexts:
    """One stream. It holds nothing that its clones could share."""

    def __init__(self, library: Library, settings: Settings, threads: int | None = None) -> None:
        """`threads` is what these settings have come to before."""
        self.library, self.description, self.settings = library, library.description, settings
        self.threads = threads or min(
            settings.threads or default_threads(), library.running["threads"], len(cores())
        )
        self._native, self._vm = library.functions, library.machine
        self._run_untyped = library.run_untyped
        self._format = self.description["format"]
        self._idle: list[int] = []
        self._gave_torch = False
        # State lives in a context, so a model with state has one context, and calls take turns.
        self.turn: Any = threading.RLock() if self.description["state"] else nullcontext()
        weakref.finalize(self, _destroy, library, self._idle).atexit = False
        # A level's first context repacks its weights, which no call should wait for.
        if settings.flush_denormals or settings.reserve is not False or library.level:
            self._idle.append(self._context())

    def reset(self) -> None:
        with self.turn:
            for context in self._idle if self.description["state"] else ():
                self._native["reset_context"](context)

    def compute(
        self, entry: EntryPoint, tensors: Sequence[Any], profile: int | None = None
    ) -> list[Any]:
        """Gives torch tensors if it gets any. An argument that is written is its own result."""
        specs = entry.description["inputs"]
        inputs = list(map(self._dense, tensors, specs))
        if entry.written:
            check_written(tensors, set(entry.written.values()), [spec["name"] for spec in specs])
        results = self.run(entry, inputs, profile)
        as_torch = self._gave_torch if entry.name == FLUSH else any(map(is_torch, tensors))
        if as_torch:
            results = self._as_torch(results)
        self._gave_torch = as_torch
        for output, k in entry.written.items():
            results[output] = write_back(tensors[k], inputs[k])
        return results

    def run_directly(self, entry: EntryPoint, arrays: Sequence[Any]) -> list[Any] | None:
        """A stream's calls take microseconds, so this is `compute` cut down to their usual case:
        dense tensors of one kind, and of shapes that have come before. In any other it gives None.
        """
        shapes, addresses = [], []
        try:
            if as_torch := type(arrays[0]) is not ndarray:
                if not entry.takes_torch_directly or not all(map(is_torch, arrays)):
                    return None
                arrays = [x.numpy() for x in arrays]  # It raises wherever it would have to copy.
            for x, dtype in zip(arrays, entry.dtypes, strict=True):
                if type(x) is not ndarray or x.dtype is not dtype:
                    return None
                if (address := addressof(_window(x))) % dtype.itemsize:
                    return None
                shapes.append(x.shape)
                addresses.append(address)
            plan, results = entry.plans[tuple(shapes)], []
            for shape, dtype in plan.results:
                results.append(y := np.empty(shape, dtype))
                addresses.append(addressof(_window(y)))
        except (TypeError, ValueError, KeyError, MemoryError, RuntimeError):
            return None
        with self.turn:
            context, packed = self._context(), plan.pack(*addresses)
            try:
                if self._run_untyped(c_void_p(context), packed, self.threads, None, None):
                    raise self._error(context, entry, plan.sizes)
            finally:
                self._idle.append(context)
        self._gave_torch = as_torch
        return self._as_torch(results) if as_torch else results

    def run(
        self, entry: EntryPoint, inputs: Sequence[np.ndarray], profile: int | None = None
    ) -> list[np.ndarray]:
        """`profile` is the address of two zeros, as doubles, for each site."""
        with self.turn:
            context = self._context()
            try:
                return self._run(entry, context, inputs, profile)
            finally:
                self._idle.append(context)

    def save_state(self) -> list[np.ndarray] | None:
        """A copy of the state, or None if there is none or it has never been used."""
        with self.turn:
            count = len(self.description["state"])
            return self.read_state(range(count)) if count and self._idle else None

    def load_state(self, state: Sequence[np.ndarray] | None) -> None:
        """Goes on from what `save_state` gave."""
        return self.reset() if state is None else self.write_state(dict(enumerate(state)))

    def read_state(self, places: Sequence[int]) -> list[np.ndarray]:
        with self._own() as context:
            specs, shapes = self.description["state"], self._state_shapes(context)
            read = places if self._format >= 3 else range(len(specs))  # It was all or nothing.
            state = {k: empty(shapes[k], specs[k]["dtype"]) for k in read}
            if self._format == 1:
                format_1.copy_state(context, [*state.values()], True, partial(self._copy, context))
            elif not self._native["save_state"](context, _addresses(state, len(specs))):
                raise self._error(context)
            return [state[k] for k in places]

    def write_state(self, state: Mapping[int, np.ndarray]) -> None:
        """The arrays are dense, and fit the state's types."""
        with self._own() as context:
            shapes = self._state_shapes(context)
            if self._format < 3:
                state = dict(enumerate(self.read_state(range(len(shapes))))) | dict(state)
            shapes = [state[k].shape if k in state else shape for k, shape in enumerate(shapes)]
            extents = _numbers([n for shape in shapes for n in shape])
            if self._format == 1:
                format_1.copy_state(context, [*state.values()], False, partial(self._copy, context))
            elif not self._native["load_state"](context, extents, _addresses(state, len(shapes))):
                raise self._error(context)

    def take_state(self, other: "Contexts") -> None:
        """Goes on from where another stream of the same model stands, in any library."""
        self._gave_torch = other._gave_torch
        if other.library is not self.library or self._format < 3:
            if self.description["state"] != other.description["state"]:
                raise InputError("these inputs change which buffers the model writes to")
            return self.load_state(other.save_state())
        with other.turn:
            if not self.description["state"] or not other._idle:
                return self.reset()
            with self._own() as context:
                if not self._native["copy_state"](context, other._idle[0]):
                    raise self._error(context)

    @contextmanager
    def _own(self) -> Iterator[int]:
        """The context that has the state."""
        with self.turn:
            self._idle.append(context := self._context())
            yield context

    def _dense(self, x: Any, spec: dict[str, Any]) -> Any:
        return as_array(x, spec)

    def _as_torch(self, results: list[Any]) -> list[Any]:
        return list(map(sys.modules["torch"].from_numpy, results))

    def _state_shapes(self, context: int) -> list[tuple[int, ...]]:
        shapes = [spec["shape"] for spec in self.description["state"]]
        extents = _numbers([n or 0 for shape in shapes for n in shape])
        if self._format > 1:
            self._native["state_extents"](context, extents)
        rest = iter(extents)
        return [tuple(islice(rest, len(shape))) for shape in shapes]

    def _copy(self, context: int, to: int, source: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def _context(self) -> int:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        flushes, largest = self.settings.flush_denormals, self.settings.largest(self.description)
        if (flushes or largest) and self._format < 3:
            raise InputError("flush_denormals and reserve need a newer library: compile it again")
        if not (context := self._native["create_context"]()):
            raise RouladeError("there is not enough memory for the model's state")
        sizes = largest and _numbers(largest)
        if (flushes or largest) and not self._native["configure_context"](context, flushes, sizes):
            error = self._error(context)
            self._native["destroy_context"](context)
            raise error
        return context

    def _run(
        self, entry: EntryPoint, context: int, inputs: Sequence[np.ndarray], profile: int | None
    ) -> list[np.ndarray]:
        key = tuple([x.shape for x in inputs])
        plan = entry.plans.get(key) or self._plan(entry, context, key)
        results = [empty(shape, dtype) for shape, dtype in plan.results]
        for output, k in entry.written.items():
            results[output] = inputs[k]
        self._execute(entry, context, plan, list(map(_address, (*inputs, *results))), profile)
        if entry.owned:
            shapes, addresses = self._results(entry, context, None)
            for k in entry.owned:
                results[k] = empty(shapes[k], results[k].dtype)
                ctypes.memmove(_address(results[k]), addresses[k], results[k].nbytes)
        return results

    def _execute(
        self, entry: EntryPoint, context: int, plan: Plan, addresses: list[int], profile: int | None
    ) -> None:
        arguments, run = plan.pack(*addresses), self._native["run_context"]
        threads = 1 if self._format == 1 and format_1.lost_threads() else self.threads
        if self._vm is None:
            failed = run(context, arguments, threads, profile, None)
        else:
            failed = self._vm.drive(partial(run, context, arguments, threads, profile))
        if failed:
            raise self._error(context, entry, plan.sizes)

    def _plan(self, entry: EntryPoint, context: int, key: tuple[Any, ...]) -> Plan:
        sizes, specs = solve_sizes(entry.description, key), entry.description["outputs"]
        call = entry.prefix + sizes
        shapes = self._results(entry, context, _numbers(call))[0]
        for k in *entry.owned, *entry.written:
            shapes[k] = ()
        results = [(shape, np.dtype(x["dtype"])) for shape, x in zip(shapes, specs, strict=True)]
        _keep_heap(sum(math.prod(shape) * dtype.itemsize for shape, dtype in results))
        layout = struct.Struct(f"{len(call) + len(key) + len(specs)}q")  # ctypes takes much longer.
        if len(entry.plans) >= _SHAPES_KEPT:
            entry.plans.clear()
        plan = entry.plans[key] = Plan(sizes, results, partial(layout.pack, *call))
        return plan

    def _results(
        self, entry: EntryPoint, context: int, call: Any
    ) -> tuple[list[tuple[int, ...]], list[int]]:
        """The shapes of the results, and their addresses."""
        ranks = [spec["rank"] for spec in entry.description["outputs"]]
        numbers = _numbers([0] * (sum(ranks) + len(ranks)))
        self._native["results"](context, call, numbers)
        rest = iter(numbers)
        return [tuple(islice(rest, rank)) for rank in ranks], list(rest)

    def _error(
        self, context: int, entry: EntryPoint | None = None, sizes: Sequence[int] = ()
    ) -> RouladeError:
        return explain(Head.from_address(context), (entry or self).description, sizes)


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise no_memory_for(shape, dtype) from None


def _keep_heap(nbytes: int) -> None:
    """Spares a call's results their page faults, which can take longer than the call.

    glibc gives free memory back once it is twice the largest block so far, as the many caches that
    a decoder returns are at each call. One block of their total size, never touched, ends that.
    """
    np.empty(min(max(nbytes, 0), _LARGEST_HEAP_BLOCK), np.uint8)


def _address(x: np.ndarray) -> int:
    try:
        return addressof(_window(x))  # A third of the time of the other way.
    except TypeError:  # It is read-only.
        return x.ctypes.data


def _addresses(arrays: Mapping[int, np.ndarray], count: int) -> Any:
    return _numbers([arrays[k].ctypes.data if k in arrays else 0 for k in range(count)])


def _numbers(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _destroy(library: Library, contexts: list[int]) -> None:
    for context in contexts:
        library.functions["destroy_context"](context)
