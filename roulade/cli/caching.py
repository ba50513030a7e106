"""`cache`."""

from argparse import Namespace

from roulade_runtime.report import printable

from ..cache import cache_root, clear_builds, list_builds
from ..errors import InputError
from .outcome import Outcome


def cache(options: Namespace) -> Outcome:
    root, clearing = cache_root(options.cache_dir), options.action == "clear"
    if options.records and not clearing:
        raise InputError("--records goes with `roulade cache clear`")
    builds = (clear_builds if clearing else list_builds)(options.cache_dir)
    records = {path: path.stat().st_size for path in root.glob("records/*/*.jsonl")}
    for path in records if options.records else ():
        path.unlink(missing_ok=True)
    kinds = {
        "builds": ([build.nbytes for build in builds], clearing),
        "records": (list(records.values()), options.records),
    }
    facts = {
        kind: {"files": len(sizes), "bytes": sum(sizes), "removed": removed}
        for kind, (sizes, removed) in kinds.items()
    }
    lines = (
        f"{kind.capitalize()}: {len(sizes):,} file(s), {sum(sizes) / 1e6:,.1f} MB"
        + (", removed" if removed else ", kept" * clearing)
        for kind, (sizes, removed) in kinds.items()
    )
    text = "\n".join([f"Folder: {printable(str(root))}", *lines])
    return Outcome({"folder": str(root), **facts}, text)
