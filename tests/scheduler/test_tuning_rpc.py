"""Measuring through TVM's own tracker and servers, all on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from tuning_cases import CRASH, HANG, choose, dense, inject, slow_default, stored, until
from tvm import rpc

from roulade import RouladeError
from roulade.scheduler import contest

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
    """A tracker's port, and its two servers."""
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
        until(lambda: tracker.summary()["queue_info"].get("farm", {}).get("free") == 2)
        yield port, servers


def test_servers_share_the_trials_and_survive_faults_and_each_other(farm, monkeypatch, caplog):
    port, servers = farm
    address, template = f"{HOST}:{port}/farm", dense()
    used, victims, screen = [], [], contest.screen

    def watched(worker, *arguments):
        used.append(worker.name)
        if victims and len(used) > 1:
            kill(victims.pop())
        return screen(worker, *arguments)

    monkeypatch.setattr(contest, "screen", watched)
    faults = [CRASH, HANG]
    inject(
        monkeypatch.setattr, lambda k: faults.pop() if faults and k != template.default() else ""
    )
    assert choose(template, trials=4, rpc=address).trials == 4
    assert len(set(used)) == 2 and "lost" not in caplog.text
    assert sum(record["error"] is not None for record in stored()) == 2

    template, used[:], victims[:] = dense(20), [], servers[:1]
    slow_default(monkeypatch.setattr, template)
    choice = choose(template, trials=6, rpc=address)
    assert choice.trials == 6 and choice.knobs != template.default()
    assert caplog.text.count("lost RPC server") == 1
    assert sum(record["error"] is not None for record in stored()) == 2

    used[:], victims[:] = [], servers[1:]
    assert choose(template, trials=6, rpc=address).source == "tuned"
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
