"""What an operation returns: something to wait for."""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

import colld


@contextlib.contextmanager
def backend_errors() -> Iterator[None]:
    """Programs catch PyTorch's exception, whichever backend they use."""
    try:
        yield
    except (colld.Error, TimeoutError) as error:
        raise dist.DistBackendError(f"colld: {error}") from error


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


class StreamWork(Work):
    """On a GPU stream. As with NCCL, waiting orders the current stream after it and returns."""

    def __init__(self, results: list[torch.Tensor], comm: colld.Communicator) -> None:
        self._stream = torch.cuda.current_stream()
        super().__init__(results, self._stream.device)
        self._comm = comm
        self._event = self._stream.record_event()

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        with backend_errors():
            if timeout:
                self._block(timeout.total_seconds())
            self._comm.check()
        return True

    def _block(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._event.query():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the operation has not ended after {seconds} s")
            time.sleep(100e-6)

    def _settle(self, trigger: torch.futures.Future) -> None:
        with torch.cuda.stream(self._stream):
            self._deliver(trigger)


class RequestWork(Work):
    """Driven by the host. Waiting blocks the thread."""

    def __init__(
        self,
        results: list[torch.Tensor],
        device: torch.device,
        requests: Sequence[colld.Request],
        finish: Callable[[], None],
    ) -> None:
        super().__init__(results, device)
        self._requests = requests
        self._finish = finish
        self._lock = threading.Lock()

    def is_completed(self) -> bool:
        done = all(request.done() for request in self._requests)
        if done:
            with contextlib.suppress(dist.DistBackendError):
                self.wait()
        return done

    def wait(self, timeout: timedelta | None = None) -> bool:
        with backend_errors():
            for request in self._requests:
                request.wait(timeout.total_seconds() if timeout else None)
            with self._lock:
                self._finish()
        return True

    def _settle(self, trigger: torch.futures.Future) -> None:
        if self.is_completed():
            self._deliver(trigger)
            return
        # A thread each, since one future's callback may wait for another future.
        thread = threading.Thread(target=self._deliver, args=[trigger], name="colld", daemon=True)
        _deliverers.add(thread)
        thread.start()


_deliverers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _await_deliverers() -> None:
    """A thread that is still in PyTorch's C++ when Python ends would abort the process."""
    deadline = time.monotonic() + 1
    for thread in list(_deliverers):
        thread.join(max(0, deadline - time.monotonic()))
