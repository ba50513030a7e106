"""A list of x86-64 levels, for one library that picks among them when it is loaded."""

from typing import Any

from ..errors import InputError
from .target import Target, make_target

LEVELS = "x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64"  # As in backend/c/levels.h.


def make_targets(target: Any, threads: int | None = None, system: str = "linux") -> list[Target]:
    """Each level of a list once, from the best down; or else the one target."""
    if not isinstance(target, list | tuple):
        return [make_target(target, threads, system)]
    if system == "macos" and "aarch64" in target:  # A universal file.
        rest = [x for x in target if x != "aarch64"]
        if len(rest) > 1:
            raise InputError(
                f"a universal file is for aarch64 and one x86-64 level, got {target!r}"
            )
        arm = make_target("aarch64", threads, system)
        return [arm, *make_targets(rest, threads, system)] if rest else [arm]
    others = [x for x in target if not isinstance(x, str) or x not in LEVELS]
    if others or not target:
        raise InputError(
            f"a list of targets must have some of the levels {list(LEVELS[::-1])} and nothing "
            + (f"else, got {others[0]!r}: compile for that alone" if others else "else, got none")
        )
    return [make_target(level, threads, system) for level in LEVELS if level in target]
