"""The systems that a library can be built for, and what each tool calls them."""

from typing import NamedTuple


class System(NamedTuple):
    title: str
    llvm: str  # The triple, after its architecture. It names the oldest version that is served.
    zig: str
    cpu: str | None  # What target="cpu" means, if not this machine's.
    has_shared: bool = True  # Without its SDK, there is nothing to link a shared library against.


SYSTEMS = {
    "linux": System("Linux", "linux-gnu", "linux-gnu.2.17", None),
    "windows": System("Windows", "w64-windows-gnu", "windows-gnu", "x86-64-v3"),
    "macos": System("macOS", "apple-macosx11.0", "macos.11.0", "aarch64"),
    "android": System("Android", "unknown-linux-android21", "linux-android.21", "aarch64", False),
    "ios": System("iOS", "apple-ios13.0", "ios.13.0", "aarch64", False),
}


# The system of target="wasm32". It takes WASI's C library, but none of its system calls.
_WEB = System("WebAssembly", "unknown-wasi", "wasi", None)


class Platform(NamedTuple):
    system: str
    architecture: str

    @property
    def facts(self) -> System:
        return _WEB if self == WASM else SYSTEMS[self.system]

    @property
    def llvm_triple(self) -> str:
        return f"{self.architecture}-{self.facts.llvm}"

    @property
    def reserves_x18(self) -> bool:
        """Android keeps its shadow call stack there, but neither TVM nor zig tells LLVM so."""
        return self == ("android", "aarch64")

    @property
    def zig_triple(self) -> str:
        return f"{self.architecture}-{self.facts.zig}"


WASM = Platform("web", "wasm32")
