"""How a group ends: after its operations, or without them if the program has given them up."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable

import colld
from colld._library import library
from colld.pytorch import threads
from colld.pytorch.gpu import Gpu
from colld.pytorch.host import Host
from colld.pytorch.watchdog import give_up

# For operations that the program has given up, but that are about to end anyway.
_GRACE_SECONDS = 0.5


def shut_down(host: Host, gpu: Gpu | None) -> None:
    """Peers need this rank's collectives and sends, but a receive posted ahead may never end."""
    clean = not _is_handling_an_exception()
    if gpu and clean:
        gpu.watchdog.finish()
    elif gpu:
        gpu.watchdog.dismiss()
        if not _flushes_soon(gpu.comm):
            give_up(gpu.comm)
    if clean:
        host.backlog.drain(receives=False)
    if not host.backlog.drain(_GRACE_SECONDS, receives=True):
        give_up(host.comm)
    _leave(host, gpu, None if clean else _GRACE_SECONDS)


def abort(host: Host, gpu: Gpu | None) -> None:
    if gpu:
        gpu.watchdog.dismiss()
        gpu.comm.abort()
    host.comm.abort()
    _leave(host, gpu, _GRACE_SECONDS)


def _is_handling_an_exception() -> bool:
    """In an `except` or `finally` block, or in an exit handler after an uncaught one."""
    error = sys.exception() or getattr(sys, "last_value", None)
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _flushes_soon(comm: colld.Communicator) -> bool:
    """False too if it has failed, since a failed call may still hold its stream."""
    flushed = threading.Event()

    def flush() -> None:
        comm.flush()
        with contextlib.suppress(colld.Error):
            comm.check()
            flushed.set()

    threads.start(flush).join(_GRACE_SECONDS)
    return flushed.is_set()


def _leave(host: Host, gpu: Gpu | None, timeout: float | None) -> None:
    host.backlog.drain(receives=True)
    host.close()
    library().colld_lend_begin()
    try:
        for comm in [host.comm, gpu.comm] if gpu else [host.comm]:
            if timeout is None:
                comm._leave_first(_free_soon)
            else:
                threads.start(functools.partial(comm._leave_first, operator.call)).join(timeout)
    finally:
        library().colld_lend_end()


def _free_soon(free: Callable[[], None]) -> None:
    """Freeing GPU memory waits for every stream, and another group's receive may hold one."""
    try:
        thread = threads.start(free)
    except RuntimeError:  # Python is ending.
        return free()
    return thread.join(_GRACE_SECONDS)
