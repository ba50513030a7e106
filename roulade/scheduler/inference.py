"""A call of a built model, which tuning is given to time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from roulade_runtime.model import Model


class Inference(NamedTuple):
    model: Model
    feeds: Mapping[str, Any]
    before: Sequence["Inference"] = ()  # Calls of other methods, which this one may need.
