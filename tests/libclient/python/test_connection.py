"""The connection's life: colld-run -n 1 python3 test_connection.py

The tests start daemons of their own, so colld and colld-ctl must be in PATH.
"""

import array
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator

import colld
from ranks import await_clients, raises, run

folder = tempfile.TemporaryDirectory()
SOCKET = os.environ["COLLD_SOCKET"] = f"{folder.name}/colld.sock"


def ctl(*arguments: str) -> bool:
    return not subprocess.run(["colld-ctl", *arguments], capture_output=True).returncode


@contextlib.contextmanager
def daemon(end: signal.Signals = signal.SIGKILL) -> Iterator[None]:
    command = ["colld", "--quiet", "--socket", SOCKET, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command) as process:
        try:
            while not ctl("status"):
                assert process.poll() is None
                time.sleep(0.01)
            yield
        finally:
            process.send_signal(end)


def alone(name: str) -> colld.Communicator:
    return colld.join(name, 0, 1, device=colld.HOST)


def test_an_idle_process_lets_go() -> None:
    with daemon():
        colld.create_id()
        with raises(colld.Error, "rank"):
            colld.join("bad", 1, 1)
        with raises(colld.Error, "cannot allocate"):
            colld.allocate(2**63)
        await_clients(0)
        with alone("parent") as parent:
            part = parent.split(0)
        assert part
        with part, part.shrink() as survivors:
            part.leave()
            survivors.barrier()
            memory = colld.allocate(8)
        await_clients(1)
        memory[0] = 1
        del memory
        assert ctl("drain", "--timeout", "5s")


def test_a_crash() -> None:
    with daemon():
        old = alone("old")
    old.barrier()
    with daemon(), old, alone("new") as comm:
        while not ctl("doctor", "old", "--watch", "100ms"):
            time.sleep(0.01)
        old.barrier()
        comm.barrier()


def test_a_restart() -> None:
    with daemon(signal.SIGTERM):
        old, kept = alone("old"), colld.allocate(1)
        kept[0] = 7
    with raises(colld.Error, "colld"):
        alone("none")
    with daemon(), alone("new") as comm:
        with raises(colld.Error, "was stopped|lost colld"):
            old.barrier()
        comm.allreduce(kept, got := array.array("B", [99]))
        assert got[0] == 7
        old.leave()
        await_clients(2)
        del kept
        await_clients(1)
        comm.barrier()


run(globals())
