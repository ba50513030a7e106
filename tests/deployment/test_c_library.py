"""An exported library, as a C programmer uses it."""

import ctypes
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from c_programs import SANITIZED, STRICT, build, call, needs, run
from onnx import TensorProto, helper
from torch import nn

import roulade

ROOT = Path(__file__).parents[2]
T = torch.export.Dim("T", max=1000)


class Totals(nn.Module):
    """Adds up rows of a table, and keeps the total from call to call."""

    def __init__(self, scale=1):
        super().__init__()
        self.register_buffer("table", torch.arange(12.0).reshape(4, 3) * scale)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, ids):
        rows = self.table[ids]
        self.total += rows.sum(0)
        return rows, self.total.clone()


class Stream(nn.Module):
    """Large enough to run on two threads."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 256)
        self.register_buffer("hidden", torch.zeros(1, 256))

    def forward(self, x):
        y, hidden = self.gru(x, self.hidden)
        self.hidden.copy_(hidden)
        return y


def totals(scale=1, **options):
    ids = torch.tensor([1, 2])
    return roulade.compile(Totals(scale).eval(), (ids,), dynamic_shapes=({0: T},), **options)


@pytest.fixture(scope="module")
def model():
    return totals()


@pytest.fixture(scope="module")
def stream():
    example = (torch.zeros(5, 16),)
    return roulade.compile(Stream().eval(), example, dynamic_shapes=({0: T},), threads=2)


def test_sizes_come_in_the_order_of_the_inputs_axes(tmp_path):
    lstm, B = nn.LSTM(6, 20, bidirectional=True).eval(), torch.export.Dim("B")
    model = roulade.compile(lstm, (torch.randn(4, 2, 6),), dynamic_shapes=({0: T, 1: B},))
    x = torch.randn(9, 3, 6)
    y, (h, c) = lstm(x)
    expected = [t.detach().numpy() for t in (y, h, c)]
    for pair in zip(call(tmp_path, model, [9, 3], [x.numpy()], expected), expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    needed = re.findall(r"NEEDED.*\[(.*)\]", run(tmp_path, "readelf", "-d", "net.so"))
    assert all(re.match(r"lib(c|m|g?omp)\.so|ld-linux", name) for name in needed), needed


def test_state_errors_and_two_models_in_one_program(model, tmp_path):
    model.export(tmp_path / "one.so")
    totals(scale=10).export(tmp_path / "first.so")
    roulade.load(tmp_path / "first.so").export(tmp_path / "ten.so")
    source = r"""
    #include "one.h"
    #include "ten.h"
    int main(void) {
      one_t *one = one_create(), *other = one_create();
      ten_t *ten = ten_create();
      float rows[6], total[3];
      int64_t ids[] = {1, 3}, wrong[] = {0, 4};
      CHECK(!one_run(one, 2, ids, rows, total) && rows[5] == 11 && total[0] == 12);
      CHECK(!ten_run(ten, 2, ids, rows, total) && total[0] == 120);
      CHECK(!one_run(other, 1, ids, rows, total) && total[0] == 3);
      #define REFUSED(...) CHECK(one_run(one, __VA_ARGS__)); puts(one_error(one))
      REFUSED(2, wrong, rows, total);
      CHECK(!one_run(one, 0, NULL, NULL, total) && total[0] == 12);
      REFUSED(-1, ids, rows, total);
      REFUSED(INT64_MAX, ids, rows, total);
      REFUSED(2, NULL, rows, total);
      REFUSED(2, ids, rows, rows + 3);
      CHECK(!one_run(one, 1, ids, rows, total) && total[0] == 15 && !*one_error(one));
      one_reset(one);
      CHECK(!one_run(one, 1, ids, rows, total) && total[0] == 3);
      CHECK(one_run(NULL, 1, ids, rows, total) && *one_error(NULL));
      one_destroy(one), one_destroy(other), one_destroy(NULL), ten_destroy(ten);
    }"""
    build(tmp_path, source, "./one.so", "./ten.so", *SANITIZED)
    index, low, high, null, overlap = run(tmp_path, "./main").splitlines()
    assert index.startswith("index 4 is out of range for an axis of 4 (in ")
    assert low == "T must be at least 0, got -1"
    assert high == f"T must be at most 1000, got {2**63 - 1}"
    assert null == "input 'ids' is NULL"
    assert re.fullmatch("output '.*0' overlaps output '.*1'", overlap)


def test_an_output_may_be_an_input(tmp_path):
    roulade.compile(lambda x: x.flip(0) * 2, (torch.ones(500),)).export(tmp_path / "flip.so")
    source = """#include "flip.h"
    int main(void) {
      flip_t *flip = flip_create();
      float x[501];
      for (int shift = 0; shift < 2; shift++) {
        for (int k = 0; k < 500; k++) x[k] = k;
        CHECK(!flip_run(flip, x, x + shift));
        for (int k = 0; k < 500; k++) CHECK(x[k + shift] == 2 * (499 - k));
      }
      flip_destroy(flip);
    }"""
    build(tmp_path, source, "./flip.so", *SANITIZED)
    run(tmp_path, "./main")


def test_contexts_run_on_several_threads_and_in_a_forked_child(stream, tmp_path):
    stream.export(tmp_path / "gru.so")
    source = """#include <pthread.h>
    #include <sys/wait.h>
    #include <unistd.h>
    #include "gru.h"
    static float x[60][16], y[6][60][256];
    static void *work(void *place) {
      long k = (long)place, chunk = k + 1;
      gru_t *gru = gru_create();
      for (int t = 0; t < 60; t += chunk) CHECK(!gru_run(gru, chunk, x[t], y[k][t]));
      gru_destroy(gru);
      for (int t = 0; t < 60; t++)
        for (int j = 0; j < 256; j++) CHECK(__builtin_fabs(y[k][t][j] - y[0][t][j]) < 1e-5);
      return NULL;
    }
    int main(void) {
      for (int k = 0; k < 60 * 16; k++) x[k / 16][k % 16] = k % 7 - 3;
      work(0);
      CHECK(y[0][59][0] != 0);
      pthread_t threads[5];
      for (long k = 1; k < 5; k++) pthread_create(&threads[k], NULL, work, (void *)k);
      for (long k = 1; k < 5; k++) pthread_join(threads[k], NULL);
      int status;
      if (!fork()) alarm(100), work((void *)5), _exit(0);
      CHECK(wait(&status) > 0 && status == 0);
    }"""
    build(tmp_path, source, "./gru.so", "-pthread")
    run(tmp_path, "./main")


def test_weights_are_mapped_and_the_library_can_be_closed(stream, tmp_path):
    stream.export(tmp_path / "gru.so")
    source = """#include <dlfcn.h>
    #include <malloc.h>
    #include <unistd.h>
    #include "gru.h"
    #define FIND(name) ((__typeof__(name) *)dlsym(library, #name))
    int main(void) {
      for (int k = 0; k < 3; k++) {
        float x[16] = {1}, y[256];
        void *library = dlopen("./gru.so", RTLD_NOW);
        gru_t *gru = FIND(gru_create)();
        CHECK(!FIND(gru_run)(gru, 1, x, y));
        struct mallinfo2 heap = mallinfo2();
        CHECK(heap.uordblks + heap.hblkhd < 200000); /* The weights take 835,000. */
        FIND(gru_destroy)(gru);
        dlclose(library);
        usleep(20000); /* OpenMP's threads go on running. */
      }
    }"""
    build(tmp_path, source, "-ldl")
    run(tmp_path, "./main")


def test_100_000_calls_leak_nothing(model, tmp_path):
    model.export(tmp_path / "net.so")
    source = """#include "net.h"
    size_t __sanitizer_get_current_allocated_bytes(void);
    int main(void) {
      net_t *net = net_create();
      int64_t ids[50] = {0};
      float rows[150], total[3];
      size_t settled = 0;
      for (int k = 0; k < 100000; k++) {
        ids[0] = k % 5;
        CHECK(!net_run(net, 1 + k % 50, ids, rows, total) == (ids[0] < 4));
        if (k % 99 == 0) net_reset(net), net_destroy(net_create());
        if (k == 100) settled = __sanitizer_get_current_allocated_bytes();
      }
      CHECK(__sanitizer_get_current_allocated_bytes() == settled);
      net_destroy(net);
    }"""
    build(tmp_path, source, "./net.so", *SANITIZED)
    run(tmp_path, "./main")


@needs("valgrind")
def test_kernels_stay_within_their_tensors(tmp_path):
    """A sanitizer does not see into kernels. Valgrind does, but knows no AVX-512."""
    net = nn.Sequential(nn.Conv1d(3, 5, 3, padding=1), nn.LayerNorm(7), nn.GRU(7, 13)).eval()
    x = torch.randn(11, 3, 7)
    model = roulade.compile(net, (x,), dynamic_shapes=({0: T},), target="x86-64-v3", threads=1)
    expected = [t.detach().numpy() for t in net(x)]
    valgrind = "valgrind", "--error-exitcode=1", "--leak-check=full"
    results = call(tmp_path, model, [11], [x.numpy()], expected, launcher=valgrind)
    np.testing.assert_allclose(results[0], expected[0], atol=1e-4)


def test_no_name_breaks_the_header(tmp_path):
    names = ["x:0", "x/0", "*/", "/*", "class", "errno", "??/", "a\\\n#error", '%s"\u202e', "é"]
    types = [TensorProto.FLOAT16, TensorProto.BOOL, TensorProto.UINT8, TensorProto.DOUBLE] * 3
    sizes = ["t", "*/ T", "t*/"] * 4
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name + suffix, code, [size])
            for name, code, size in zip(names, types, sizes, strict=False)
        ]
        for suffix in ("", "'")
    )
    nodes = [helper.make_node("Identity", [name], [name + "'"], name) for name in names]
    graph = helper.make_graph(nodes, "*/", inputs, outputs)
    model = roulade.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))
    arrays = [
        np.arange(2 + k % 3).astype(helper.tensor_dtype_to_np_dtype(types[k]))
        for k in range(len(names))
    ]
    np.testing.assert_equal(call(tmp_path, model, [2, 3, 4], arrays, arrays), arrays)
    (tmp_path / "twice.c").write_text('#include <errno.h>\n#include "net.h"\n#include "net.h"\n')
    run(tmp_path, "cc", "-std=c99", *STRICT, "-fsyntax-only", "twice.c")
    source = '#include "net.h"\nint main() { net_destroy(net_create()); }'
    build(tmp_path, source, "./net.so", "-std=c++11", *STRICT, compiler="c++")
    run(tmp_path, "./main")


@pytest.mark.parametrize(
    ("file", "header", "name"),
    [
        ("my-model.v2.so", "my-model.v2.h", "my_model_v2"),
        ("libnet.so.1", "libnet.h", "libnet"),
        ("3d.so", "3d.h", "model_3d"),
        ("int8.so", "int8.h", "model_int8"),
        ("timer.so", "timer.h", "model_timer"),
        ("modèl.so", "modèl.h", "modu00e8l"),
        ("roulade.so", "roulade.h", "roulade"),
        ("net.h", "net.h.h", "net_h"),
        ("n" * 250 + ".so", "n" * 250 + ".h", "n" * 200),
    ],
    ids=lambda text: text[:20],
)
def test_any_file_name_gives_a_c_name(model, tmp_path, file, header, name):
    model.export(tmp_path / file)
    source = f'#include <time.h>\n#include "{header}"\n{name}_t *f() {{ return {name}_create(); }}'
    build(tmp_path, source, "-c")
    assert hasattr(ctypes.CDLL(tmp_path / file), f"{name}_reset")
    assert roulade.load(tmp_path / file)(np.array([1]))[1].tolist() == [3, 4, 5]


def test_a_stripped_library_loads_and_exports(model, tmp_path):
    model.export(tmp_path / "net.so")
    run(tmp_path, "strip", "net.so")
    roulade.load(tmp_path / "net.so").export(tmp_path / "other.so")
    library = ctypes.CDLL(tmp_path / "other.so")
    assert hasattr(library, "other_run") and not hasattr(library, "net_run")


def test_a_header_of_the_users_own_is_kept(model, tmp_path):
    (tmp_path / "net.h").write_text("int mine;")
    with pytest.raises(roulade.RouladeError, match=r"net\.h.*did not write"):
        model.export(tmp_path / "net.so")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["int mine;"]


class Loudness(nn.Module):
    """Is called like Silero VAD, and takes whatever is loud for speech."""

    def forward(self, window, state):
        state = (state + window.abs().max()) / 2
        return state[0, :, :1], state


def test_the_streaming_example(tmp_path):
    example = torch.zeros(1, 576), torch.zeros(2, 1, 128)
    roulade.compile(Loudness(), example).export(tmp_path / "vad.so")
    source = ROOT / "examples/streaming_vad.c"
    run(tmp_path, "cc", *STRICT, *SANITIZED, "-I.", source, "./vad.so", "-o", "vad")
    audio = np.repeat([0, 30000, 0], [25 * 512, 23 * 512, 5000]).astype("int16")
    lines = run(tmp_path, "./vad", input=audio.tobytes()).splitlines()
    assert lines == ["   0.83 s  speech starts", "   1.60 s  speech ends"]


def test_the_code_on_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    blocks = dict(reversed(found))  # The first of each kind.
    (tmp_path / "export.py").write_text("".join(code for kind, code in found if kind == "python"))
    runpy.run_path("export.py")
    (tmp_path / "main.c").write_text(blocks["c"])
    assert len(run(tmp_path, "sh", "-ec", blocks["sh"]).splitlines()) == 3


def test_the_transducer_example(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/greedy_rnnt.py"))
    example["main"](tmp_path / "rnnt.so")
    source, frames = ROOT / "examples/greedy_rnnt.c", torch.randn(50, 20)
    run(tmp_path, "cc", *STRICT, *SANITIZED, "-I.", source, "./rnnt.so", "-o", "rnnt")
    tokens = list(map(int, run(tmp_path, "./rnnt", input=frames.numpy().tobytes()).split()))
    assert tokens and tokens == example["untrained"]()(frames)
