"""The operations between the start and the end of coalescing."""

import itertools
from collections.abc import Callable
from datetime import timedelta

from torch.futures import Future

from colld.pytorch.no_compile import never_compiled
from colld.pytorch.operation import Operation
from colld.pytorch.work import Report, Work


@never_compiled
class Batch(Work):
    """Those on a GPU start together at the end, as with NCCL. Those on the host start at once."""

    def __init__(self) -> None:
        Work.__init__(self, [])
        self._deferred: Operation | None = None
        self._is_async = False
        self._works: list[Work] = []
        self._at_end: list[Callable[[], None]] | None = []  # None once it has ended

    def add(self, work: Work) -> Work:
        self._works.append(work)
        self._results += work.result()
        return work

    def defer(self, operation: Operation, *, is_async: bool) -> Work:
        """PyTorch waits for a plain call at once, so that must return."""
        if not self._deferred:
            self._deferred = Operation(operation.device, [])
            self._devices = [operation.device]
        self._deferred.extend(operation)
        self._is_async |= is_async
        return self if is_async else Work(operation.results)

    def end(self, start: Callable[[Operation, bool], Work]) -> None:
        if self._deferred:
            self.add(start(self._deferred, self._is_async))
        jobs, self._at_end, self._deferred = self._at_end, None, None
        for job in jobs or ():
            job()

    def is_completed(self) -> bool:
        return self._at_end is None and all(work.is_completed() for work in self._works)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._at_end is not None:
            raise RuntimeError("a coalesced operation starts only when coalescing has ended")
        return all(work.wait(timeout) for work in self._works)

    def _when_ended(self, report: Report) -> None:
        errors: list[Exception | None] = []

        def note(error: Exception | None) -> None:
            errors.append(error)
            if next(ended) == len(self._works):
                report(next(filter(None, errors), None))

        def ask() -> None:
            for work in self._works:
                work._when_ended(note)
            if not self._works:
                report(None)

        ended = itertools.count(1)
        self._after_end(ask)

    def _settle(self, trigger: Future) -> None:
        if self._devices:  # It is on a stream, and so the last.
            self._after_end(lambda: self._works[-1]._settle(trigger))
        else:
            self._after_end(lambda: Work._settle(self, trigger))

    def _after_end(self, job: Callable[[], None]) -> None:
        if self._at_end is None:
            job()
        else:
            self._at_end.append(job)
