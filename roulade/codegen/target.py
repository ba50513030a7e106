"""The machine that code is generated for."""

import platform as host
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm.target import codegen

from roulade_runtime.threads import check_threads, default_threads

from ..errors import InputError, UnsupportedError
from ..linker import SYSTEMS, Platform
from ..linker.platforms import WASM
from .devices import KINDS, cuda_architecture
from .features import TESTS, host_features

_PORTABLE = {
    "aarch64": {"kind": "llvm", "mtriple": "aarch64-linux-gnu"},
    **{
        level: {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": level}
        for level in ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4")
    },
}
_APPLE_SILICON = _PORTABLE["aarch64"] | {"mcpu": "apple-a14"}  # LLVM's name for the M1.


@dataclass(frozen=True)
class Target:
    spec: str  # A TVM target, as JSON.
    threads: int
    system: str = "linux"
    on_linux: "Target | None" = None  # For another system: the same CPU, to tune and check on.

    @cached_property
    def tvm(self) -> Any:
        return tvm.target.Target(self.spec)

    @cached_property
    def device(self) -> str | None:
        """The kind of GPU that the kernels run on, if they do: "cuda" or "opencl"."""
        return kind if (kind := str(self.tvm.kind.name)) in KINDS else None

    @cached_property
    def group_items(self) -> int:
        """The most work items in a GPU's work group. More would leave each too few registers."""
        return min(256, int(self.tvm.attrs["max_num_threads"]))

    @cached_property
    def shared_bytes(self) -> int:
        """Of a work group. CUDA gives no more than this without being asked at run time."""
        return min(48 << 10, int(self.tvm.attrs.get("max_shared_memory_per_block", 48 << 10)))

    @cached_property
    def triple(self) -> str:
        cpu = self.tvm.host or self.tvm if self.device else self.tvm
        return str(cpu.attrs.get("mtriple") or codegen.llvm_get_system_triple())

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def level(self) -> str:
        """The name of its CPU, which for one of a list of targets is that of an x86-64 level."""
        return str(self.tvm.attrs.get("mcpu", "generic"))

    @property
    def platform(self) -> Platform:
        return Platform(self.system, self.architecture)

    @property
    def for_schedules(self) -> "Target":
        """Whose records and defaults it takes. wasm32 has fewer registers than its twin."""
        return self if self.platform == WASM else self.on_linux or self

    @cached_property
    def features(self) -> frozenset[str]:
        """The instruction sets that the code may use, by LLVM's names."""
        return frozenset(() if self.device else map(str, codegen.llvm_get_cpu_features(self.tvm)))

    @property
    def feature_tests(self) -> dict[str, str]:
        """A C condition for each of those that some CPU of the architecture lacks."""
        tests = TESTS.get(self.architecture, {})
        return {name: c for name, c in tests.items() if name in self.features}

    @property
    def lacking(self) -> list[str]:
        """What this machine would need to run the code."""
        if self.architecture != host.machine():
            return [self.architecture]
        return [name for name in self.feature_tests if name not in host_features()]

    @cached_property
    def vector_bytes(self) -> int:
        """TVM's own answer is 64 for every x86 CPU."""
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        if self.platform == WASM:
            return 15  # What V8 leaves of x86's.
        return 16 if "sse2" in self.features and "avx512f" not in self.features else 32

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // max(4, np.dtype(dtype).itemsize)


def make_target(target: Any = "cpu", threads: int | None = None, system: str = "linux") -> Target:
    if not isinstance(system, str) or system not in SYSTEMS:
        raise InputError(f"system must be one of {list(SYSTEMS)}, got {system!r}")
    if isinstance(target, str) and target == WASM.architecture:
        return _for_wasm(threads, system)
    if system == "linux":
        return _for_linux(target, threads)
    if isinstance(target, str):
        target = SYSTEMS[system].cpu if target == "cpu" else target
        target = _APPLE_SILICON if (target, system) == ("aarch64", "macos") else target
    if (kind := target.get("kind") if isinstance(target, dict) else target) == "cuda":
        target = "opencl"  # To be refused alike, without a search for its device.
    twin = _for_linux(target, threads)
    if twin.device:
        raise UnsupportedError(
            f"a library for {kind} is built only for Linux, not for system={system!r}"
        )
    if (system, twin.architecture) == ("ios", "x86_64"):
        raise UnsupportedError(f"iOS runs only on aarch64, but the target is {target!r}")
    platform = Platform(system, twin.architecture)
    spec = dict(twin.tvm.export()) | {"mtriple": platform.llvm_triple}
    if platform.reserves_x18:
        spec["mattr"] = [*spec.get("mattr", ()), "+reserve-x18"]
    return Target(str(tvm.target.Target(spec)), twin.threads, system, twin)


def _for_wasm(threads: int | None, system: str) -> Target:
    """It has one thread. Its twin has vectors as wide, and no fused multiply-add either."""
    if system != "linux":
        raise InputError(f'target="wasm32" runs on every system: leave out system={system!r}')
    if threads is not None:
        check_threads(threads)
    spec = {"kind": "llvm", "mtriple": WASM.llvm_triple, "mattr": ["+simd128"], "vector-width": 128}
    return Target(str(tvm.target.Target(spec)), 1, WASM.system, _for_linux("x86-64-v2", 1))


def _for_linux(target: Any, threads: int | None) -> Target:
    threads = default_threads() if threads is None else check_threads(threads)
    spec = target
    if isinstance(target, str):
        spec = _host() if target == "cpu" else _PORTABLE.get(target, target)
    if spec == "cuda" or (isinstance(spec, dict) and spec.get("kind") == "cuda"):
        spec = {"kind": "cuda"} if spec == "cuda" else spec
        spec = spec if "arch" in spec else spec | {"arch": cuda_architecture()}
    try:
        parsed = tvm.target.Target(spec)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"target must be one of {['cpu', *KINDS, *_PORTABLE, 'wasm32']}, or a TVM target "
            f"such as {{'kind': 'llvm', 'mcpu': 'znver3'}}, got {target!r}"
        ) from error
    if parsed.kind.name not in ("llvm", *KINDS):
        raise UnsupportedError(
            f"the target {target!r} is not supported: only CPUs, CUDA and OpenCL are"
        )
    machine = Target(str(parsed), 1 if parsed.kind.name in KINDS else threads)
    _check_cpu(machine)
    return machine


def _host() -> dict[str, Any]:
    spec = {"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()}
    named = Target(str(tvm.target.Target(spec)), 1)
    masked = named.lacking if named.architecture in TESTS else []
    return spec | {"mattr": [f"-{name}" for name in masked]} if masked else spec


def _check_cpu(target: Target) -> None:
    """LLVM would only log a name that it does not know, and generate the slowest code."""
    if target.architecture not in TESTS or not target.triple.endswith(("-linux-gnu", "-linux")):
        raise UnsupportedError(
            f"the target {target.triple!r} is not supported: only "
            f"{' and '.join(f'{name}-linux-gnu' for name in TESTS)} are, and system= "
            "chooses another system"
        )
    plain = tvm.target.Target({"kind": "llvm", "mtriple": target.triple})
    cpu = target.level
    if cpu not in (known := sorted(map(str, codegen.llvm_get_cpu_archlist(plain)))):
        raise InputError(
            f"the target's mcpu, {cpu!r}, is no {target.architecture} CPU: "
            f"expected one of {', '.join(known)}"
        )
    for change in map(str, target.tvm.attrs.get("mattr", ())):
        if change[:1] != "-" and (change[:1] != "+" or change[1:] not in target.features):
            raise InputError(
                f"the target's mattr has {change!r}: expected + or -, and then LLVM's name for "
                f"a feature of {target.architecture}"
            )
