"""Running other programs, and telling the user about it."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class CompareError(Exception):
    """A failure whose message is all that the user needs. Its first line stands alone."""


class OverdueError(CompareError):
    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output  # until then


def note(text: str) -> None:
    print(f"compare: {text}", file=sys.stderr, flush=True)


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
