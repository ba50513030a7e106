"""A long compile shows its stage on a terminal, and nowhere else."""

import os
import pty
import time

import pytest
import torch

import roulade
from roulade import stages


def slow(x):
    time.sleep(0.1)
    return x + 1


@pytest.fixture
def shown(monkeypatch):
    """What a compile writes to a terminal."""

    def run():
        screen, end = pty.openpty()
        monkeypatch.setenv("TERM", "xterm")
        with os.fdopen(end, "w") as terminal, monkeypatch.context() as patch:
            patch.setattr("sys.stderr", terminal)
            roulade.compile(slow, (torch.ones(2),))
            print("end", file=terminal, flush=True)
            text = b""
            while b"end" not in text:
                text += os.read(screen, 1 << 16)
        os.close(screen)
        return text.decode().partition("end")[0]

    return run


def test_a_long_compile_shows_its_stages_and_erases_them(shown, monkeypatch):
    monkeypatch.setattr(stages, "_QUIET_SECONDS", 0)
    text = shown()
    assert text.index("tracing the model") < text.index("building 1") < text.index("checking")
    assert text.endswith("\x1b[2K")


def test_a_short_one_shows_nothing(shown, monkeypatch):
    monkeypatch.setattr(stages, "_QUIET_SECONDS", 600)
    assert shown() == ""


def test_nothing_is_shown_elsewhere(monkeypatch, capfd):
    monkeypatch.setattr(stages, "_QUIET_SECONDS", 0)
    roulade.compile(slow, (torch.ones(2),))
    assert capfd.readouterr() == ("", "")
