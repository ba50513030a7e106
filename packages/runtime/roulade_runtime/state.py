"""A stream's state, as arrays by name."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .contexts import Contexts
from .errors import InputError, RouladeError
from .inputs import as_array
from .phases import names_of, phase_with, phases_of
from .report import printable


class NoSuchState(InputError, KeyError):
    __str__ = Exception.__str__


class State(Mapping[str, np.ndarray]):
    """Reading gives a copy. A tensor that has no value yet is absent."""

    def __init__(self, contexts: Contexts) -> None:
        self._contexts, self._specs = contexts, contexts.description["state"]
        self._places = names_of(self._specs)
        self._phase_place, self._held = phases_of(self._specs)

    def __iter__(self) -> Iterator[str]:
        held = self._held[self._phase()]
        return (name for name, k in self._places.items() if k in held)

    def __len__(self) -> int:
        return len(self._held[self._phase()])

    def __contains__(self, name: Any) -> bool:
        return self._places.get(name) in self._held[self._phase()]

    def __getitem__(self, name: str) -> np.ndarray:
        place = self._place(name)
        with self._contexts.turn:
            if name not in self:
                raise NoSuchState(f"the state {name!r} has no value yet")
            return self._contexts.read_state([place])[0]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, arrays: Mapping[str, Any], alone: bool = False) -> None:
        """Sets them all or none. `alone` goes to the phase in which just these have values."""
        if not isinstance(arrays, Mapping):
            raise InputError(f"expected a dict of arrays by name, got a {type(arrays).__name__}")
        given = {(k := self._place(name)): self._checked(k, x) for name, x in arrays.items()}
        with self._contexts.turn:
            if self._phase_place is not None:
                given[self._phase_place] = np.array(self._phase_for(list(given), alone), np.int64)
            self._contexts.write_state(given)

    def __repr__(self) -> str:
        types = (f"{name!r}: {x.dtype}{list(x.shape)}" for name, x in self.items())
        return printable(f"State({{{', '.join(types)}}})")

    def _phase(self) -> int:
        place = self._phase_place
        return 0 if place is None else int(self._contexts.read_state([place])[0])

    def _phase_for(self, tensors: list[int], alone: bool) -> int:
        phase = self._phase()
        if self._contexts.description["format"] < 3 and phase != len(self._held) - 1:
            raise RouladeError(
                "this library is of an old format, and its first calls may not read the state: "
                "call it until it has settled, or compile it again"
            )
        exact = [p for p, held in enumerate(self._held) if alone and held == set(tensors)]
        if exact and phase not in exact:
            return exact[-1]
        for tensor in tensors:
            phase = phase_with(self._held, phase, tensor)
        return phase

    def _place(self, name: str) -> int:
        if name not in self._places:
            raise NoSuchState(f"the state has no tensor {name!r}, only {list(self._places)}")
        return self._places[name]

    def _checked(self, place: int, value: Any) -> np.ndarray:
        spec = self._specs[place]
        x, shape = as_array(value, spec, "the state"), spec["shape"]
        if x.ndim != len(shape) or any(
            a not in (None, b) for a, b in zip(shape, x.shape, strict=True)
        ):
            wanted = ", ".join("?" if n is None else str(n) for n in shape)
            raise InputError(
                f"the state {spec['name']!r} must have the shape [{wanted}], got {list(x.shape)}"
            )
        return x
