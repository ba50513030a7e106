"""A sample of PyTorch's OpInfo database. `opinfo_suite.py` runs it all."""

import random
import subprocess
import sys
from pathlib import Path

SHARDS = 60


def test_a_seeded_shard_of_the_database(tmp_path):
    """In a process of its own, since importing the database changes PyTorch's settings."""
    log, script = tmp_path / "log", Path(__file__).with_name("opinfo_suite.py")
    shard = f"{random.Random(0).randrange(SHARDS)}/{SHARDS}"
    command = [sys.executable, script, "--shard", shard, "--log", log]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = log.read_text().splitlines()
    assert sum('"passed"' in line for line in lines) >= 8
