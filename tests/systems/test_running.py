"""One C program, on every system that can be run here, against eager's numbers."""

import shutil

import pytest
from machines import QEMU_ARM, needs, needs_zig, run, zig_cc
from two_models import PROGRAM, assert_right, export

STRICT = "-std=c99", "-Wall", "-Wextra", "-Werror", "-I."


@pytest.mark.parametrize(
    "linker",
    [
        pytest.param(("cc",), marks=needs("cc"), id="glibc"),
        pytest.param(("cc", "-static"), marks=needs("cc"), id="static-glibc"),
        pytest.param(("musl-gcc", "-static"), marks=needs("musl-gcc"), id="musl"),
    ],
)
def test_two_archives_link_into_one_program(tmp_path, linker):
    archives = export(tmp_path, ".a", static=True)
    run(tmp_path, *linker, *STRICT, PROGRAM, *archives, "-lm", "-lpthread", "-o", "main")
    assert_right(run(tmp_path, "./main"))


@needs("cc")
def test_archives_link_into_a_plug_in(tmp_path):
    archives = export(tmp_path, ".a", static=True)
    options = "-shared", "-fPIC", "-Dmain=start", "-Wl,--no-undefined,--fatal-warnings"
    run(tmp_path, "cc", *STRICT, *options, PROGRAM, *archives, "-lm", "-lpthread", "-o", "plug.so")
    (tmp_path / "host.c").write_text("int start(void); int main(void) { return start(); }")
    run(tmp_path, "cc", "host.c", "./plug.so", "-o", "main")
    assert_right(run(tmp_path, "./main"))


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.parametrize("system", ["linux", pytest.param("android", marks=needs_zig)])
def test_archives_for_arm(tmp_path, system):
    """Android's asks nothing of Bionic that glibc lacks, so its code can be run here too."""
    archives = export(tmp_path, ".a", system, "aarch64", static=True)
    run(tmp_path, "aarch64-linux-gnu-gcc", *STRICT, PROGRAM, *archives, "-lm", "-o", "main")
    assert_right(run(tmp_path, *QEMU_ARM, "./main"))


@needs_zig
@needs("wine")
@pytest.mark.parametrize("static", [False, True])
def test_windows(tmp_path, wine, static):
    export(tmp_path, ".lib" if static else ".dll", "windows", static=static)
    cc = zig_cc("x86_64-windows-gnu")
    run(tmp_path, *cc, *STRICT, PROGRAM, "net.lib", "smoother.lib", "-o", "main.exe")
    assert_right(run(tmp_path, *wine, "main.exe"))


@needs_zig
@needs("wine")
def test_a_dll_of_several_levels(tmp_path, wine):
    export(tmp_path, ".dll", "windows", ("x86-64", "x86-64-v3"))
    cc = zig_cc("x86_64-windows-gnu")
    run(tmp_path, *cc, *STRICT, PROGRAM, "net.lib", "smoother.lib", "-o", "main.exe")
    assert_right(run(tmp_path, *wine, "main.exe"))


PROJECT = """cmake_minimum_required(VERSION 3.13)
project(user C)
find_package(net CONFIG REQUIRED)
find_package(smoother CONFIG REQUIRED)
add_executable(main two_models.c)
target_link_libraries(main PRIVATE net::net smoother::smoother)
"""


def build_with_cmake(folder, models, *options):
    (folder / "CMakeLists.txt").write_text(PROJECT)
    shutil.copy(PROGRAM, folder)
    run(folder, "cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={models}", *options)
    run(folder, "cmake", "--build", "build")


@needs("cmake", "cc")
@pytest.mark.parametrize("static", [False, True])
def test_cmake_on_linux(tmp_path, static):
    (models := tmp_path / "our modèls").mkdir()
    export(models, ".a" if static else ".so", static=static)
    build_with_cmake(tmp_path, models)
    assert_right(run(tmp_path, "build/main"))
    moved = models.rename(tmp_path / "moved")  # The program holds no path of a library.
    assert_right(run(tmp_path, "env", f"LD_LIBRARY_PATH={moved}", "build/main"))


@needs_zig
@needs("cmake", "wine")
def test_cmake_for_windows(tmp_path, wine):
    (models := tmp_path / "our modèls").mkdir()
    dlls = export(models, ".dll", "windows")
    compiler = ";".join(zig_cc("x86_64-windows-gnu"))
    options = "-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={compiler}"
    build_with_cmake(tmp_path, models, *options)
    for name in dlls:
        shutil.copy(models / name, tmp_path / "build")
    assert_right(run(tmp_path, *wine, "build/main.exe"))
