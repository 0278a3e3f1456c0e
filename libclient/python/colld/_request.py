"""An operation in flight."""

import contextlib
import math
import os
import select
import threading
import time
from collections.abc import Iterable
from ctypes import byref, c_int, c_void_p

from colld._library import Error, check, last_error, library

# A test moves the operation along in this thread, which spares a short one two wake-ups.
SPIN_SECONDS = 200e-6


class Request:
    """Any thread may wait. No wait holds the communicator's lock, so signals get through too."""

    def __init__(self, lock: threading.RLock, arrays: object) -> None:
        self._lock = lock
        self._arrays = arrays
        self._handle = c_void_p()
        self._error: Error | None = None

    def done(self) -> bool:
        """Whether the operation has ended, well or not."""
        with self._lock:
            if self._handle:
                done = c_int()
                status = library().coll_request_test(self._handle, byref(done))
                if not done.value:
                    check(status)
                    return False
                self._error = last_error(status) if status else None
                self._handle.value = self._arrays = None
            return True

    def wait(self, timeout: float | None = None) -> None:
        """Raises the operation's Error. After a TimeoutError, the operation is still going on."""
        start = time.monotonic()
        while not self.done():
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"the operation has not ended after {timeout} s")
            if waited > SPIN_SECONDS:
                await_any([self], None if timeout is None else timeout - waited)
        if self._error:
            raise self._error

    def _descriptor(self) -> int | None:
        """A copy, since another thread may free the request's own. None if it has ended."""
        with self._lock:
            if not self._handle:
                return None
            own = c_int()
            check(library().coll_request_fd(self._handle, byref(own)))
            return os.dup(own.value)


def await_any(requests: Iterable[Request], seconds: float | None, *others: int) -> None:
    """Sleeps until a request has ended, another descriptor is readable, or the time is over."""
    poll = select.poll()
    for other in others:
        poll.register(other, select.POLLIN)
    with contextlib.ExitStack() as opened:
        for request in requests:
            if (descriptor := request._descriptor()) is None:
                return
            opened.callback(os.close, descriptor)
            poll.register(descriptor, select.POLLIN)
        poll.poll(None if seconds is None else math.ceil(1000 * min(seconds, 3600)))
