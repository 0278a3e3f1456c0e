"""colld-report's process on a node. It starts programs, and relays their lines.

Orders and answers are lines of JSON on its standard input and output, so that any launcher can
carry them. When its input ends, it ends what it has started, and removes its folder. The main
thread reads the orders, and each program has a thread that reads its output.
"""

import contextlib
import json
import math
import os
import platform
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import machine
from ..process import CompareError, Dialogue, reserve_port
from .nccl import find_nccl

POLL_SECONDS, EXIT_SECONDS = 0.1, 5
MORE = "+"  # ends a line whose order goes on in the next
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
output_lock = threading.Lock()


def answer(**message: object) -> None:
    with output_lock, contextlib.suppress(OSError):
        print(json.dumps(message), flush=True)


class Program(threading.Thread):
    def __init__(self, number: int, dialogue: Dialogue) -> None:
        super().__init__()
        self.number, self.dialogue, self.deadline = number, dialogue, math.inf

    def run(self) -> None:
        patience = EXIT_SECONDS
        with contextlib.suppress(EOFError):
            while time.monotonic() < self.deadline:
                with contextlib.suppress(TimeoutError):
                    line = self.dialogue.read_line(time.monotonic() + POLL_SECONDS)
                    answer(program=self.number, line=line)
            patience = 0
        answer(program=self.number, status=self.dialogue.stop(patience))


def obey(order: dict[str, Any], programs: dict[int, Program]) -> None:
    number = order["program"]
    if "command" in order:
        try:
            programs[number] = Program(number, Dialogue(order["command"], order["environment"]))
            programs[number].start()
        except CompareError as error:
            answer(program=number, line=str(error))
            answer(program=number, status=127)
    elif program := programs.get(number):
        if "line" in order:
            program.dialogue.send(order["line"])
            return
        program.dialogue.dismiss()
        if "patience" in order:
            program.deadline = min(program.deadline, time.monotonic() + order["patience"])


def read_orders() -> Iterator[dict[str, Any]]:
    pieces = []
    for line in sys.stdin:
        answer(taken=True)
        pieces.append(line.removesuffix("\n").removesuffix(MORE))
        if not line.endswith(f"{MORE}\n"):
            yield json.loads("".join(pieces))
            pieces.clear()


def serve(orders: Iterator[dict[str, Any]]) -> None:
    programs: dict[int, Program] = {}
    try:
        for order in orders:
            obey(order, programs)
    finally:
        for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(ending, signal.SIG_IGN)
        for program in programs.values():
            program.deadline = 0
        for program in programs.values():
            program.join()


def make_folder(folder: Path) -> None:
    """Nodes may share it, if they share a machine or a file system."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        sys.exit(f"{folder} belongs to another user")


def describe(nccl: str | None) -> dict[str, object]:
    return {
        "hostname": platform.node(),
        "boot": BOOT_ID.read_text() if BOOT_ID.exists() else platform.node(),
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "cpu": machine.describe(),
        "cores": len(machine.list_cores()),
        "load": os.getloadavg()[0],
        "nccl": None if nccl == "none" else find_nccl(nccl),
    }


def main() -> int:
    answer(ready=True)
    if not (greeting := next(orders := read_orders(), None)):
        return 0
    os.environ.update(greeting["environment"])
    make_folder(folder := Path(greeting["folder"]))
    try:
        with reserve_port() as ours, reserve_port() as theirs:  # for gpu-race's meetings
            ports = [each.getsockname()[1] for each in (ours, theirs)]
            answer(ports=ports, **describe(greeting["nccl"]))
            serve(orders)
    except KeyboardInterrupt:
        return 130
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return 0
