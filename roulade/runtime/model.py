"""The object that `compile` and `load` return."""

import copy
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import InputError, ModelError, RouladeError
from .contexts import Contexts
from .device import DeviceContexts
from .library import Library
from .report import KernelTime, Profile, Report, states_of
from .signature import Signature
from .threads import check_threads, default_threads


class Model:
    """A compiled model. It may be called from several threads at once."""

    def __init__(
        self,
        library: Library,
        classes: Mapping[str, type] | None = None,
        threads: int | None = None,
    ) -> None:
        self._library, self._description = library, library.description
        self._threads = threads
        kind = DeviceContexts if self._description["device"] else Contexts
        self._contexts = None if library.obstacle else kind(library, threads or default_threads())
        self._signature = Signature(**self._description["signature"], classes=dict(classes or {}))
        self.report = Report.from_json(self._description["report"])
        self.report.state[:] = states_of(self._description["state"])

    @property
    def contexts(self) -> Contexts:
        if self._contexts is None:
            raise RouladeError(f"the model can be exported, but not run: {self._library.obstacle}")
        return self._contexts

    @property
    def input_names(self) -> list[str]:
        return [spec["name"] for spec in self._description["inputs"]]

    @property
    def output_names(self) -> list[str]:
        return [spec["name"] for spec in self._description["outputs"]]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives what the original does: torch tensors if it gets any, else NumPy's."""
        return self._signature.call(self._compute, args, kwargs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Takes arrays by input name, and gives them by output name."""
        names = self.input_names
        if not isinstance(feeds, Mapping) or feeds.keys() != set(names):
            got = list(feeds) if isinstance(feeds, Mapping) else f"a {type(feeds).__name__}"
            raise InputError(f"expected a dict of the inputs {names}, got {got}")
        return dict(zip(self.output_names, self._compute([feeds[n] for n in names]), strict=True))

    def reset(self) -> None:
        """Puts the state back to before the first call."""
        self.contexts.reset()

    def clone(self) -> Self:
        """An independent stream from the present state, which shares the code and the weights."""
        twin = copy.copy(self)
        if self._contexts is not None:
            twin._contexts = type(self._contexts)(self._library, self._contexts.threads)
            twin._contexts.take_state(self._contexts)
        return twin

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the library, with its weights, and its C header if it has one, atomically."""
        self._library.save(_path(path))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Makes one call, and times each kernel in it."""
        return self._profile(self._signature.bind(args, kwargs))

    def profile_feeds(self, feeds: Mapping[str, Any]) -> Profile:
        """The same, for what `run` takes."""
        return self._profile([feeds[name] for name in self.input_names])

    def _profile(self, tensors: Sequence[Any]) -> Profile:
        sites = self._description["sites"]
        times = np.zeros((len(sites), 2))
        self._compute(tensors, times.ctypes.data)
        return Profile(
            KernelTime(site["kernel"], site["task"], site["origin"], seconds, int(calls))
            for site, (seconds, calls) in zip(sites, times.tolist(), strict=True)
            if "kernel" in site
        )

    def __copy__(self) -> Self:
        same = object.__new__(type(self))
        vars(same).update(vars(self))
        return same

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the library and the state. A local class is lost, as it is on export."""
        classes = {name: x for name, x in self._signature.classes.items() if _can_pickle(x)}
        return type(self), (self._library, classes, self._threads), self.__getstate__()

    def __getstate__(self) -> list[np.ndarray] | None:
        return None if self._contexts is None else self._contexts.save_state()

    def __setstate__(self, state: list[np.ndarray] | None) -> None:
        if state is not None:
            self.contexts.load_state(state)

    def _compute(self, tensors: Sequence[Any], profile: int | None = None) -> list[Any]:
        if self._signature.contiguous:
            self._signature.check_layout(tensors, self.input_names)
        return self.contexts.compute(tensors, profile)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Opens an exported library. A library is code: load only one that you trust."""
    threads = None if threads is None else check_threads(threads)
    library = Library(_path(path))
    if library.obstacle:
        raise ModelError(f"cannot load the library {os.fspath(path)!r}: {library.obstacle}")
    return Model(library, threads=threads)


def _can_pickle(thing: Any) -> bool:
    try:
        return bool(pickle.dumps(thing))
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"expected the path of a library, got {path!r}")
    return Path(path)
