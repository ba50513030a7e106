"""How many threads this process should use. codegen/c/process.h finds the same for C programs."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from .errors import InputError

THREAD_LIMIT = 256  # As in codegen/c/runtime.h.
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_IMPORTED_BY = os.getpid()


def check_threads(threads: int) -> int:
    if not isinstance(threads, int) or not 1 <= threads <= THREAD_LIMIT:
        raise InputError(f"threads must be an integer from 1 to {THREAD_LIMIT}, got {threads!r}")
    return threads


def default_threads(root: Path = Path("/")) -> int:
    """The least of the cores, `OMP_NUM_THREADS` and the CPU quotas of the process's cgroups."""
    asked = os.getenv("OMP_NUM_THREADS", "").partition(",")[0].strip()  # One for each nesting.
    limit = int(asked) if asked.isdecimal() else 0
    return min(len(cores()), limit or THREAD_LIMIT, THREAD_LIMIT, *_quotas(root))


def cores() -> set[int]:
    """Under `OMP_PROC_BIND`, loading OpenMP pins this thread, and only OpenMP knows of the rest."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    found = os.sched_getaffinity(0)
    with suppress(OSError):  # It is not loaded.
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        for place in range(openmp.omp_get_num_places()):
            numbers = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, numbers)
            found.update(numbers)
    return found


@contextmanager
def unpinned() -> Iterator[None]:
    """A process that is started within this inherits all the cores."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores())
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def is_forked() -> bool:
    """Whether this process is a copy of its parent. A hook would miss a fork before our import."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return os.getpid() != _IMPORTED_BY
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _quotas(root: Path) -> Iterator[int]:
    """In cores, rounded up. A cgroup is also bound by those above it, and a container may see its
    own at the top of the tree, whatever its path."""
    groups = []
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    for _, controllers, path in (line.split(":", 2) for line in groups):
        if not controllers:  # Version 2.
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (root / mount / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # No quota is "max", or -1.
                quota, period = (int(n) for f in files for n in (folder / f).read_text().split())
                if quota > 0:
                    yield -(-quota // period)
