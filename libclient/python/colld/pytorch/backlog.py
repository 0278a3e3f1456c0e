"""The operations that the host drives, from their start until their outputs are in place.

The library moves a request along by itself, but an output that is a list, or is not contiguous,
must then be copied out of its staging buffer. A program need not keep an operation's Work, so the
group's backlog owns that step. Every wait does it for all operations that have ended, and a thread
does it where nobody waits.
"""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

import colld
from colld.pytorch import threads

_SWEEP_SECONDS = 0.02


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of the first byte and the last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() - 1


class Request(Protocol):
    """As colld.Request."""

    def done(self) -> bool: ...

    def wait(self, timeout: float | None = None) -> None: ...


class Pending:
    """One operation. `copy_out` runs once, after all of its requests have succeeded."""

    def __init__(
        self,
        requests: Sequence[Request],
        outputs: list[torch.Tensor],
        copy_out: Callable[[], None],
        *,
        staged: bool = False,
    ) -> None:
        self.staged = staged
        self.error: Exception | None = None
        self._requests = requests
        self._outputs = outputs
        self._copy_out: Callable[[], None] | None = copy_out
        self._reports: list[Callable[[Exception | None], None]] = []
        self._lock = threading.Lock()

    def done(self) -> bool:
        return all(request.done() for request in self._requests)

    def await_requests(self, timeout: float | None = None) -> None:
        """Raises only a TimeoutError. The operation's own error is kept for its Work."""
        for request in self._requests:
            try:
                request.wait(timeout)
            except colld.Error as error:
                self.error = self.error or error

    def finish(self) -> None:
        self.await_requests()
        with self._lock:
            try:
                if self._copy_out and not self.error:
                    self._copy_out()
            except RuntimeError as error:
                self.error = error
            self._copy_out = None
            reports, self._reports = self._reports, []
        for report in reports:
            report(self.error)

    def when_finished(self, report: Callable[[Exception | None], None]) -> None:
        with self._lock:
            if self._copy_out:
                return self._reports.append(report)
        return report(self.error)

    def writes(self, tensor: torch.Tensor) -> bool:
        """May say so too of a tensor that only lies between the elements of the outputs."""
        written = tensor.numel() and self._spans.get(tensor.untyped_storage().data_ptr())
        if not written:
            return False
        first, last = _span(tensor)
        return first <= written[1] and written[0] <= last

    @functools.cached_property
    def _spans(self) -> dict[int, tuple[int, int]]:
        """By storage, so that a long list of outputs takes one look-up."""
        spans: dict[int, tuple[int, int]] = {}
        for tensor in filter(torch.numel, self._outputs):
            storage, (first, last) = tensor.untyped_storage().data_ptr(), _span(tensor)
            known = spans.get(storage, (first, last))
            spans[storage] = min(first, known[0]), max(last, known[1])
        return spans


class Backlog:
    """Any thread may use it. Collectives end in the order of their start, and transfers in any."""

    def __init__(self, on_failure: Callable[[], None]) -> None:
        self._on_failure = on_failure
        self._collectives: collections.deque[Pending] = collections.deque()
        self._transfers: dict[Pending, bool] = {}  # whether each one sends
        self.staged: dict[Pending, None] = {}  # those that have copies to make, of both kinds
        self._lock = threading.Lock()
        self._busy = threading.Event()
        self._closed = False
        threads.start(self._sweep, self.close)

    def add_collective(self, pending: Pending) -> None:
        if pending.staged:
            self.staged[pending] = None
        self._collectives.append(pending)
        self._wake()

    def add_transfer(self, pending: Pending, *, sends: bool) -> None:
        if pending.staged:
            self.staged[pending] = None
        self._transfers[pending] = sends
        self._wake()

    def finish(self, pending: Pending, timeout: float | None = None) -> None:
        """Waits for the operation, and puts its outputs in place after those of earlier ones."""
        pending.await_requests(timeout)
        self.collect()
        self._retire(pending)

    def await_writers(self, tensor: torch.Tensor, copies_in: bool) -> None:
        """Waits for the collectives whose output a new one is about to use.

        The library keeps the order of calls on their own buffers, but knows nothing of our copies.
        """
        if copies_in or self.staged:
            for earlier in self._collectives.copy():
                if (copies_in or earlier.staged) and earlier.writes(tensor):
                    self.finish(earlier)

    def drain(self, timeout: float | None = None, *, receives: bool) -> bool:
        """Waits for the collectives and sends, and perhaps the receives. False after a time-out."""
        transfers = [one for one, sends in self._transfers.copy().items() if sends or receives]
        deadline = None if timeout is None else time.monotonic() + timeout
        with contextlib.suppress(TimeoutError):
            for pending in (*self._collectives.copy(), *transfers):
                self.finish(pending, deadline and deadline - time.monotonic())
            return True
        return False

    def collect(self) -> None:
        """Puts the outputs of what has ended in place."""
        self._collect(self.staged)

    def close(self) -> None:
        self._closed = True
        self._busy.set()

    def _wake(self) -> None:
        if not self._busy.is_set():
            self._busy.set()

    def _retire(self, pending: Pending) -> None:
        pending.finish()
        if isinstance(pending.error, colld.Error):
            self._on_failure()
        self._transfers.pop(pending, None)
        self.staged.pop(pending, None)
        with self._lock:
            if self._oldest() is pending:
                self._collectives.popleft()

    def _oldest(self) -> Pending | None:
        try:
            return self._collectives[0]
        except IndexError:
            return None

    def _collect(self, candidates: dict[Pending, Any]) -> None:
        """Retires the collectives that have ended, and such transfers among the candidates."""
        while (oldest := self._oldest()) and oldest.done():
            self._retire(oldest)
        for pending in candidates.copy():
            if pending in self._transfers and pending.done():
                self._retire(pending)

    def _sweep(self) -> None:
        """It polls, since waking it for each operation would slow the short ones."""
        while not self._closed:
            self._busy.wait()
            time.sleep(_SWEEP_SECONDS)
            self._busy.clear()
            self._collect(self._transfers)
            if self._collectives or self._transfers:
                self._busy.set()
