"""A POSIX timer that ends the process unless it is reset in time.

The watchdog is a Python thread. It cannot run while a thread that holds the GIL waits for a stream,
which is what a failed call may bring about. A signal needs no GIL.
"""

import ctypes
import os
import signal
import time
from ctypes import byref, c_int, c_long, c_void_p

_LONGEST_SECONDS = 2**31 - 1


class _SignalEvent(ctypes.Structure):
    """A struct sigevent. Zeros ask for a signal, and it is padded to at least its 64 bytes."""

    _fields_ = (("value", c_void_p), ("number", c_int), ("rest", c_int * 14))


class Heartbeat:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL("librt.so.1", use_errno=True)
        self._timer = c_void_p()
        event = _SignalEvent(number=signal.SIGABRT)
        if self._libc.timer_create(time.CLOCK_MONOTONIC, byref(event), byref(self._timer)):
            reason = os.strerror(ctypes.get_errno())
            raise OSError(f"colld cannot create its watchdog's timer: {reason}")

    def beat(self, seconds: float) -> None:
        """The next beat must come within this time."""
        whole, part = divmod(min(seconds, _LONGEST_SECONDS), 1)
        once = (c_long * 4)(0, 0, int(whole), int(part * 1e9))  # a struct itimerspec
        self._libc.timer_settime(self._timer, 0, once, None)

    def close(self) -> None:
        self._libc.timer_delete(self._timer)
