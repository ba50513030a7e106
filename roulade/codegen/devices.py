"""Turns a GPU's kernels into an image for its driver, and into C functions that launch them.

Those functions take what a CPU's kernels do, so the code that calls them is the same.
"""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import RouladeError
from .printing import Printer

KINDS = ("cuda", "opencl")
# The operands, results and sizes of a kernel. Every device takes 4,096 bytes of parameters under
# CUDA and 1,024 under OpenCL, and the trip, the call site and the flag of faults are three.
MOST_PARAMETERS = {"cuda": 4096 // 8 - 3, "opencl": 1024 // 8 - 3}

_CAPABILITY = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.


def write_launches(folder: Path, kernels: Sequence[Any], kind: str, arch: str | None) -> str:
    """Writes `kernels.image`, and a C file that holds it. Returns that file's name."""
    printers = [Printer(kernel) for kernel in kernels]
    text = (Path(__file__).parent / "c" / "dialects.h").read_text()
    text += "".join(f"\n{printer.kernel()}" for printer in printers)
    (folder / ("kernels.cu" if kind == "cuda" else "kernels.image")).write_text(text)
    if kind == "cuda":
        # The image has machine code for `arch`, and PTX, which the driver compiles for later ones.
        options = "--fatbin", f"-arch={arch}", "--fmad=false", "-w"
        command = [nvcc(), *options, "kernels.cu", "-o", "kernels.image"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RouladeError(f"nvcc failed:\n{(done.stdout + done.stderr)[-2000:]}")
    names = "".join(f'"on_{printer.name}", ' for printer in printers)
    parts = [
        f'#define DRIVER "{kind}_driver.h"',
        f"#define KERNELS {len(printers)}",
        f"static const char *const kernel_names[] = {{{names}0}};",
        '#include "device.c"',
        "typedef int64_t i64;",
        "typedef _Bool bool;",
        *(_launcher(number, printer) for number, printer in enumerate(printers)),
    ]
    (folder / "launches.c").write_text("\n".join(parts))
    return "launches.c"


def _launcher(number: int, printer: Printer) -> str:
    pointers, sizes = ([*map(printer.var, some)] for some in (printer.pointers, printer.sizes))
    parameters = [*(f"char *{name}" for name in pointers), *(f"i64 {name}" for name in sizes)]
    arguments = [*(f"(intptr_t){name}" for name in pointers), "0", *sizes, "0"]
    counts = f"{printer.items}, {printer.fallible:d}, {len(pointers) + 1}, {len(arguments)}"
    body = "\n  ".join(printer.lines(printer.function.attrs["launch"]))
    return f"""int {printer.name}({", ".join(parameters)}) {{
#define launch(groups) enqueue({number}, groups, {counts}, (i64[]){{{", ".join(arguments)}}})
  {body}
#undef launch
  return 0;
}}
"""


def nvcc() -> str:
    """CUDA's compiler: the one on the PATH, or else the toolkit's."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if found := shutil.which("nvcc") or shutil.which("nvcc", path=toolkit):
        return found
    raise RouladeError(
        f"building for CUDA needs nvcc, which is neither on the PATH nor in {toolkit}: "
        "install the CUDA toolkit, or set CUDA_HOME"
    )


@cache
def cuda_architecture() -> str:
    """That of this machine's first GPU."""
    device, major, minor = (ctypes.c_int() for _ in range(3))
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        code = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)
        for number, attribute in zip((major, minor), _CAPABILITY, strict=True):
            code = code or driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
        if not code:
            return f"sm_{major.value}{minor.value}"
        cause = f"the driver gives error {code}"
    except OSError as error:
        cause = str(error)
    raise RouladeError(
        f"no CUDA device was found ({cause}). To build for another machine, name its "
        "architecture: target={'kind': 'cuda', 'arch': 'sm_90'}"
    )
