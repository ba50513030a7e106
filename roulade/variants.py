"""A model that needs more than one library."""

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol, Self, TypeVar

from roulade_runtime.contexts import Contexts
from roulade_runtime.model import Model
from roulade_runtime.report import Profile, Report

from .errors import InputError, RouladeError
from .frontend.source import Call, Source

T = TypeVar("T")


class Recipe(Protocol):
    """What `compile` was given. It can be pickled if the model can."""

    def open(self) -> Source: ...

    def build(self, source: Source, call: Call | None) -> Model: ...


class Libraries:
    """The libraries of a model, which its clones share. They are never called, only cloned."""

    def __init__(self, recipe: Recipe, source: Source, built: dict[Hashable, Model]) -> None:
        self.recipe, self.source = recipe, source
        self._built, self._compiling = built, threading.Lock()

    def model_for(self, variant: Hashable, call: Call | None) -> Model:
        with self._compiling:
            if variant not in self._built:
                self._built[variant] = self.recipe.build(self.source, call)
            return self._built[variant]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.recipe,)


def _reopened(recipe: Recipe) -> Libraries:
    """A source learns which calls share a library as it converts them, so it has to start over."""
    source = recipe.open()
    return Libraries(recipe, source, {} if source.varies else {None: recipe.build(source, None)})


class Variants:
    """A model that is compiled when a call gives what was missing, and again when that changes.

    `report` and `export` are those of the latest call's library.
    """

    def __init__(
        self, libraries: Libraries, latest: Model | None = None, settings: Mapping[str, Any] = {}
    ) -> None:
        """`settings` are as `Model.clone` takes them."""
        self._settings = settings
        self._libraries, self.missing = libraries, libraries.source.missing
        self._models: dict[Hashable, Model] = {}
        self._latest = latest  # It has the state.
        self._turn = threading.RLock()
        if not self.missing and latest is None:
            self._latest = self._model_for(None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._serve(Call(args, kwargs), lambda model: model(*args, **kwargs))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"expected a dict of inputs by name, got a {type(feeds).__name__}")
        return self._serve(Call((), feeds), lambda model: model.run(feeds))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        return self._serve(Call(args, kwargs), lambda model: model.profile(*args, **kwargs))

    def reset(self) -> None:
        with self._turn:
            if self._latest is not None:
                self._latest.reset()

    def seed(self, seed: int) -> None:
        with self._turn:
            self.latest.seed(seed)

    def flush(self) -> Any:
        with self._turn:
            return self.latest.flush()

    @property
    def state(self) -> Mapping[str, Any]:
        return self.latest.state

    @state.setter
    def state(self, arrays: Mapping[str, Any]) -> None:
        self.latest.state = arrays

    def clone(self, **settings: Any) -> Self:
        """An independent stream from the present state. What either compiles serves both."""
        return type(self)(*self._parts(**settings))

    def export(self, path: str | os.PathLike[str], static: bool = False) -> None:
        self.latest.export(path, static)

    @property
    def report(self) -> Report:
        return self.latest.report

    @property
    def input_names(self) -> list[str]:
        return self.latest.input_names

    @property
    def output_names(self) -> list[str]:
        return self.latest.output_names

    @property
    def description(self) -> dict[str, Any]:
        return self.latest.description

    @property
    def contexts(self) -> Contexts:
        return self.latest.contexts

    @property
    def latest(self) -> Model:
        if self._latest is None:
            raise RouladeError(
                f"nothing is compiled yet, for lack of {self.missing}: "
                "call the model once, or give that to compile()"
            )
        return self._latest

    def library_for(self, call: Call) -> Model:
        """The model that would serve the call, as a clone with the present state."""
        return self.clone()._serve(call, lambda model: model)

    def __copy__(self) -> Self:
        return self  # As a `Model`'s shallow copy does, it shares the state.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts()

    def _parts(self, **changes: Any) -> tuple[Libraries, Model | None, dict[str, Any]]:
        with self._turn:
            latest = self._latest and self._latest.clone(**changes)
            return self._libraries, latest, {**self._settings, **changes}

    def _model_for(self, call: Call | None) -> Model:
        variant = self._libraries.source.variant(call)
        if variant not in self._models:
            model = self._libraries.model_for(variant, call)
            self._models.setdefault(variant, model.clone(**self._settings))
        return self._models[variant]

    def _serve(self, call: Call, use: Callable[[Model], T]) -> T:
        """The state moves to the library that needs it, and stays there until that call ends."""
        model = self._model_for(call)
        with self._turn:
            if self._latest is not None and self._latest is not model:
                model.contexts.take_state(self._latest.contexts)
            self._latest = model
            if model.contexts.description["state"]:
                return use(model)
        return use(model)
