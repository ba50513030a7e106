"""How a stream's calls run: on how many threads, with what memory, and with denormals or not."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from .errors import InputError
from .threads import check_threads

LONGEST = "*"  # Among the sizes to reserve for: any axis that data or state decides.
LONGEST_BY_DEFAULT = 256
SIZE_LIMIT = 1 << 40


@dataclass(frozen=True)
class Settings:
    threads: int | None = None
    flush_denormals: bool = False
    reserve: Mapping[str, int] | bool = False

    def __post_init__(self) -> None:
        if self.threads is not None:
            check_threads(self.threads)
        if not isinstance(self.flush_denormals, bool):
            raise InputError(f"flush_denormals must be True or False, got {self.flush_denormals!r}")
        if not isinstance(self.reserve, bool) and not (
            isinstance(self.reserve, Mapping)
            and all(isinstance(n, Integral) and 0 < n <= SIZE_LIMIT for n in self.reserve.values())
        ):
            raise InputError(f"reserve must be True or a dict of sizes, got {self.reserve!r}")

    def largest(self, description: dict[str, Any]) -> list[int] | None:
        """As `reserve_all` of backend/c/planning.h takes them."""
        if self.reserve is False:
            return None
        asked, known = {} if self.reserve is True else self.reserve, size_names(description)
        if unknown := [name for name in asked if name not in (LONGEST, *known)]:
            raise InputError(f"reserve= names {unknown}, but the symbolic sizes are {known}")
        found = [int(asked.get(LONGEST, LONGEST_BY_DEFAULT))]
        for sizes in (method["sizes"] for method in description["methods"]):
            for size in sizes:
                n = asked.get(leading_name(sizes, size), size.get("typical", 0))
                found.append(int(max(size["low"], min(n, size["high"] or n))))
        return found


def leading_name(sizes: list[dict[str, Any]], size: dict[str, Any]) -> str:
    """The name of the size whose number a caller gives for this one."""
    return (size if size["follows"] is None else sizes[size["follows"]])["name"]


def size_names(description: dict[str, Any]) -> list[str]:
    lists = (method["sizes"] for method in description["methods"])
    return list(dict.fromkeys(leading_name(sizes, size) for sizes in lists for size in sizes))
