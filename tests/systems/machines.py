"""Builds C programs for other systems, and runs them: Windows under wine, AArch64 under QEMU."""

import os
import sys
from importlib.util import find_spec

import pytest
from deployment.c_programs import PRELUDE as PRELUDE
from deployment.c_programs import needs as needs
from deployment.c_programs import run as run

ZIG = sys.executable, "-m", "ziglang"
QEMU_ARM = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"

needs_zig = pytest.mark.skipif(
    not find_spec("ziglang") and not os.getenv("ROULADE_TEST_ALL"), reason="needs the extra `cross`"
)


def zig_cc(triple):
    """With the options of an export, since zig builds its C library anew for others."""
    return *ZIG, "cc", "-target", triple, "-O2", "-s"
