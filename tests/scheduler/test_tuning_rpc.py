"""Measuring through TVM's own tracker and servers, all on loopback."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from itertools import count

import pytest
from tuning_cases import CRASH, HANG, PATIENCE, choose, dense, inject, slow_default, stored, until
from tvm import rpc

from roulade import RouladeError
from roulade.scheduler import remote, task_tuner

HOST = "127.0.0.1"
# What `python -m tvm.exec.rpc_tracker` and `rpc_server` run, without their second process.
TRACKER = f"""from tvm.rpc.tracker import PopenTrackerServerState
state = PopenTrackerServerState({HOST!r}, 39190, 39290, True)
print(state.port, flush=True)
state.thread.join()"""
SERVER = f"""from tvm.rpc.server import PopenRPCServerState
tracker = {HOST!r}, int(sys.argv[1])
state = PopenRPCServerState({HOST!r}, 39290, 39390, tracker_addr=tracker, key="farm", silent=True)
state.thread.join()"""


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def farm(tmp_path):
    """A tracker's port, its two servers, and a function that counts the free ones."""
    with ExitStack() as stack:

        def start(code, *arguments):
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    f"import sys; sys.modules['torch'] = None\n{code}",
                    *arguments,
                ],
                stdout=subprocess.PIPE,
                env=os.environ | {"TMPDIR": str(tmp_path)},
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(kill, process)
            return process

        port = int(start(TRACKER).stdout.readline())
        servers = [start(SERVER, str(port)) for _ in range(2)]
        tracker = rpc.connect_tracker(HOST, port)
        yield port, servers, lambda: tracker.summary()["queue_info"].get("farm", {}).get("free")


def test_servers_share_the_trials_and_survive_faults_and_each_other(farm, monkeypatch, caplog):
    (port, servers, free), quick_timing = farm, task_tuner.quick_timing

    def tune(template, trials, alive, spared=0, victims=()):
        """After `spared` trials all servers must be at work at once, and then the victims die."""
        turns, together = count(-spared), threading.Barrier(alive, lambda: [*map(kill, victims)])

        def watched(*arguments):
            if 0 <= next(turns) < alive:
                together.wait(PATIENCE)
            return quick_timing(*arguments)

        until(lambda: free() == alive)
        with monkeypatch.context() as patch:
            patch.setattr(task_tuner, "quick_timing", watched)
            patch.setattr(remote, "_CONNECT_SECONDS", PATIENCE)
            return choose(template, trials=trials, rpc=f"{HOST}:{port}/farm")

    template, faults = dense(), [CRASH, HANG]
    inject(
        monkeypatch.setattr, lambda k: faults.pop() if faults and k != template.default() else ""
    )
    assert tune(template, 4, alive=2).trials == 4
    assert "lost" not in caplog.text
    assert sum(record["error"] is not None for record in stored()) == 2

    template = dense(20)
    slow_default(monkeypatch.setattr, template)
    choice = tune(template, 6, alive=2, victims=servers[:1])
    assert choice.trials == 6 and choice.knobs != template.default()
    assert caplog.text.count("lost RPC server") == 1
    assert sum(record["error"] is not None for record in stored()) == 2

    assert tune(template, 6, alive=1, spared=1, victims=servers[1:]).source == "tuned"
    assert caplog.text.count("lost RPC server") == 2
    with pytest.raises(RouladeError, match="no free server of key 'other'"):
        choose(template, trials=1, rpc=f"{HOST}:{port}/other")


@pytest.mark.parametrize("listening", [False, True])
def test_a_tracker_that_refuses_or_is_silent_is_a_clear_error(listening):
    with socket.socket() as ours:
        ours.bind((HOST, 0))
        if listening:
            ours.listen()
        port = ours.getsockname()[1]
        with pytest.raises(RouladeError, match=f"cannot reach an RPC tracker at {HOST}:{port}"):
            choose(dense(), trials=1, rpc=f"{HOST}:{port}/farm")
