"""The lists in a model's result whose length is not known while compiling."""

from typing import Any

from .sequences import all_whole


def finished(result: Any) -> Any:
    return all_whole(result, "the model returns its items")
