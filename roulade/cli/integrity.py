"""`verify` of a library alone, which needs neither the compiler nor a machine that can run it."""

from argparse import Namespace

from roulade_runtime.library import checksums
from roulade_runtime.report import printable

from ..errors import InputError
from .models import is_model, refuse_compiling
from .outcome import Outcome


def verify(options: Namespace) -> Outcome:
    if options.library or is_model(options.file):
        from .verification import verify as compare  # It takes seconds to import.

        return compare(options)
    refuse_compiling(options.file, options)
    for name in "inputs", "size", "method", "rtol", "atol":
        if getattr(options, name) not in (None, []):
            raise InputError(f"--{name} is for comparing results: give the .onnx or .pt2 file too")
    found = checksums(options.file)
    text = f"{printable(str(options.file))} is intact: its code and weights match its checksum."
    return Outcome({"ok": True, "checksums": found}, text)
