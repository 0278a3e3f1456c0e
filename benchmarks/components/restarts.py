"""How long examples/elastic_ddp.py stands still when a worker is killed: with a spare, and under
`torchrun --max-restarts`. Run it by hand, with a Python that has PyTorch and colld:

    colld-run -n 1 --private python3 benchmarks/components/restarts.py [TRIALS [EXAMPLE_OPTION...]]

A time runs from the kill to the end of the new worker's first step. So for torchrun it leaves out
loading a checkpoint, and repeating the steps since that.
"""

import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

EXAMPLE = [str(Path(__file__).parents[2] / "examples/elastic_ddp.py"), *sys.argv[2:]]
WORKERS = 3
PLAIN = {name: value for name, value in os.environ.items() if not name.startswith("COLL_")}


@contextlib.contextmanager
def started(*arguments: str, **variables: str) -> Iterator[tuple[int, IO[str]]]:
    command, output = [sys.executable, *arguments], subprocess.PIPE
    with subprocess.Popen(
        command, env=PLAIN | variables, stdout=output, stderr=subprocess.DEVNULL, text=True
    ) as process:
        assert process.stdout
        try:
            yield process.pid, process.stdout
        finally:
            process.terminate()


def await_line(output: IO[str], start: str) -> None:
    if not any(line.startswith(start) for line in output):
        sys.exit(f"the job ended before it printed {start!r}")


def seconds_from_kill(victim: int, output: IO[str], start: str) -> float:
    began = time.monotonic()
    os.kill(victim, signal.SIGKILL)
    await_line(output, start)
    return time.monotonic() - began


def await_spare() -> None:
    status = ["colld-ctl", "status", "--json"]
    while "spares" not in subprocess.run(status, capture_output=True, text=True, check=True).stdout:
        time.sleep(0.2)


def with_a_spare() -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(WORKERS)}
    job["COLL_TOKEN"] = port
    with contextlib.ExitStack() as stack:
        _, spare = stack.enter_context(started(*EXAMPLE, "--spare", **job))
        await_spare()
        for rank in range(WORKERS):
            victim, output = stack.enter_context(started(*EXAMPLE, RANK=str(rank), **job))
        await_line(output, "step 20 ")
        return seconds_from_kill(victim, spare, "step ")


def under_torchrun() -> float:
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={WORKERS}"
    with started("-m", "torch.distributed.run", *options, "--max-restarts=1", *EXAMPLE) as agent:
        pid, output = agent
        await_line(output, "step 20 ")
        workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return seconds_from_kill(int(workers[-1]), output, "step 0 ")


for way in (with_a_spare, under_torchrun):
    times = [way() for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
    print(f"{way.__name__}: median {statistics.median(times):.3f} s, worst {max(times):.3f} s")
