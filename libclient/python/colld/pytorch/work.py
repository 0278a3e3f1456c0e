"""What an operation returns: something to wait for."""

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

import colld
from colld.pytorch import threads
from colld.pytorch.backlog import Backlog, Pending
from colld.pytorch.no_compile import never_compiled


@contextlib.contextmanager
def backend_errors() -> Iterator[None]:
    """Programs catch PyTorch's exception, whichever backend they use."""
    try:
        yield
    except (colld.Error, TimeoutError) as error:
        raise dist.DistBackendError(f"colld: {error}") from error


@never_compiled
class Work(dist.Work):
    def __init__(self, results: list[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self._results = results
        self._devices = [device] if device.type == "cuda" else None
        self._future: torch.futures.Future | None = None

    def result(self) -> list[torch.Tensor]:
        return self._results

    def exception(self) -> dist.DistBackendError | None:
        try:
            if self.is_completed():
                self.wait()
        except dist.DistBackendError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            # C++, where DDP waits, sees a Python future fail only if a callback has raised.
            trigger = torch.futures.Future(devices=self._devices)
            self._future = trigger.then(_unwrap)
            self._settle(trigger)
        return self._future

    def _settle(self, trigger: torch.futures.Future) -> None:
        """Sees to it that _deliver() runs."""
        raise NotImplementedError

    def _deliver(self, trigger: torch.futures.Future) -> None:
        try:
            self.wait()
        except Exception as error:
            trigger.set_result(error)
        else:
            trigger.set_result(self._results)


def _unwrap(trigger: torch.futures.Future) -> object:
    outcome = trigger.value()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@never_compiled
class StreamWork(Work):
    """On a GPU stream. As with NCCL, waiting orders the current stream after it and returns."""

    def __init__(
        self, results: list[torch.Tensor], comm: colld.Communicator, *, blocks: bool
    ) -> None:
        self._stream = torch.cuda.current_stream()
        super().__init__(results, self._stream.device)
        self._comm = comm
        self._blocks = blocks
        self.event = self._stream.record_event()

    def is_completed(self) -> bool:
        return bool(self.event.query())

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._stream.device).wait_event(self.event)
        with backend_errors():
            if timeout or self._blocks:
                self._block(timeout)
            self._comm.check()
        return True

    def _block(self, timeout: timedelta | None) -> None:
        start = time.monotonic()
        while not self.event.query():
            self._comm.check()  # A failed call holds its stream.
            if timeout and time.monotonic() - start > timeout.total_seconds():
                raise TimeoutError(f"the operation has not ended after {timeout.total_seconds()} s")
            time.sleep(100e-6)

    def _settle(self, trigger: torch.futures.Future) -> None:
        with torch.cuda.stream(self._stream):
            self._deliver(trigger)


@never_compiled
class RequestWork(Work):
    """Driven by the host. Waiting blocks the thread."""

    def __init__(
        self, results: list[torch.Tensor], device: torch.device, backlog: Backlog, pending: Pending
    ) -> None:
        super().__init__(results, device)
        self._backlog = backlog
        self._pending = pending

    def is_completed(self) -> bool:
        done = self._pending.done()
        if done:
            self._backlog.finish(self._pending)
        return done

    def wait(self, timeout: timedelta | None = None) -> bool:
        with backend_errors():
            self._backlog.finish(self._pending, timeout.total_seconds() if timeout else None)
            if self._pending.error:
                raise self._pending.error
        return True

    def _settle(self, trigger: torch.futures.Future) -> None:
        if self.is_completed():
            self._deliver(trigger)
        else:  # A thread each, since one future's callback may wait for another future.
            threads.start(lambda: self._deliver(trigger))
