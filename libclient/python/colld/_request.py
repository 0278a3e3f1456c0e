"""An operation in flight."""

import math
import os
import select
import threading
import time
from ctypes import byref, c_int, c_void_p

from colld._library import Error, check, last_error, library

# A test moves the operation along in this thread, which spares a short one two wake-ups.
_SPIN_SECONDS = 200e-6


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
            if waited > _SPIN_SECONDS:
                self._sleep(None if timeout is None else timeout - waited)
        if self._error:
            raise self._error

    def _sleep(self, seconds: float | None) -> None:
        with self._lock:
            if not self._handle:
                return
            own = c_int()
            check(library().coll_request_fd(self._handle, byref(own)))
            descriptor = os.dup(own.value)  # Another thread may free the request's.
        try:
            poll = select.poll()
            poll.register(descriptor, select.POLLIN)
            poll.poll(None if seconds is None else math.ceil(1000 * min(seconds, 3600)))
        finally:
            os.close(descriptor)
