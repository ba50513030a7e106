"""Systems that cannot be run here: each file's format, and the symbols that it has and needs."""

import pickle
import re

import pytest
from machines import needs, needs_zig, run, zig_cc
from two_models import PROGRAM, compiled, export

from roulade_runtime.library import FUNCTIONS, checksums

pytestmark = [needs_zig, needs("llvm-nm", "llvm-readobj", "llvm-objdump")]

VERBS = "create create_with clone error reset destroy seed get_state set_state save restore run"
OWN_VERBS = {"net": "noise mixed", "smoother": "flush"}
FOR_PYTHON = {f"roulade_{name}" for name in FUNCTIONS}

# All that a library may need. The oldest version of each system that is served has them all.
C = "atoi calloc free getenv malloc memcpy memmove memset realloc strcmp strlen erf fmodf log sin"
POSIX = f"""{C} clock_gettime getpid posix_memalign sched_yield pthread_create pthread_join
pthread_key_create pthread_key_delete pthread_getspecific pthread_setspecific pthread_cond_init
pthread_cond_destroy pthread_cond_signal pthread_cond_wait pthread_mutex_init pthread_mutex_destroy
pthread_mutex_lock pthread_mutex_unlock"""
APPLE = f"{POSIX} bzero __bzero sysctlbyname __cxa_atexit __dso_handle dyld_stub_binder"
APPLE += " __extendhfsf2 __truncsfhf2"  # Our definitions are weak, so libSystem's are taken.
NEEDED = {"android": f"{POSIX} sched_getaffinity", "macos": APPLE, "ios": APPLE}


def interface(name):
    return {f"{name}_{verb}" for verb in f"{VERBS} {OWN_VERBS[name]}".split()}


def symbols(folder, file, system, *options):
    names = run(folder, "llvm-nm", "--extern-only", "--just-symbol-name", *options, file).split()
    prefix = "_" if system in ("macos", "ios") else ""
    return {name.removeprefix(prefix) for name in names if not name.endswith(":")}


def load_commands(folder, file):
    return " ".join(run(folder, "llvm-objdump", "--macho", "--private-headers", file).split())


@pytest.mark.parametrize(
    ("system", "target", "kind"),
    [
        ("android", "aarch64", "elf64-littleaarch64"),
        ("ios", "cpu", "Mach-O arm64"),
        ("macos", "cpu", "Mach-O arm64"),
    ],
)
def test_an_archive(tmp_path, system, target, kind):
    files = export(tmp_path, ".a", system, target, static=system == "macos")
    for name, file in zip(OWN_VERBS, files, strict=True):
        formats = re.findall(r"Format: (.*)", run(tmp_path, "llvm-readobj", file))
        assert formats == [kind] * 3 and checksums(tmp_path / file)
        defined = symbols(tmp_path, file, system, "--defined-only")
        assert {x for x in defined if not x.startswith(f"{name}__")} == interface(name)
        needed = symbols(tmp_path, file, system, "--undefined-only") - defined
        assert needed - set(NEEDED[system].split()) == set()
        # These systems keep that register for themselves.
        assert not re.search(r"\b[xw]18\b", run(tmp_path, "llvm-objdump", "-d", file))
        if system != "android":
            versions = re.findall(
                r"platform (\w+) sdk \S+ minos (\S+)", load_commands(tmp_path, file)
            )
            assert versions == [(system, {"ios": "13.0", "macos": "11.0"}[system])] * 3
    if system == "macos":
        run(tmp_path, *zig_cc("aarch64-macos"), "-I.", PROGRAM, *files, "-o", "main")


@pytest.mark.parametrize(("target", "cpu"), [("cpu", "aarch64"), ("x86-64-v3", "x86_64")])
def test_a_dylib(tmp_path, target, cpu):
    files = export(tmp_path, ".dylib", "macos", target)
    for name, file in zip(OWN_VERBS, files, strict=True):
        assert f"Arch: {cpu}" in run(tmp_path, "llvm-readobj", file) and checksums(tmp_path / file)
        commands = load_commands(tmp_path, file)
        assert re.search(r" DYLIB .* platform macos sdk \S+ minos 11.0 ", commands)
        named = re.findall(r"_DYLIB cmdsize \d+ name (\S+)", commands)
        assert named == [f"@rpath/{file}", "/usr/lib/libSystem.B.dylib"]
        assert cpu == "x86_64" or "LC_CODE_SIGNATURE" in commands
        trie = run(tmp_path, "llvm-objdump", "--macho", "--exports-trie", file)
        exported = set(re.findall(r"0x\w+ +_(\w+)", trie)) - {"_mh_dylib_header", "__dso_handle"}
        assert exported == interface(name) | FOR_PYTHON
        assert symbols(tmp_path, file, "macos", "--undefined-only") - set(APPLE.split()) == set()
    run(tmp_path, *zig_cc(f"{cpu}-macos"), "-I.", PROGRAM, *files, "-o", "main")


@pytest.mark.parametrize("static", [False, True])
def test_a_universal_file(tmp_path, static):
    _, model = compiled("macos", ("x86-64-v3", "aarch64"))
    pickle.loads(pickle.dumps(model)).export(tmp_path / "smoother.so", static=static)
    listing = run(tmp_path, "llvm-objdump", "--macho", "--universal-headers", "smoother.so")
    assert re.findall(r"^architecture (\w+)", listing, re.M) == ["arm64", "x86_64"]
    assert len(checksums(tmp_path / "smoother.so")) == 2
    for cpu in "arm64", "x86_64":
        defined = symbols(tmp_path, "smoother.so", "macos", "--defined-only", f"--arch={cpu}")
        assert defined >= interface("smoother")


@pytest.mark.parametrize(("target", "cpu"), [("cpu", "x86_64"), ("aarch64", "aarch64")])
def test_a_dll(tmp_path, target, cpu):
    files = export(tmp_path, ".dll", "windows", target)
    for name, file in zip(OWN_VERBS, files, strict=True):
        exports = run(tmp_path, "llvm-readobj", "--coff-exports", file)
        assert f"Arch: {cpu}" in exports and checksums(tmp_path / file)
        assert set(re.findall(r"Name: (\w+)", exports)) == interface(name) | FOR_PYTHON
        assert f"DLL name: {file}" in run(tmp_path, "llvm-objdump", "-p", file)
        imports = re.findall(r"Name: (.*)", run(tmp_path, "llvm-readobj", "--coff-imports", file))
        # Windows 10 has the universal C runtime.
        assert [x for x in imports if not x.startswith("api-ms-win-crt-")] == ["KERNEL32.dll"]
    run(
        tmp_path,
        *zig_cc(f"{cpu}-windows-gnu"),
        "-I.",
        PROGRAM,
        "net.lib",
        "smoother.lib",
        "-omain.exe",
    )
