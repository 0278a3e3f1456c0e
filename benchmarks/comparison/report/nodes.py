"""The connection to each node's agent, and programs that run on several nodes as one.

Each node has a thread that hands the agent's lines to their steps. All else is the main thread's.
"""

import contextlib
import itertools
import json
import queue
import shlex
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from ..process import ROOT, CompareError, Dialogue
from .agent import MORE

Message = dict[str, Any]
GRACE_SECONDS = 5  # for the other nodes, once one has failed
STOP_SECONDS = 15  # for an agent to end a program
LOST_STATUS = 255
PIECE_BYTES = 3000


class Node:
    def __init__(self, name: str, shell: list[str], timeout: float) -> None:
        self.name, self.shell, self.timeout = name, shell, timeout
        self.facts: Message = {}  # see agent.describe()
        self.gpus: list[Message] = []  # see colld-ctl topology
        self.topology = ""
        self.noise = ""  # the last line that was not the agent's
        self.steps: dict[int, Step] = {}
        self.lost = False
        self.may_send = threading.Semaphore()
        self.greetings: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.agent = Dialogue(shell, {})
        # Through a shell's input, since ssh would split the words again and other launchers not.
        python = f"$(command -v {shlex.quote(sys.executable)} || echo python3)"
        script = shlex.quote(str(ROOT / "benchmarks/report"))
        self.agent.send(f'exec "{python}" -B {script} --agent')
        threading.Thread(target=self.relay, daemon=True).start()

    def tell(self, **order: object) -> None:
        """Open MPI 5 loses input that comes in a burst, so only one small piece is under way."""
        text = json.dumps(order)
        for start in range(0, len(text), PIECE_BYTES):
            if not self.lost and not self.may_send.acquire(timeout=self.timeout):
                self.noise = f"no answer in {self.timeout} s"
                self.lose()
            if self.lost:
                return
            end = start + PIECE_BYTES
            self.agent.send(text[start:end] + (MORE if end < len(text) else ""))

    def read_greeting(self, deadline: float) -> Message:
        with contextlib.suppress(queue.Empty):
            if message := self.greetings.get(timeout=max(0, deadline - time.monotonic())):
                return message
        what = "ended" if self.lost else "gave no answer"
        cause = f"{shlex.join(self.shell)} {what}{self.noise and ': '}{self.noise}"
        raise CompareError(f"cannot start on {self.name}: {cause}")

    def take_line(self, line: str) -> None:
        try:
            message = json.loads(line)
        except ValueError:
            message = None
        match message:
            case {"taken": True}:
                self.may_send.release()
            case {"program": int(number)}:
                if step := self.steps.get(number):
                    step.messages.put((self, message))
            case {"ready": True} | {"ports": _}:
                self.greetings.put(message)
            case _:
                self.noise = line or self.noise

    def relay(self) -> None:
        with contextlib.suppress(EOFError, OSError, ValueError):
            while True:
                with contextlib.suppress(TimeoutError):
                    self.take_line(self.agent.read_line(time.monotonic() + 3600))
        self.lose()

    def lose(self) -> None:
        self.lost = True
        self.may_send.release()
        self.greetings.put(None)
        for step in list(self.steps.values()):
            self.report_loss(step)

    def report_loss(self, step: "Step") -> None:
        step.messages.put((self, {"line": f"the node is lost{self.noise and ': '}{self.noise}"}))
        step.messages.put((self, {"status": LOST_STATUS}))


class Step:
    """A Talk with a program on each of some nodes. The first gets the input."""

    numbers = itertools.count()

    def __init__(self, commands: Mapping[Node, list[str]], environment: Mapping[str, str]) -> None:
        self.number, self.nodes, self.running = next(self.numbers), list(commands), set(commands)
        self.messages: queue.SimpleQueue[tuple[Node, Message]] = queue.SimpleQueue()
        self.status = 0  # the first failure's
        self.speaker = self.nodes[0]  # of the last line
        for node, command in commands.items():
            node.steps[self.number] = self
            node.tell(program=self.number, command=command, environment=environment)
            if node.lost:
                node.report_loss(self)

    def tell_all(self, **order: object) -> None:
        for node in self.running:
            node.tell(program=self.number, **order)

    def read_line(self, deadline: float) -> str:
        while self.running:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            try:
                node, message = self.messages.get(timeout=left)
            except queue.Empty:
                raise TimeoutError from None
            if "line" in message:
                self.speaker = node
                return str(message["line"])
            self.running.discard(node)
            if message["status"] and not self.status:
                self.status = message["status"]
                self.tell_all(patience=GRACE_SECONDS)
        raise EOFError

    def send(self, line: str) -> None:
        self.nodes[0].tell(program=self.number, line=line)

    def dismiss(self) -> None:
        self.tell_all()

    def stop(self, patience: float) -> int:
        self.tell_all(patience=patience)
        deadline = time.monotonic() + patience + STOP_SECONDS
        with contextlib.suppress(EOFError, TimeoutError):
            while True:
                self.read_line(deadline)
        for node in self.nodes:
            node.steps.pop(self.number, None)
        return self.status or (LOST_STATUS if self.running else 0)


def run_on_each(
    commands: Mapping[Node, list[str]], timeout: float, line: str = ""
) -> dict[Node, tuple[int | None, str]]:
    """Side by side. Gives each one's exit status, or None if its time ran out, and its output."""
    steps = {node: Step({node: words}, {}) for node, words in commands.items()}
    for step in steps.values() if line else []:
        step.send(line)
        step.dismiss()
    deadline, results = time.monotonic() + timeout, dict[Node, tuple[int | None, str]]()
    for node, step in steps.items():
        lines = []
        try:
            while True:  # What came while another node used up the time still counts.
                lines.append(step.read_line(max(deadline, time.monotonic() + 0.1)))
        except (EOFError, TimeoutError) as error:
            status = step.stop(0)
            results[node] = (status if isinstance(error, EOFError) else None, "\n".join(lines))
    return results
