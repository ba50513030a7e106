"""What an audio callback needs: no allocation, lock or system call, and no slow denormals."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from c_programs import build, needs, run
from graphs import compiled
from torch import nn

import roulade

ALLOCATED, NO_SECCOMP = 10, 77  # As c/real_time.c exits.


class Busy(nn.Module):
    """A loop, fixed and growing state, an update in place, noise, a sort, and a size from data."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 8)
        self.register_buffer("h", torch.zeros(1, 8))
        self.register_buffer("ring", torch.zeros(4, 8))
        self.register_buffer("seen", torch.zeros(0, 8))

    def forward(self, x):
        y, self.h = self.gru(x + torch.randn_like(x), self.h)
        self.seen = torch.cat([self.seen, y])
        self.ring[y[-1, :4].argmax()[None]] = self.h
        order = self.seen.flatten().sort().values
        return y + self.ring.sum(0), order[order > 0]

    def forget(self):
        self.seen = self.seen[-3:]


@needs()
@pytest.mark.parametrize(("executor", "file"), [("graph", "so"), ("graph", "a"), ("vm", "so")])
def test_a_reserved_context_needs_nothing_of_the_system(executor, file, tmp_path):
    options = {"dynamic_shapes": ({0: torch.export.Dim("T")},), "executor": executor}
    methods = {"forget": roulade.Method(())}
    model = roulade.compile(Busy().eval(), (torch.randn(5, 8),), methods=methods, **options)
    model.export(tmp_path / f"net.{file}", static=file == "a")
    source = (Path(__file__).parent / "c/real_time.c").read_text()
    build(tmp_path, source, f"./net.{file}", "-lm", "-Wl,-z,now")
    codes = [subprocess.run(["./main", x], cwd=tmp_path).returncode for x in ("reserve", "lazy")]
    if NO_SECCOMP in codes:
        pytest.skip("this process may not forbid itself system calls")
    assert codes == [0, ALLOCATED]


@pytest.fixture(scope="module")
def halving():
    """It is large enough for two threads."""
    return compiled(lambda x: x * 0.5, (1 << 20,))


def test_denormals_are_flushed_on_all_threads_and_only_when_asked(halving):
    tiny = np.full(1 << 20, 1e-39, "float32")
    flushing = halving.clone(flush_denormals=True, reserve=True)
    assert halving.description["threads"] == 2
    for _ in range(20):
        assert not flushing(tiny).view("int32").any()
        assert halving(tiny).view("int32").all()
    assert (tiny * 0.5).view("int32").all()
    assert not flushing.clone(threads=1)(tiny).view("int32").any()


@needs()
def test_c_puts_the_callers_mode_back(halving, tmp_path):
    halving.export(tmp_path / "net.so")
    source = """#include <xmmintrin.h>
    #include "net.h"
    int main(void) {
      static float x[1 << 20] = {1e-39f}, y[1 << 20];
      for (int flushes = 0; flushes < 2; flushes++) {
        net_t *net = net_create_with(&(net_options_t){.flush_denormals = flushes});
        unsigned mode = _mm_getcsr() & ~0x3f;
        CHECK(!net_run(net, x, y) && (y[0] == 0) == flushes && (_mm_getcsr() & ~0x3f) == mode);
      }
    }"""
    build(tmp_path, source, "./net.so")
    run(tmp_path, "./main")


@pytest.mark.parametrize(
    "settings", [{"threads": 0}, {"flush_denormals": 1}, {"reserve": 5}, {"reserve": {"U": 5}}]
)
def test_wrong_settings_are_refused(halving, settings):
    with pytest.raises(roulade.InputError, match=next(iter(settings))):
        halving.clone(**settings)
