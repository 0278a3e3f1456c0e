"""The backend's threads that use PyTorch, and how they end."""

import atexit
import os
import threading
import time
from collections.abc import Callable

_EXIT_WAIT_SECONDS = 1.0

_running: dict[threading.Thread, Callable[[], None] | None] = {}
os.register_at_fork(after_in_child=_running.clear)


def start(job: Callable[[], None], stop: Callable[[], None] | None = None) -> threading.Thread:
    """When Python ends, it calls `stop` and gives the job a moment to return."""

    def run() -> None:
        try:
            job()
        finally:
            _running.pop(thread, None)

    thread = threading.Thread(target=run, name="colld", daemon=True)
    _running[thread] = stop
    thread.start()
    return thread


@atexit.register
def await_all() -> None:
    """A thread that is still in PyTorch's C++ when Python ends would abort the process."""
    running = _running.copy()
    for stop in filter(None, running.values()):
        stop()
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    for thread in filter(threading.Thread.is_alive, running):
        thread.join(max(0, deadline - time.monotonic()))
