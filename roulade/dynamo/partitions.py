"""A partition is a run of nodes as a function, which picks or builds a library for each call."""

import ctypes
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Node

from .. import compiler
from ..errors import InputError, ModelError, RouladeError, UnsupportedError
from ..ops.generator import refusing_draws
from .probing import RANDOM

BUILDS = 8  # With weights compiled in, and as many again without.

log = logging.getLogger("roulade.dynamo")
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class Weight:
    """A parameter as it was when it was compiled in."""

    def __init__(self, x: Tensor) -> None:
        self.copy, self.source = x.detach().clone(), weakref.ref(x)

    def equals(self, x: Tensor) -> bool:
        """By its bytes: a write through `.data` or NumPy leaves no other trace."""
        own = self.copy
        if x.stride() != own.stride():  # It has gaps.
            x = x.detach().clone()
        alike = x.shape == own.shape and x.stride() == own.stride()
        return alike and not _memcmp(x.data_ptr(), own.data_ptr(), own.nbytes)


@dataclass
class _Library:
    model: Any
    numbers: list[Any]
    weights: dict[int, Weight]  # By place among the operands.
    inputs: list[int]

    def is_stale(self, args: Sequence[Any]) -> bool:
        """Whether a parameter has changed or is gone, rather than being another instance's."""
        sources = ((w, w.source(), args[place]) for place, w in self.weights.items())
        return any(old is None or (old is new and not w.equals(new)) for w, old, new in sources)


class Partition:
    def __init__(
        self,
        module: GraphModule,
        operands: Sequence[Node],
        results: Sequence[Tensor],
        options: Mapping[str, Any],
        warn: Callable[[str], None],
        retry: Callable[[Sequence[Any], RouladeError], Callable[..., Any]],
    ) -> None:
        """`results` show the layouts. `retry` gives what to run if the module does not compile."""
        self.module, self.options, self.warn, self.retry = module, options, warn, retry
        self.orders = list(map(_order, results))
        traced = [x.meta.get("example_value") for x in operands]
        self.parameters = [
            place
            for place, x in enumerate(operands)
            if x.op == "placeholder" and isinstance(traced[place], nn.Parameter)
        ]
        self.axes = {
            (place, axis): n.node.expr
            for place, x in enumerate(traced)
            if isinstance(x, Tensor)
            for axis, n in enumerate(x.shape)
            if _is_symbolic(n)
        }
        where = {size: axis for axis, size in self.axes.items()}
        self.extents = {  # The operands that are extents of others.
            place: where[x.node.expr]
            for place, x in enumerate(traced)
            if _is_symbolic(x) and x.node.expr in where
        }
        self.instead: Callable[..., Any] | None = None
        self.libraries: list[_Library] = []
        self.builds, self.refusal, self.lock = 0, "", threading.Lock()

    def run(self, *args: Any) -> Sequence[Tensor]:
        library = self._find(args) or self._build(args)
        if library is None:
            return (self.instead or self.module.forward)(*args)
        try:
            results = library.model(*(args[place] for place in library.inputs))
        except InputError as error:
            results = self.module.forward(*args)  # Raises PyTorch's own error, if it has one.
            self.refusal = self.refusal or str(error)
            self.warn(f"calls that its library refuses, such as this one: {self.refusal}")
            return results
        return list(map(_laid_out, map(torch.as_tensor, results), self.orders))

    def _numbers(self, args: Sequence[Any]) -> list[str]:
        """The operands that are compiled in by value. As text, 1 is not 1.0, and NaN is NaN."""
        given = (x for place, x in enumerate(args) if place not in self.extents)
        return [repr(x) for x in given if not isinstance(x, Tensor)]

    def _find(self, args: Sequence[Any]) -> _Library | None:
        numbers = self._numbers(args)
        for library in self.libraries:
            weights = library.weights.items()
            if library.numbers == numbers and all(w.equals(args[place]) for place, w in weights):
                return library
        return None

    def _build(self, args: Sequence[Any]) -> _Library | None:
        with self.lock:
            if (found := self._find(args)) or self.instead:
                return found
            if self.builds >= 2 * BUILDS:
                self.warn("a part whose numbers keep changing, as each value needs a library")
                return None
            self.builds += 1
            fixed = self.parameters if self.builds <= BUILDS else []
            weights = {place: Weight(args[place]) for place in fixed}
            inputs = [k for k, x in enumerate(args) if isinstance(x, Tensor) and k not in weights]
            try:
                model = self._compile(args, weights, inputs)
            except (ModelError, UnsupportedError) as error:
                self.instead = self.retry(args, error)
                return None
            log.info("compiled a graph\n%s", model.report)
            library = _Library(model, self._numbers(args), weights, inputs)
            self.libraries = [library, *(x for x in self.libraries if not x.is_stale(args))]
            self.options = {**self.options, "tune": None}  # Later builds find its records.
            return library

    def _compile(self, args: Sequence[Any], weights: dict[int, Weight], inputs: list[int]) -> Any:
        module, extents = self.module, self.extents
        fixed = [weights[k].copy if k in weights else x for k, x in enumerate(args)]
        orders = [_order(args[place]) for place in inputs]

        def function(*tensors: Tensor) -> Any:
            given = list(fixed)
            for place, x, order in zip(inputs, tensors, orders, strict=True):
                given[place] = _laid_out(x, order)  # Whether a reshape copies depends on it.
            for place, (source, axis) in extents.items():
                given[place] = given[source].shape[axis]
            return module.forward(*given)

        examples = tuple(args[place] for place in inputs)
        shapes = tuple(
            {axis: Dim.AUTO for axis in range(x.ndim) if (place, axis) in self.axes}
            for place, x in zip(inputs, examples, strict=True)
        )
        dynamic = (shapes,) if any(shapes) else None
        with refusing_draws(RANDOM):
            return compiler.compile(function, examples, dynamic_shapes=dynamic, **self.options)


def _is_symbolic(x: Any) -> TypeGuard[torch.SymInt]:
    return isinstance(x, torch.SymInt) and not x.node.expr.is_number


def _order(x: Tensor) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, unless that is their own order."""
    if x.is_contiguous() or not all(isinstance(n, int) for n in x.stride()):
        return None
    return sorted(range(x.ndim), key=lambda axis: -x.stride()[axis])


def _laid_out(x: Tensor, order: list[int] | None) -> Tensor:
    """With PyTorch's order in memory, on which a later `view` may count."""
    if order is None or len(order) != x.ndim:
        return x
    return x.permute(order).contiguous().permute([order.index(k) for k in range(x.ndim)])
