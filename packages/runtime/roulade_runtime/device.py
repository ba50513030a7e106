"""Runs a library whose tensors lie on a GPU.

Tensors that are there already pass by address, and the call runs on PyTorch's current stream. Any
others are copied through a staging area. Either way a call returns when its work has ended.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_char_p, c_int, c_int64, c_void_p
from functools import cached_property
from itertools import accumulate
from typing import Any

from .contexts import Contexts, empty
from .errors import InputError, RouladeError
from .faults import Fault, Head, no_memory_for
from .inputs import address_of, as_array, is_torch
from .methods import EntryPoint

_ALIGNMENT = 64


class _Functions(ctypes.Structure):
    """The `device_functions` of codegen/c/device.h."""

    _fields_ = (
        ("open", c_void_p),
        ("enter", CFUNCTYPE(None, c_void_p, c_int, c_void_p)),
        *((name, c_void_p) for name in ("close", "allocate", "release")),
        ("copy", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
        ("wait", CFUNCTYPE(c_int, c_void_p)),
        ("error", CFUNCTYPE(c_char_p)),
    )


class DeviceContexts(Contexts):
    _user: int | None = None  # The process that has opened a device.

    def _dense(self, x: Any, spec: dict[str, Any]) -> Any:
        resident = self.description["device"] == "cuda" and is_torch(x) and x.is_cuda
        return _dense(x, spec) if resident else as_array(x, spec)

    def _as_torch(self, results: list[Any]) -> list[Any]:
        return [x if is_torch(x) else sys.modules["torch"].from_numpy(x) for x in results]

    @cached_property
    def _device(self) -> _Functions:
        return _Functions.in_dll(self.library.native, "roulade_device")

    def _context(self) -> int:
        if DeviceContexts._user not in (None, os.getpid()):
            raise RouladeError("a GPU cannot be used after a fork: start processes with 'spawn'")
        try:
            context = super()._context()
        except RouladeError:
            if self._device.error():
                raise self._device_error() from None
            raise
        DeviceContexts._user = os.getpid()
        return context

    def _run(
        self, entry: EntryPoint, context: int, inputs: Sequence[Any], profile: int | None
    ) -> list[Any]:
        key, device = tuple(tuple(x.shape) for x in inputs), self._device
        plan = entry.plans.get(key) or self._plan(entry, context, key)
        place = next((x.device for x in inputs if is_torch(x)), None)
        stream = None if place is None else sys.modules["torch"].cuda.current_stream(place)
        self._enter(context, None if stream is None else stream.cuda_stream)
        dtypes = [spec["dtype"] for spec in entry.description["outputs"]]
        results = [_empty(shape, dtype.name, place) for shape, dtype in plan.results]
        addresses = self._addresses(context, [*inputs, *results])
        for output, k in entry.written.items():
            results[output], addresses[len(inputs) + output] = inputs[k], addresses[k]
        try:
            for x, address in zip(inputs, addresses, strict=False):
                device.copy(address, address_of(x), x.nbytes)  # A copy onto itself is skipped.
            self._execute(entry, context, plan, addresses, profile)
            sources = addresses[len(inputs) :]
            if entry.owned:
                shapes, sources = self._results(entry, context, None)
                for k in entry.owned:
                    results[k] = _empty(shapes[k], dtypes[k], place)
            for result, source in zip(results, sources, strict=True):
                device.copy(address_of(result), source, result.nbytes)
        finally:  # The arrays must outlive the copies, even after Ctrl-C.
            sound = device.wait(context)
        if not sound:
            raise self._error(context, entry, plan.sizes)
        return results

    def _addresses(self, context: int, tensors: Sequence[Any]) -> list[int]:
        """On the device: a tensor's own, or else a place in the staging area."""
        staged = (0 if is_torch(x) else x.nbytes + -x.nbytes % _ALIGNMENT for x in tensors)
        *starts, total = accumulate(staged, initial=0)
        stage = self.library.native.roulade_stage
        stage.restype = c_void_p
        if not (area := stage(c_void_p(context), c_int64(total))):
            raise self._error(context)
        pairs = zip(tensors, starts, strict=True)
        return [x.data_ptr() if is_torch(x) else area + start for x, start in pairs]

    def _copy(self, context: int, to: int, source: int, nbytes: int) -> None:
        self._enter(context)
        self._device.copy(to, source, nbytes)
        self._wait(context)

    def _enter(self, context: int, stream: int | None = None) -> None:
        head = Head.from_address(context)
        head.code = 0
        self._device.enter(head.queue, stream is not None, stream)

    def _wait(self, context: int) -> None:
        if not self._device.wait(context):
            raise self._device_error()

    def _error(
        self, context: int, entry: EntryPoint | None = None, sizes: Sequence[int] = ()
    ) -> RouladeError:
        if Head.from_address(context).code == Fault.DEVICE:
            return self._device_error()
        return super()._error(context, entry, sizes)

    def _device_error(self) -> RouladeError:
        cause = self._device.error().decode(errors="replace")
        return RouladeError(f"cannot run the model on {self.description['device']}: {cause}")


def _dense(x: Any, spec: dict[str, Any]) -> Any:
    """A CUDA tensor that kernels can read. It is a copy only if it has to be."""
    name, dtype = f"input {spec['name']!r}", str(x.dtype).removeprefix("torch.")
    if dtype != spec["dtype"]:
        raise InputError(f"{name} must be a tensor of {spec['dtype']}, got {dtype}")
    if x.device.index != 0 or x.is_nested or str(x.layout) != "torch.strided":
        raise InputError(
            f"{name} must be dense and on cuda:0, got {x.layout} on {x.device}. "
            "CUDA_VISIBLE_DEVICES chooses another GPU."
        )
    return x.detach().resolve_neg().contiguous()


def _empty(shape: tuple[int, ...], dtype: str, place: Any) -> Any:
    if place is None:
        return empty(shape, dtype)
    torch = sys.modules["torch"]
    try:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=place)
    except RuntimeError as error:  # No room, or more bytes than an integer counts.
        raise no_memory_for(shape, dtype) from error
