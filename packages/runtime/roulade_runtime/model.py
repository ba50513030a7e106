"""The object that `compile` and `load` return."""

import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .bfloat16 import through_float32
from .contexts import Contexts
from .device import DeviceContexts
from .errors import InputError, ModelError, RouladeError
from .library import Library
from .methods import FLUSH, MAIN, EntryPoint, main_of
from .phases import names_of
from .report import KernelTime, Profile, Report, states_of
from .seeds import GENERATOR_STATE, generator_at
from .settings import Settings
from .signature import Signature
from .state import State

if TYPE_CHECKING:
    from typing import Self  # Python 3.10 lacks it.


class _NoStream(InputError, AttributeError):
    pass


class _Callable(NamedTuple):
    entry: EntryPoint
    signature: Signature
    is_flat: bool  # Whether a call's arguments may go straight to `run_directly`.


class Model:
    """A compiled model. It may be called from several threads at once.

    Each of its methods is a `Model` too, which shares its state.
    """

    def __init__(
        self,
        library: Library,
        classes: Mapping[str, Any] | None = None,
        settings: Settings | int | None = None,
        method: str | None = None,
    ) -> None:
        """A method's `classes` have its name and "/" in front. A number is for the threads."""
        self._library, self._classes = library, dict(classes or {})
        self._settings = settings if isinstance(settings, Settings) else Settings(settings)
        kind = DeviceContexts if library.description["device"] else Contexts
        self._contexts = None if library.obstacle else kind(library, self._settings)
        self._methods: dict[str, _Callable] = {}
        for name, entry in library.entry_points.items():
            signature = Signature(**entry.description["signature"], classes=self._own(name))
            self._methods[name] = _Callable(
                entry, signature, entry.is_direct and signature.is_flat()
            )
        self._name = main_of(self._methods) if method is None else method
        self.report = Report.from_json(library.description["report"], library.level)
        self.report.state[:] = states_of(library.description["state"])

    @property
    def contexts(self) -> Contexts:
        if self._contexts is None:
            raise RouladeError(f"the model can be exported, but not run: {self._library.obstacle}")
        return self._contexts

    @property
    def description(self) -> dict[str, Any]:
        """The library's, with the fields of the method that a call runs."""
        return self._method().entry.description

    @property
    def methods(self) -> list[str]:
        return [name for name in self._methods if name not in (MAIN, FLUSH)]

    @property
    def is_callable(self) -> bool:
        """If not, only its methods are."""
        return self._name is not None

    @property
    def input_names(self) -> list[str]:
        return list(self._method().entry.input_names)

    @property
    def output_names(self) -> list[str]:
        return list(self._method().entry.output_names)

    @property
    def state(self) -> State:
        """Arrays by name. Assigning one sets it."""
        return State(self.contexts)

    @state.setter
    def state(self, arrays: Mapping[str, Any]) -> None:
        self.state.update(arrays, alone=True)

    def __getattr__(self, name: str) -> "Model":
        """A method. A stream has `flush`: it gives what is still held back, and resets."""
        if name in vars(self).get("_methods", ()):
            return vars(self).setdefault(name, self.method(name))
        if name == FLUSH:
            raise _NoStream("flush() ends a stream, but the model was not compiled with stream=")
        raise AttributeError(f"the model has no attribute or method {name!r}")

    def method(self, name: str) -> "Model":
        """As the attribute of that name. "" is the plain call."""
        if name not in self._methods:
            raise InputError(f"the model has no method {name!r}, only {self.methods}")
        return self._with(_name=name)

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self._methods} - {MAIN})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives what the original does: torch tensors if it gets any, else NumPy's."""
        entry, signature, is_flat = self._method()
        if is_flat and args and not kwargs and self._contexts is not None:
            results = self._contexts.run_directly(entry, args)
            if results is not None:
                return signature.nest(results)
        return signature.call(self._compute, args, kwargs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Takes arrays by input name, and gives them by output name."""
        entry = self._method().entry
        names = entry.input_names
        if not isinstance(feeds, Mapping) or feeds.keys() != set(names):
            got = list(feeds) if isinstance(feeds, Mapping) else f"a {type(feeds).__name__}"
            raise InputError(f"expected a dict of the inputs {names}, got {got}")
        tensors = [feeds[name] for name in names]
        results = self.contexts.run_directly(entry, tensors) if entry.is_direct and names else None
        if results is None:
            results = self._compute(tensors)
        return dict(zip(entry.output_names, results, strict=True))

    def reset(self) -> None:
        """Puts the state back to before the first call."""
        self.contexts.reset()

    def seed(self, seed: int) -> None:
        """Restarts the model's random numbers, if it draws any."""
        generator = generator_at(seed)
        if (k := names_of(self._library.description["state"]).get(GENERATOR_STATE)) is not None:
            self.contexts.write_state({k: generator})

    def clone(
        self,
        *,
        threads: int | None = None,
        flush_denormals: bool | None = None,
        reserve: Mapping[str, int] | bool | None = None,
    ) -> "Self":
        """An independent stream from the present state, which shares the code and the weights.

        It has this one's settings, but for those that are given.
        """
        given = {"threads": threads, "flush_denormals": flush_denormals, "reserve": reserve}
        changes: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        twin = self._with(
            _settings=replace(self._settings, **changes) if changes else self._settings
        )
        if (own := self._contexts) is not None:
            twin._contexts = type(own)(
                self._library, twin._settings, None if threads else own.threads
            )
            twin._contexts.take_state(own)
        return twin

    def export(self, path: str | os.PathLike[str], static: bool = False) -> None:
        """Writes the library, with its weights, and its C header if it has one, atomically."""
        self._library.save(_path(path), static)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Makes one call, and times each kernel in it."""
        return self._profile(self._method().signature.bind(args, kwargs))

    def profile_feeds(self, feeds: Mapping[str, Any]) -> Profile:
        """The same, for what `run` takes."""
        return self._profile([feeds[name] for name in self.input_names])

    def _profile(self, tensors: Sequence[Any]) -> Profile:
        sites = self.description["sites"]
        times, own = np.zeros((len(sites), 2)), slice(*self.description["own_sites"])
        self._compute(tensors, times.ctypes.data)
        return Profile(
            KernelTime(site["kernel"], site["task"], site["origin"], seconds, int(calls))
            for site, (seconds, calls) in zip(sites[own], times[own].tolist(), strict=True)
            if "kernel" in site
        )

    def __copy__(self) -> "Self":
        return self._with()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Self":
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the library and the state. A local class is lost, as it is on export."""
        classes = {name: x for name, x in self._classes.items() if _can_pickle(x)}
        return type(self), (self._library, classes, self._settings, self._name), self.__getstate__()

    def __getstate__(self) -> list[np.ndarray] | None:
        return None if self._contexts is None else self._contexts.save_state()

    def __setstate__(self, state: list[np.ndarray] | None) -> None:
        if state is not None:
            self.contexts.load_state(state)

    def _own(self, method: str) -> dict[str, Any]:
        return {name.removeprefix(f"{method}/"): x for name, x in self._classes.items()}

    def _with(self, **changes: Any) -> "Self":
        """A shallow copy, but for the methods that have been looked up."""
        twin = object.__new__(type(self))
        vars(twin).update({k: x for k, x in vars(self).copy().items() if k not in self._methods})
        vars(twin).update(changes)
        return twin

    def _method(self) -> _Callable:
        if self._name is None:
            raise InputError(f"the model has no plain call, only the methods {self.methods}")
        return self._methods[self._name]

    def _compute(self, tensors: Sequence[Any], profile: int | None = None) -> list[Any]:
        entry, signature, _ = self._method()
        if signature.contiguous:
            signature.check_layout(tensors, self.input_names)
        if signature.bfloat16:
            compute = partial(self.contexts.compute, entry, profile=profile)
            return through_float32(compute, tensors, signature.bfloat16)
        return self.contexts.compute(entry, tensors, profile)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    flush_denormals: bool = False,
    reserve: Mapping[str, int] | bool = False,
    verify: bool = False,
) -> Model:
    """Opens an exported library. A library is code: load only one that you trust.

    `verify` first reads all of it, and tests its checksum.
    """
    settings, library = Settings(threads, flush_denormals, reserve), Library(_path(path), verify)
    if library.obstacle:
        raise ModelError(f"cannot load the library {os.fspath(path)!r}: {library.obstacle}")
    try:
        return Model(library, settings=settings)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = "its description is damaged"
        raise ModelError(f"cannot load the library {os.fspath(path)!r}: {cause}") from error


def _can_pickle(thing: Any) -> bool:
    try:
        return bool(pickle.dumps(thing))
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"expected the path of a library, got {path!r}")
    return Path(path)
