"""How many threads a call uses, how they work together, and what a fork does to them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from c_programs import build, run

import roulade
from roulade.codegen import make_target
from roulade.codegen.linking import SOURCES
from roulade_runtime import threads

HERE = Path(__file__).parent
two_cores = pytest.mark.skipif(threads.default_threads() < 2, reason="needs two cores")
COUNT = "print(len(os.listdir('/proc/self/task')))"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has net.so, which doubles 2^18 floats on two threads."""
    folder = tmp_path_factory.mktemp("threads")
    roulade.compile(lambda x: x * 2, (torch.ones(1 << 18),), threads=2).export(folder / "net.so")
    return folder


def python(folder, script, **variables):
    start = "import os, numpy as np\nx = np.ones(1 << 18, 'f')\n"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | variables
    return run(folder, sys.executable, "-c", start + script, env=environment).split()


@two_cores
@pytest.mark.parametrize(
    ("variables", "asked", "used"),
    [
        ({"OMP_PROC_BIND": "true"}, None, 2),
        ({"OMP_NUM_THREADS": "1"}, None, 1),
        ({"OMP_NUM_THREADS": "1"}, 2, 2),
        ({}, 1, 1),
    ],
)
def test_a_loaded_model_follows_the_environment_unless_told(folder, variables, asked, used):
    script = f"import roulade\nroulade.load('net.so', threads={asked})(x)\n{COUNT}"
    assert python(folder, script, **variables) == [str(used)]


@two_cores
@pytest.mark.parametrize(("value", "expected"), [("1", 1), (" 1,4", 1), ("0", None), ("x", None)])
def test_compiling_follows_the_environment(monkeypatch, value, expected):
    usual = make_target().threads
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert (make_target().threads, make_target(threads=3).threads) == (expected or usual, 3)


@two_cores
def test_a_pinned_thread_finds_all_cores_and_hands_them_on(folder):
    script = """import ctypes
from roulade_runtime.threads import default_threads, unpinned
before = default_threads(), len(os.sched_getaffinity(0))
ctypes.CDLL("libgomp.so.1")
with unpinned():
    print((default_threads(), len(os.sched_getaffinity(0))) == before)
print(default_threads() == before[0], len(os.sched_getaffinity(0)))"""
    assert python(folder, script, OMP_PROC_BIND="true") == ["True", "True", "1"]


def test_a_wrong_count_is_refused(folder):
    for count in 0, 257, 1.5, "2":
        with pytest.raises(roulade.InputError, match="threads must be an integer from 1 to 256"):
            roulade.load(folder / "net.so", threads=count)


def version_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": "100000"}


QUOTAS = [  # /proc/self/cgroup, the files under /sys/fs/cgroup, and the threads on 64 cores.
    ("0::/", {"cpu.max": "max 100000"}, 64),
    ("0::/", {"cpu.max": "250000 100000"}, 3),
    ("0::/", {"cpu.max": "9000000 100000"}, 64),
    ("0::/a/b:c", {"a/b:c/cpu.max": "800000 100000", "a/cpu.max": "20000 10000"}, 2),
    ("0::/a/b", {"a/b/cpu.max": "5000 100000", "a/cpu.max": "max 100000"}, 1),
    ("3:cpuset:/a\n2:cpuacct,cpu:/b\n0::/", version_1("a", "100000") | version_1("b", "400000"), 4),
    ("2:cpu,cpuacct:/docker/1f", version_1(".", "200000"), 2),
    ("2:cpu:/", version_1(".", "-1"), 64),
    (None, {}, 64),
]


def test_python_and_c_find_the_same_quota(tmp_path, monkeypatch):
    source = '#include "process.h"\nint main(int n, char **a) { return within_quotas(64, a[1]); }'
    (tmp_path / "main.c").write_text(source)
    run(tmp_path, "cc", f"-I{SOURCES}", "main.c", "-o", "main")
    monkeypatch.setattr(threads, "cores", lambda: set(range(64)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for number, (groups, files, expected) in enumerate(QUOTAS):
        root = tmp_path / str(number)
        texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (texts | {"proc/self/cgroup": groups} if groups else {}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        found = threads.default_threads(root), subprocess.call([tmp_path / "main", root])
        assert found == (expected, expected), groups


def test_a_worker_that_was_forked_before_the_import(folder):
    """Its parent has used OpenMP, as PyTorch does."""
    script = """import ctypes, signal
libc, openmp = ctypes.CDLL(None), ctypes.CDLL("libgomp.so.1")
openmp.GOMP_parallel(libc.getpid, None, 2, 0)
if not os.fork():
    signal.alarm(60)
    import roulade
    print(roulade.load("net.so")(x).min(), flush=True), os._exit(0)
print(os.wait()[1])"""
    assert python(folder, script) == ["2.0", "0"]


def test_a_c_program_that_uses_openmp_and_then_forks(folder, tmp_path):
    source = """#include <dlfcn.h>
    #include <sys/wait.h>
    #include <unistd.h>
    #include "net.h"
    #define FIND(name) ((__typeof__(name) *)dlsym(dlopen(words[1], RTLD_NOW), #name))
    static float x[1 << 18], y[1 << 18];
    int main(int count, char **words) {
    #pragma omp parallel for num_threads(2)
      for (int k = 0; k < 1 << 18; k++) x[k] = k;
      for (int loaded = 0, status; loaded < 2; loaded++, FIND(net_create)) {
        if (!fork()) alarm(60), _exit(FIND(net_run)(FIND(net_create)(), x, y) || y[200000] != 4e5);
        CHECK(wait(&status) > 0 && status == 0);
      }
    }"""
    build(tmp_path, source, f"-I{folder}", "-fopenmp", "-ldl", "-Wno-unused-value")
    run(tmp_path, "./main", folder / "net.so", env=os.environ | {"OMP_NUM_THREADS": "2"})


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("", "", None),
        ("!defined(__ANDROID__)", "0", None),  # A key for each thread's variables, as on phones.
        ("POSTED, memory_order_release", "POSTED, memory_order_relaxed", "data race"),
        ("IDLE, memory_order_release", "IDLE, memory_order_relaxed", "data race"),
        ("+ 2, memory_order_release", "+ 2, memory_order_relaxed", "data race"),
        ("(number - 1) * roulade_scratch_bytes()", "0", "data race"),
        ("set_float_mode(c->float_mode)", "0", "rounds upward"),
    ],
)
def test_the_launch_under_thread_sanitizer(tmp_path, right, wrong, complaint):
    """It must also find each fault that is put in, or its silence would mean nothing.

    It cannot see into OpenMP, so the threads are our own.
    """
    for path in SOURCES.glob("*.[ch]"):
        (tmp_path / path.name).write_text(path.read_text().replace(right, wrong))
    options = "-O1", "-g", "-fsanitize=thread", "-I.", "-no-pie", "-Wl,--wrap=pthread_create"
    run(tmp_path, "cc", *options, "runtime.c", HERE / "c/launches.c", "-lm", "-o", "launches")
    command = "setarch", "-R", "./launches"  # Random addresses may be where the sanitizer's go.
    stopping = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=stopping)
    assert complaint in done.stderr if complaint else done.returncode == 0, done.stderr
