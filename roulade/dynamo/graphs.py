"""What Dynamo calls with each graph that it traces."""

import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch._guards import CompileContext
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

from ..errors import InputError, RouladeError
from .cutting import calls_in, extract, operands_of, replace, results_of, runs_of
from .partitions import Partition
from .probing import name_of, unsupported_nodes
from .propagation import FakeTensorPropagation
from .recurrent import install

OPTIONS = ("executor", "tune", "weights", "threads", "cache_dir", "check")
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}
# These see where elements lie in memory, which a library decides for itself.
_BY_STRIDES = ("as_strided", "as_strided_", "as_strided_scatter", "stride", "storage_offset")


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    if mode not in _MODES:
        raise InputError(f"mode must be one of {list(_MODES)}, got {mode!r}")
    if unknown := [name for name in options or () if name not in OPTIONS]:
        raise InputError(f"options has {unknown}, but those of Roulade are {list(OPTIONS)}")
    # Dynamo traces a function again when a size first changes, which is no news to warn of.
    inputs = module.graph.find_nodes(op="placeholder")
    names = [x.name for x in inputs if isinstance(x.meta.get("example_value"), Tensor)]
    place = getattr(CompileContext.current_compile_id(), "frame_id", None), *names
    return _Graph(module, {**_MODES[mode], **(options or {})}, place).run


_warned: set[tuple[Hashable, str]] = set()
backend.reset = _warned.clear  # type: ignore[attr-defined]
install(backend)


class _Graph:
    """It is divided at its first call: Dynamo is still tracing when it hands a graph over."""

    def __init__(self, module: GraphModule, options: Mapping[str, Any], place: Hashable) -> None:
        self.module, self.options, self.place = module, options, place
        self.forward: Callable[..., Any] | None = None
        self.lock = threading.Lock()

    def run(self, *args: Any) -> Any:
        if forward_ad._current_level >= 0:  # Dynamo does not guard on this.
            return self._eager(self.module, "under forward-mode differentiation")(*args)
        if self.forward is None:
            with self.lock:
                self.forward = self.forward or self._divide(self.module, args)
        return self.forward(*args)

    def _warn(self, *reasons: str) -> None:
        if new := [text for text in dict.fromkeys(reasons) if (self.place, text) not in _warned]:
            lines = "".join(f"\n  {text}" for text in new)
            warnings.warn(f"Roulade leaves this to eager PyTorch:{lines}", stacklevel=1)
            _warned.update((self.place, text) for text in new)

    def _divide(
        self, module: GraphModule, args: Sequence[Any], failure: RouladeError | None = None
    ) -> Callable[..., Any]:
        """After a `failure` to compile the module whole, it is worth looking for the cause."""
        if strided := [name for name in map(name_of, calls_in(module)) if name in _BY_STRIDES]:
            return self._eager(module, f"as {strided[0]} depends on the layout of memory")
        try:
            propagation = FakeTensorPropagation(module, args)
        except Exception as error:  # Any of PyTorch's, or of a custom operator's.
            return self._eager(module, f"which cannot be traced again: {error}")
        refused = unsupported_nodes(propagation) if failure else propagation.obstacles
        if failure and not refused:
            return self._eager(module, f"as {failure}")
        self._warn(*refused.values())

        def function_for(run: list[Node]) -> Any:
            results = results_of(run)
            part, examples = extract(module, run, results), [propagation.env[x] for x in results]
            retry = partial(self._give_up if failure else self._divide, part)
            return Partition(part, operands_of(run), examples, self.options, self._warn, retry).run

        return replace(module, runs_of(propagation, refused), function_for).forward

    def _give_up(self, module: GraphModule, _: Any, failure: RouladeError) -> Callable[..., Any]:
        return self._eager(module, f"as {failure}")

    def _eager(self, module: GraphModule, why: str) -> Callable[..., Any]:
        self._warn(f"a whole graph, {why}")
        return module.forward
