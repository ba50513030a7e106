"""Where an export goes, and the names that follow from that."""

import re
from pathlib import Path
from typing import NamedTuple

from .elf import NAME_LIMIT

MARK = "written by Roulade"  # A text file without it is the user's own.

# What a program needs besides the C library, to link with a static one.
_SYSTEM_LIBRARIES = {"linux": ("m", "pthread"), "android": ("m",)}

# The names for which the C library already has NAME_t or NAME_create, or which C reserves.
_TAKEN = re.compile(
    r"[\d_].*|u?int(_least|_fast)?(\d+|ptr|max)|b?float(16|32|64)?|(u_int|char)\d+|s?size|ptrdiff"
    r"|w(char|int|ctype|ctrans)|l{0,2}div|(fs)?blk(cnt|size)|[gpu]?id|l?off(64)?|ino(64)?|fpos(64)?"
    r"|[cd]addr|s?useconds|(u_)?quad|(cpu_|sig)set|pthread(_[a-z]+)?|clock(id)?|timer?|timerfd|dev"
    r"|double|key|mode|nlink|locale|mbstate|max_align|nullptr|register|error|regex|glob|sem|stack"
    r"|speed|cc|epoll|memfd|thrd|mtx|cnd|tss|[um]context|siginfo|socklen|fenv|iconv|rlim|svc|clnt"
)


class Destination(NamedTuple):
    path: Path
    system: str = "linux"
    is_static: bool = False

    @property
    def name(self) -> str:
        """NAME, as in NAME_run: the file's own, as far as C allows."""
        name = identifier(self._stem)
        return (f"model_{name}" if _TAKEN.fullmatch(name) else name)[:NAME_LIMIT]

    @property
    def header(self) -> Path:
        return self.path.with_name(f"{self._stem}.h")

    @property
    def cmake_package(self) -> Path:
        return self.path.with_name(f"{self.name}Config.cmake")

    @property
    def import_library(self) -> Path:
        """Of a DLL, even of one that is itself called NAME.lib."""
        is_taken = self.path.suffix.lower() == ".lib"
        return self.path.with_name(f"{self.path.name if is_taken else self._stem}.lib")

    @property
    def system_libraries(self) -> tuple[str, ...]:
        return _SYSTEM_LIBRARIES.get(self.system, ())

    @property
    def _stem(self) -> str:
        suffix = r"so(\.\d+)*"
        if self.is_static or self.system != "linux":
            suffix = rf"({suffix}|(?i:dll|dylib|a|lib))"
        return re.sub(rf"(?<=.)\.{suffix}$", "", self.path.name)


def identifier(name: str) -> str:
    ascii_only = re.sub(r"[^\0-\x7f]", lambda found: f"u{ord(found[0]):04x}", name)
    return re.sub(r"\W", "_", ascii_only)
