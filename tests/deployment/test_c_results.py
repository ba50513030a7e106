"""Results that the context owns and arguments that are written, from C, under sanitizers."""

from dataclasses import replace

import pytest
from c_programs import SANITIZED, STRICT, build, run
from graphs import T, built, program_of
from programs import history, positives, put_rows

from roulade import ops
from roulade.ir import Symbol

REFUSED = (
    "#define REFUSED(code, ...) CHECK(net_run(net, __VA_ARGS__) == code); puts(net_error(net))\n"
)


@pytest.fixture
def from_c(tmp_path, monkeypatch):
    """The library's own C is instrumented too, so this process must not open it."""
    monkeypatch.setenv("CC", "cc -fsanitize=address,undefined -fno-sanitize-recover=all")
    monkeypatch.setattr("roulade_runtime.library.obstacle_to", lambda _: "sanitized")

    def lines_of(program, statements, executor="graph"):
        built(program, executor).export(tmp_path / "net.so")
        main = f"int main(void) {{ net_t *net = net_create(); {statements} net_destroy(net); }}"
        build(tmp_path, f'#include "net.h"\n{REFUSED}{main}', "./net.so", *SANITIZED)
        for language in ("-xc", "-std=c99"), ("-xc++",):
            run(tmp_path, "cc", *language, *STRICT, "-fsyntax-only", "net.h")
        return run(tmp_path, "./main").splitlines()

    return lines_of


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_a_result_whose_size_depends_on_data(from_c, executor):
    statements = """
    float x[5000] = {3, -1, 1, 2}, sum;
    const float *y;
    const int64_t *places;
    int64_t n[1], shape[2];
    CHECK(!net_run(net, 4, x, &y, n, &sum, &places, shape));
    CHECK(n[0] == 3 && y[0] == 2 && y[1] == 0 && y[2] == 1 && sum == 5);
    CHECK(shape[0] == 3 && shape[1] == 1 && places[2] == 3);
    REFUSED(5, 4, x, NULL, n, &sum, &places, shape);
    REFUSED(5, 4, x, &y, n, &sum, &places, NULL);
    REFUSED(5, 4, x, &y, n, (float *)y, &places, shape);
    REFUSED(3, -1, x, &y, n, &sum, &places, shape);
    REFUSED(4, 1LL << 40, x, &y, n, &sum, &places, shape);
    CHECK(!net_run(net, 0, NULL, &y, n, &sum, &places, shape) && !n[0] && !shape[0] && !sum);

    /* Each result is the next input, until none is left. */
    for (int k = 0; k < 5000; k++) x[k] = k % 10;
    y = x, n[0] = 5000;
    for (int left = 9; left >= 0; left--) {
      CHECK(!net_run(net, n[0], y, &y, n, &sum, &places, shape) && n[0] == 500 * left);
      for (int k = 0; k < n[0]; k++) CHECK(y[k] == k % left);
    }"""
    assert from_c(positives(), statements, executor) == [
        "the place for output 'y0', or for its shape, is NULL",
        "the place for output 'y2', or for its shape, is NULL",
        "output 'y0' overlaps output 'y1'",
        "N must be at least 0, got -1",
        "there is not enough memory: a tensor is over the limit of 2^40 bytes",
    ]


def test_a_result_that_is_fed_back_may_outgrow_its_memory(from_c):
    def twice(x):
        kept = ops.take(x, ops.select(ops.nonzero(x > 0), 1, 0))
        return ops.concat([kept, x + 1], 0)

    statements = """
    const float one = 1, *y = &one;
    int64_t n = 1;
    for (int call = 1; call < 12; call++) {
      CHECK(!net_run(net, n, y, &y, &n) && n == 1 << call);
      for (int k = 0; k < n; k++) CHECK(y[k] == 1 + __builtin_popcount(k));
    }"""
    assert from_c(program_of(twice, (T,)), statements) == []


def test_state_that_grows(from_c):
    statements = """
    const int64_t *squares;
    int64_t n;
    for (int round = 0; round < 2; round++, net_reset(net)) {
      for (int64_t k = 0; k < 300; k++) {
        CHECK(net_run(net, 2, (int64_t[]){1, 10}, &squares, &n) == 1);
        CHECK(!net_run(net, 1, (int64_t[]){k % 10}, &squares, &n) && n == k + 1);
        for (int j = 0; j < n; j++) CHECK(squares[j] == j % 10 * (j % 10));
      }
    }"""
    assert from_c(history(), statements) == []


def test_a_written_argument_is_one_tensor(from_c, tmp_path):
    statements = """
    float cache[12] = {0}, rows[] = {1, 2, 3, 10, 20, 30}, sum[3];
    CHECK(!net_run(net, 2, cache, (int64_t[]){3, 1}, rows, sum));
    CHECK(cache[9] == 1 && cache[5] == 30 && sum[1] == 22);
    REFUSED(1, 2, cache, (int64_t[]){0, 4}, rows, sum);
    REFUSED(5, 1, NULL, (int64_t[]){0}, rows, sum);
    REFUSED(5, 1, cache, (int64_t[]){0}, cache + 9, sum);
    REFUSED(5, 1, cache, (int64_t[]){0}, rows, cache + 9);
    CHECK(cache[0] == 0);
    CHECK(!net_run(net, 1, cache, (int64_t[]){0}, rows, rows) && cache[2] == 3 && rows[2] == 36);"""
    index, *others = from_c(put_rows(), statements)
    assert index.startswith("index 4 is out of range")
    assert others == [
        "input 'x0' is NULL",
        "input 'x2' overlaps input 'x0'",
        "output 'y0' overlaps input 'x0'",
    ]
    assert "\n    float *inout_x0,\n" in (tmp_path / "net.h").read_text()


def test_sizes_that_share_a_name_are_one_number(from_c, tmp_path):
    first, second = Symbol("n", 0), Symbol("other", 2)
    program = program_of(lambda a, b: ops.concat([a, b], 0), (first.size,), (second.size,))
    statements = """
    float y[4];
    CHECK(!net_run(net, 2, (float[]){1, 2}, (float[]){3, 4}, y) && y[1] == 2 && y[3] == 4);
    REFUSED(3, 1, y, y, y);"""
    lines = from_c(replace(program, follows={second: first}), statements)
    assert lines == ["other must be at least 2, got 1"]
    text = (tmp_path / "net.h").read_text()
    assert '"n", from 2 up' in text and text.count("float32 [n]") == 2 and "other]" not in text
