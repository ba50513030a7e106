"""The optional instruction sets that LLVM may pick by itself, and how a CPU tells that it has them.

The names are LLVM's. c/cpu.h defines the tests.
"""

import re
from functools import cache
from pathlib import Path


def _tests(test: str, bits: dict[str, int]) -> dict[str, str]:
    return {name: test.format(bit) for name, bit in bits.items()}


# For each architecture, a C condition for each feature. The best known come first.
TESTS = {
    "x86_64": {
        "avx512f": "saves(0xe6) && cpuid(7, 0, EBX, 16)",
        "avx2": "cpuid(7, 0, EBX, 5)",
        "avx": "saves(0x6) && cpuid(1, 0, ECX, 28)",
        **_tests("cpuid(1, 0, ECX, {})", {"sse4.2": 20, "sse4.1": 19, "ssse3": 9, "sse3": 0}),
        **_tests("cpuid(1, 0, ECX, {})", {"fma": 12, "movbe": 22, "popcnt": 23, "f16c": 29}),
        **_tests("cpuid(7, 0, EBX, {})", {"bmi": 3, "bmi2": 8, "avx512dq": 17, "avx512ifma": 21}),
        **_tests("cpuid(7, 0, EBX, {})", {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31}),
        **_tests("cpuid(7, 0, ECX, {})", {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11}),
        **_tests("cpuid(7, 0, ECX, {})", {"gfni": 8, "avx512bitalg": 12, "avx512vpopcntdq": 14}),
        **_tests("cpuid(7, 0, EDX, {})", {"avx512fp16": 23}),
        **_tests("cpuid(7, 1, EAX, {})", {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23}),
        **_tests("cpuid(7, 1, EDX, {})", {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10}),
        "egpr": "saves(1 << 19) && cpuid(7, 1, EDX, 21)",
        **_tests("cpuid(0x80000001, 0, ECX, {})", {"lzcnt": 5, "sse4a": 6, "xop": 11}),
        **_tests("cpuid(0x80000001, 0, ECX, {})", {"fma4": 16, "tbm": 21}),
    },
    "aarch64": {
        **_tests("hwcap(AT_HWCAP, {})", {"sve": 22, "fullfp16": 10, "dotprod": 20, "lse": 8}),
        **_tests("hwcap(AT_HWCAP, {})", {"rdm": 12, "complxnum": 14, "rcpc": 15, "sha3": 17}),
        **_tests("hwcap(AT_HWCAP, {})", {"fp16fml": 23}),
        **_tests("hwcap(AT_HWCAP2, {})", {"sve2": 1, "fptoint": 8, "i8mm": 13, "bf16": 14}),
        **_tests("hwcap(AT_HWCAP2, {})", {"cssc": 34, "sve2p1": 36, "mops": 43}),
    },
}

# Where Linux has another name, apart from its underscores.
_BY_LINUX_NAME = {
    **{"pni": "sse3", "sse41": "sse4.1", "sse42": "sse4.2", "bmi1": "bmi", "abm": "lzcnt"},
    **{"asimdhp": "fullfp16", "asimddp": "dotprod", "asimdrdm": "rdm", "asimdfhm": "fp16fml"},
    **{"atomics": "lse", "fcma": "complxnum", "lrcpc": "rcpc", "frint": "fptoint"},
}


@cache
def host_features() -> frozenset[str]:
    """A virtual machine may have fewer than its CPU's name promises."""
    cpuinfo = Path("/proc/cpuinfo").read_text(errors="replace")
    lines = re.findall(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.M)
    names = " ".join(lines[:1]).replace("_", "").split()
    return frozenset(_BY_LINUX_NAME.get(name, name) for name in names)
