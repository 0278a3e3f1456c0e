"""What an operation returns: something to wait for. `gpu` has the kind that is on a stream."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.futures import Future

import colld
from colld.pytorch import threads
from colld.pytorch.backlog import Backlog, Pending
from colld.pytorch.no_compile import never_compiled

Report = Callable[[Exception | None], None]  # is told how an operation has ended

_SUCCESS = 0  # of c10d's WorkResult
_SUCCEEDED = Future()
_SUCCEEDED.set_result(_SUCCESS)


@contextlib.contextmanager
def backend_errors() -> Iterator[None]:
    """Programs catch PyTorch's exception, whichever backend they use."""
    try:
        yield
    except (colld.Error, TimeoutError) as error:
        raise backend_error(error) from error


def backend_error(error: Exception) -> Exception:
    converted: Exception = dist.DistBackendError(f"colld: {error}")
    return converted


def _unwrap(trigger: Future) -> object:
    outcome = trigger.value()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@never_compiled
class Work(dist.Work):
    """As it stands, that of an operation which has succeeded."""

    _devices: list[torch.device] | None = None  # those of the results, unless it is the CPU
    _future: Future | None = None

    def __init__(self, results: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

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

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> Future:
        if self._future is None:
            # C++, where DDP waits, sees a Python future fail only if a callback has raised.
            trigger = Future(devices=self._devices)
            self._future = trigger.then(_unwrap)
            self._settle(trigger)
        return self._future

    def get_future_result(self) -> Future:
        """The Flight Recorder asks for it, and takes any value for success, so a failure raises."""
        if type(self) is Work:
            return _SUCCEEDED
        future = Future()

        def report(error: Exception | None) -> None:
            if error:
                future.set_exception(backend_error(error))
            else:
                future.set_result(_SUCCESS)

        self._when_ended(report)
        return future

    def _when_ended(self, report: Report) -> None:
        report(None)

    def _settle(self, trigger: Future) -> None:
        """Sees to it that _deliver() runs."""
        if self.is_completed():
            self._deliver(trigger)
        else:  # A thread each, since one future's callback may wait for another future.
            threads.start(lambda: self._deliver(trigger))

    def _deliver(self, trigger: Future) -> None:
        try:
            self.wait()
        except Exception as error:
            trigger.set_result(error)
        else:
            trigger.set_result(self._results)


@never_compiled
class RequestWork(Work):
    """Driven by the host. Waiting blocks the thread."""

    def __init__(self, results: list[torch.Tensor], backlog: Backlog, pending: Pending) -> None:
        Work.__init__(self, results)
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

    def _when_ended(self, report: Report) -> None:
        self._pending.when_finished(report)
