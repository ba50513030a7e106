"""Our C on every system: what it assumes of them, what it brings along, and the stack it needs."""

import ctypes
import os
import re

import numpy as np
import pytest
import torch
from large_tiles import WEIGHTS, LargeTiles
from machines import PRELUDE, needs, needs_zig, run, zig_cc

import roulade
from roulade.linker.linking import SOURCES
from roulade.linker.tools import Compiler


class Busy(torch.nn.Module):
    """A loop, state that grows, an update in place, a fault, and a size from data."""

    def __init__(self):
        super().__init__()
        self.gru, self.ring, self.seen = torch.nn.GRU(8, 8), torch.zeros(4, 8), torch.zeros(0, 8)

    def forward(self, x):
        self.seen = torch.cat([self.seen, y := self.gru(x)[0]])
        self.ring[y[-1].argmax()[None]] = y[:1]
        return self.ring.sum(0), self.seen[self.seen > 0]


@needs_zig
@needs("cc")
@pytest.mark.parametrize(
    "options",
    [
        {"system": "linux"},
        {"system": "windows", "target": ["x86-64-v2", "x86-64-v3"]},
        {"system": "windows", "target": "aarch64"},
        {"system": "macos"},
        {"system": "android"},
        {"system": "ios", "target": "aarch64"},
        {"target": "wasm32"},
    ],
    ids=str,
)
def test_it_compiles_with_no_warning(tmp_path, monkeypatch, options):
    plain = Compiler.run
    monkeypatch.setattr(Compiler, "run", lambda *words: plain(*words, "-Wall", "-Werror"))
    options = options | {"dynamic_shapes": ({0: torch.export.Dim("T")},), "check": False}
    model = roulade.compile(Busy().eval(), (torch.ones(5, 8),), **options)
    model.export(tmp_path / "net", static="system" in options)


@needs_zig
@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
@pytest.mark.parametrize("system", ["linux-gnu", "linux-musl", "macos"])
def test_our_declarations_agree_with_the_systems_headers(tmp_path, architecture, system):
    lines = (SOURCES / "posix.h").read_text().splitlines()
    types = "\n".join(x for x in lines if x.startswith(("typedef", "enum", "#if", "#e")))
    facts = [
        "sizeof(posix_mutex) >= sizeof(pthread_mutex_t)",
        "sizeof(posix_condition) >= sizeof(pthread_cond_t)",
        "_Alignof(posix_mutex) >= _Alignof(max_align_t)",
        "sizeof(posix_thread) == sizeof(pthread_t) && sizeof(posix_key) == sizeof(pthread_key_t)",
        "sizeof(posix_time) == sizeof(struct timespec)",
        "offsetof(posix_time, nanoseconds) == offsetof(struct timespec, tv_nsec)",
        "(int)POSIX_MONOTONIC == (int)CLOCK_MONOTONIC",
    ]
    if system != "macos":
        facts += (
            "POSIX_CLOSE_ON_EXEC == (O_RDONLY | O_CLOEXEC)",
            "POSIX_HUGE_PAGES == MADV_HUGEPAGE",
        )
    headers = (f"#include <{x}.h>" for x in ("fcntl", "pthread", "stddef", "sys/mman", "time"))
    checks = (f'_Static_assert({fact}, "");' for fact in facts)
    (tmp_path / "facts.c").write_text("\n".join([*headers, types, *checks]))
    run(tmp_path, *zig_cc(f"{architecture}-{system}"), "-c", "facts.c", "-o", "facts.o")


def hard_doubles():
    """Every float16, the ties between them and their neighbours, and ties between integers."""
    halves = np.arange(1 << 16).astype("uint16").view("float16")
    with np.errstate(all="ignore"):
        exact = halves.astype("float64")
        ties = np.append((exact[1:] + exact[:-1]) / 2, [65520, 2.0**51 + 0.5, 2.0**52 + 1, 1e300])
        doubles = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9)])
        return halves, doubles, doubles.astype("float32")


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[expected == expected].all()


@needs("cc")
def test_float16_as_macos_passes_it(tmp_path):
    options = "-D__APPLE__", "-include", "stdint.h", "-O2", "-shared", "-fPIC", "-x", "c"
    run(tmp_path, "cc", *options, SOURCES / "builtins.h", "-o", "apple.so")
    apple, (halves, doubles, _) = ctypes.CDLL(tmp_path / "apple.so"), hard_doubles()
    widen = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_uint16)(("__extendhfsf2", apple))
    narrow = ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_double)(("__truncdfhf2", apple))
    assert_same(np.array(list(map(widen, halves.view("uint16").tolist()))), halves)
    with np.errstate(all="ignore"):
        expected = doubles.astype("float16")
    assert_same(np.array(list(map(narrow, doubles.tolist())), "uint16").view("float16"), expected)


@needs_zig
@needs("llvm-objdump")
@pytest.mark.parametrize("target", ["x86-64-v2", ["x86-64", "x86-64-v2"]], ids=str)
def test_an_intel_mac_gets_those_conversions(tmp_path, target):
    """TVM's would read a vector register, where the kernel has passed %edi."""
    model = roulade.compile(torch.square, (torch.ones(3).half(),), system="macos", target=target)
    model.export(tmp_path / "net.dylib")
    code = run(tmp_path, "llvm-objdump", "-d", "--no-show-raw-insn", "net.dylib")
    (address,) = set(re.findall(r"callq\s+0x(\w+) <___extendhfsf2", code))
    body = code[code.index(f" {address}:") :].partition("\n\n")[0]
    assert re.search("%e?di", body) and "pextrw" not in body


def on_a_small_stack(folder, cc, inputs, like, library, launcher=(), **variables):
    """Makes one call from a thread with the stack that the manual asks for."""
    arrays = [*inputs, *map(np.zeros_like, like)]
    (folder / "tensors").write_bytes(b"".join(x.tobytes() for x in arrays))
    (folder / "main.c").write_text(f"""{PRELUDE}#include "net.h"
    static void *t[{len(arrays)}];
    static void *call(void *unused) {{
      net_t *net = net_create_with(&(net_options_t){{.threads = 2}});
      CHECK(!net_run(net{"".join(f", t[{k}]" for k in range(len(arrays)))}));
      return net_destroy(net), unused;
    }}
    #ifdef _WIN32
    #include <windows.h>
    static void in_thread(void) {{
      DWORD flags = STACK_SIZE_PARAM_IS_A_RESERVATION;
      WaitForSingleObject(CreateThread(NULL, 64 << 10, (void *)call, NULL, flags, NULL), INFINITE);
    }}
    #else
    #include <pthread.h>
    static void in_thread(void) {{
      pthread_t thread;
      pthread_attr_t small;
      pthread_attr_init(&small), pthread_attr_setguardsize(&small, 8 << 20);
      CHECK(!pthread_attr_setstacksize(&small, 64 << 10));
      CHECK(!pthread_create(&thread, &small, call, NULL) && !pthread_join(thread, NULL));
    }}
    #endif
    int main(void) {{
      size_t bytes[] = {{{", ".join(str(x.nbytes) for x in arrays)}}};
      FILE *file = fopen("tensors", "rb+");
      for (int k = 0; k < {len(arrays)}; k++)
        CHECK(fread(t[k] = malloc(bytes[k]), bytes[k], 1, file));
      in_thread(), rewind(file);
      for (int k = 0; k < {len(arrays)}; k++) fwrite(t[k], bytes[k], 1, file);
      return fclose(file);
    }}""")
    run(folder, *cc, "-O1", "main.c", library, "-lm", "-o", "main.exe")
    run(folder, *launcher, "./main.exe", env=os.environ | variables)
    with (folder / "tensors").open("rb") as file:
        read = [np.frombuffer(file.read(x.nbytes), x.dtype).reshape(x.shape) for x in arrays]
    return read[len(inputs) :]


def toolchain(system, request):
    """For a static library. musl's has no float16 and no `roundeven`."""
    if system == "linux":
        return ("musl-gcc", "-static"), ()
    return zig_cc("x86_64-windows-gnu"), request.getfixturevalue("wine")


@needs_zig
@needs("musl-gcc", "wine")
@pytest.mark.parametrize("system", ["linux", "windows"])
def test_what_the_oldest_x86_has_no_instruction_for(tmp_path, request, system):
    def convert(halves, doubles, floats):
        return halves.float(), doubles.half(), floats.half(), doubles.round(), floats.round()

    inputs = halves, doubles, floats = hard_doubles()
    options = {"system": system, "target": "x86-64", "check": False}
    model = roulade.compile(convert, tuple(map(torch.from_numpy, inputs)), **options)
    model.export(tmp_path / "net.a", static=True)
    with np.errstate(all="ignore"):
        narrow = doubles.astype("float16"), floats.astype("float16")
        expected = halves.astype("float32"), *narrow, np.rint(doubles), np.rint(floats)
    cc, launcher = toolchain(system, request)
    found = on_a_small_stack(tmp_path, cc, inputs, expected, "net.a", launcher)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@needs_zig
@needs("cc", "musl-gcc", "wine")
@pytest.mark.parametrize("system", ["linux", "windows"])
def test_large_tiles_need_little_stack(tmp_path, request, system):
    torch.manual_seed(0)
    original, x = LargeTiles().requires_grad_(False), torch.randn(1 << 16)
    model = roulade.compile(original, (x,), weights=WEIGHTS, threads=2, system=system, check=False)
    assert model.report.groups[0].teams == 2  # Strands.
    expected, (cc, launcher) = [y.numpy() for y in original(x)], toolchain(system, request)
    model.export(tmp_path / "net.a", static=True)
    runs = [on_a_small_stack(tmp_path, cc, [x.numpy()], expected, "net.a", launcher)]
    if system == "linux":
        model.export(tmp_path / "net.so")
        arguments = tmp_path, ["cc"], [x.numpy()], expected, "./net.so"
        runs.append(on_a_small_stack(*arguments, OMP_STACKSIZE="64K"))
    for found in runs:
        for k, (y, wanted) in enumerate(zip(found, expected, strict=True)):
            np.testing.assert_allclose(y, wanted, atol={2: 0.02, 3: 0.3}.get(k, 1e-4))
