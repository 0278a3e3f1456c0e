"""Running other programs, and telling the user about it."""

import contextlib
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

ROOT = Path(__file__).resolve().parents[2]


class CompareError(Exception):
    """A failure whose message is all that the user needs. Its first line stands alone."""


class OverdueError(CompareError):
    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output  # until then


def note(text: str) -> None:
    print(f"{Path(sys.argv[0]).name}: {text}", file=sys.stderr, flush=True)


def assignments(environment: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in environment.items()]


@contextlib.contextmanager
def started(
    words: list[str],
    environment: Mapping[str, str],
    folder: Path | None = None,
    dialogue: bool = False,
) -> Iterator[subprocess.Popen[str]]:
    """Leaves nothing of the program's process group, which would slow whatever runs next.

    In a dialogue, the program has an input, and its errors are part of its output.
    """
    try:
        process = subprocess.Popen(
            words,
            env={**os.environ, **environment},
            cwd=folder,
            stdin=subprocess.PIPE if dialogue else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if dialogue else subprocess.PIPE,
            text=True,
            errors="replace",
            process_group=0,
        )
    except OSError as error:
        raise CompareError(f"cannot run {words[0]}: {error.strerror}") from None
    with process:
        try:
            yield process
        finally:
            # Ask first, so that a launcher can take ranks in other groups with it.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Talk(Protocol):
    """Processes that take lines and print lines, from their start until stop()."""

    def read_line(self, deadline: float) -> str:
        """Raises TimeoutError when time.monotonic() reaches the deadline, or else EOFError."""

    def send(self, line: str) -> None: ...

    def dismiss(self) -> None:
        """Ends their input."""

    def stop(self, patience: float) -> int:
        """Gives them so many seconds to end by themselves, and returns the exit status."""


class Dialogue:
    """A Talk with a program on this machine."""

    def __init__(self, words: list[str], environment: Mapping[str, str]) -> None:
        self.unread = b""
        self.stack = contextlib.ExitStack()
        self.process = self.stack.enter_context(started(words, environment, dialogue=True))

    def read_line(self, deadline: float) -> str:
        assert self.process.stdout
        output = select.poll()
        output.register(self.process.stdout, select.POLLIN)
        while b"\n" not in self.unread:
            left = deadline - time.monotonic()
            if left <= 0 or not output.poll(1000 * left):
                raise TimeoutError
            more = os.read(self.process.stdout.fileno(), 1 << 16)
            if not more and not self.unread:
                raise EOFError
            self.unread += more or b"\n"
        line, self.unread = self.unread.split(b"\n", 1)
        return line.decode(errors="replace").rstrip()

    def send(self, line: str) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError, ValueError):  # Its output says why it ended.
            os.write(self.process.stdin.fileno(), f"{line}\n".encode())

    def dismiss(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def stop(self, patience: float) -> int:
        self.dismiss()
        with self.stack, contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        return self.process.returncode


def reserve_port() -> socket.socket:
    """While this is open, a program can listen at its port, and nobody is given that by chance."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder


def run(
    command: Sequence[str | Path],
    timeout: float,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> str:
    """Returns what the command prints."""
    words = [str(word) for word in command]
    name = Path(words[0]).name
    with started(words, environment or {}, folder) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            message = f"no result after {timeout} s\n{shlex.join(words)}"
            raise OverdueError(message, (late.stdout or b"").decode(errors="replace")) from None
    if process.returncode:
        tail = (errors.strip() or output.strip())[-2000:]
        raise CompareError(f"status {process.returncode} from {name}\n{shlex.join(words)}\n{tail}")
    return output
