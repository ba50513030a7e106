"""What a library keeps of the model that it was compiled from, for `verify`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from roulade_runtime.model import Model

from ..frontend.original import Digests, Original, digests_of
from .rounding import SINGLE, Precision

_CONSTANT_KEPT = 256  # Elements.


@dataclass(frozen=True)
class Provenance:
    precision: Precision = SINGLE
    digests: Digests = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)  # The small ones of `constants=`.
    state: dict[str, Any] = field(default_factory=dict)  # What `state=` has bound.

    @classmethod
    def of_original(cls, original: Original | None, precision: Precision) -> Self:
        if original is not None:
            with suppress(Exception):  # A model may hold anything, and compiles without this.
                small = {k: x for k, x in original.constants.items() if x.size <= _CONSTANT_KEPT}
                constants = {name: x.tolist() for name, x in small.items()}
                return cls(precision, digests_of(original.facts()), constants, dict(original.state))
        return cls(precision)

    @classmethod
    def of_library(cls, model: Model) -> Self:
        about = model.description
        stored: Mapping[str, Any] = (about["provenance"] or {}).get(about["name"], {})
        if not stored:
            return cls()
        precision, state = Precision(**stored["precision"]), stored.get("state", {})
        return cls(precision, stored["digests"], stored["constants"], state)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
