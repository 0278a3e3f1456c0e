"""Keeps a program from using the output of a failed GPU collective without knowing it.

A call on a stream returns before it runs, and a graph's replay does not pass through the backend at
all, so there may be no later call to raise the error. A thread for each communicator therefore
watches for a failure, and prints its cause. By default the library holds the stream at the failed
call, and the thread ends the process. A program that handles errors itself says so with PyTorch's
settings for NCCL. For such a program, the library poisons the output and lets the stream go on.
"""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import colld
from colld._join import comm_options
from colld._library import HOLD_STREAMS
from colld.pytorch.heartbeat import Heartbeat

_TICK_SECONDS = 0.1
_GRACE_SECONDS = 0.5  # for a call that had all it needed when the communicator failed
_DRIVER_SECONDS = 10.0  # for the GPU to say whether a call has ended, or to poison an output


def _number(name: str, default: int, most: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or int(text) > most:
        raise ValueError(f"{name} is {text!r}: set it to a number from 0 to {most}")
    return int(text)


def _switch(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip().lower()
    on, off = ("1", "y", "yes", "t", "true"), ("0", "n", "no", "f", "false")
    if text and text not in on + off:
        raise ValueError(f"{name} is {text!r}: set it to 0 or 1")
    return text in on if text else default


@dataclass(frozen=True)
class Policy:
    ends_process: bool
    blocking_wait: bool
    heartbeat_seconds: float

    @classmethod
    def from_environment(cls) -> Self:
        mode = _number("TORCH_NCCL_ASYNC_ERROR_HANDLING", 3, 3)
        blocking_wait = _switch("TORCH_NCCL_BLOCKING_WAIT", False)
        heartbeat = _number("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480, 2**31 - 1)
        # In mode 1 NCCL aborts first, but that would let the program run on for a moment.
        ends_process = mode in (1, 3) and not blocking_wait
        monitors = _switch("TORCH_NCCL_ENABLE_MONITORING", True) and ends_process
        return cls(ends_process, blocking_wait, heartbeat if monitors else math.inf)


def warn(text: str) -> None:
    """Not through sys.stderr, whose lock a blocked thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"colld: {text}\n".encode())


class Watchdog:
    """It makes no call of the GPU's driver before a failure, since that could spoil a capture."""

    def __init__(self, parent: colld.Communicator, device: int, timeout: float) -> None:
        """Splits the communicator that it watches off the parent, which is a collective call."""
        self.policy = Policy.from_environment()
        options = comm_options({"device": device, "timeout": timeout})
        options.flags |= HOLD_STREAMS * self.policy.ends_process
        comm = parent._split(0, 0, options)
        assert comm
        self.comm = comm
        self.timeout = timeout  # of the calls
        self._ends_process = self.policy.ends_process
        self._last_calls: dict[int, Callable[[], bool]] = {}  # by stream
        self._enqueuers: set[int] = set()
        self._captured = False
        self._stopping = threading.Event()
        self._heartbeat = Heartbeat()
        self._thread = threading.Thread(target=self._run, name="colld watchdog", daemon=True)
        self._thread.start()
        _watching.add(self)

    @contextlib.contextmanager
    def enqueuing(self) -> Iterator[None]:
        """A long call can fill the driver's queue, and so block behind its own failure."""
        self._enqueuers.add(threading.get_ident())
        try:
            yield
        finally:
            self._enqueuers.discard(threading.get_ident())

    def note_call(self, stream: int, has_ended: Callable[[], bool]) -> None:
        self._last_calls[stream] = has_ended

    def note_capture(self) -> None:
        """From now on, a replay may be under way at any time."""
        self._captured = True

    def finish(self) -> None:
        """Watches until the calls in flight have ended."""
        self.comm.flush()
        self._stop()

    def dismiss(self) -> None:
        """For a program that gives its calls up: a failure so far is only printed."""
        self._ends_process = False
        self._stop()

    def _stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        _watching.discard(self)

    def _run(self) -> None:
        with contextlib.closing(self._heartbeat):
            try:
                self._watch()
            except colld.Error as error:
                self._handle(error)

    def _watch(self) -> None:
        stopping = False
        while not stopping:
            # A thread may rightly wait for a call, with the GIL, until the call's time-out.
            self._heartbeat.beat(_TICK_SECONDS + self.timeout + self.policy.heartbeat_seconds)
            stopping = self._stopping.wait(_TICK_SECONDS)
            self.comm.check()

    def _handle(self, error: colld.Error) -> None:
        warn(f"rank {self.comm.rank}'s GPU communicator has failed: {error}")
        # A rank with no call under way goes on, say with its checkpoint. Its next call raises.
        if self._ends_process and not self._calls_have_ended() and self._ends_process:
            warn(
                "ending the process, so that it does not use a failed collective's output. "
                "To handle such errors in the program, set TORCH_NCCL_ASYNC_ERROR_HANDLING=2"
            )
            os._exit(1)
        if not self.policy.ends_process:  # An abort frees the stream even if it cannot be poisoned.
            self._stopping.wait(_DRIVER_SECONDS)
        self.comm.abort()

    def _calls_have_ended(self) -> bool:
        """A failed call does not end, since it holds its stream."""
        self._heartbeat.beat(_DRIVER_SECONDS)
        deadline = time.monotonic() + _GRACE_SECONDS
        with contextlib.suppress(RuntimeError):  # The GPU itself may have failed.
            while not self._captured and time.monotonic() < deadline:
                if not self._enqueuers and all(ask() for ask in self._last_calls.copy().values()):
                    return True
                time.sleep(0.01)
        return False


_watching: set[Watchdog] = set()
os.register_at_fork(after_in_child=_watching.clear)


@atexit.register
def _stop_all() -> None:
    """Threads stop with Python, and after that a held stream could block the driver's clean-up."""
    for watchdog in list(_watching):
        if hasattr(sys, "last_value"):
            watchdog.dismiss()
            watchdog.comm.abort()
        else:
            watchdog.finish()
