"""How a group ends: after its operations, or without them if the program has given them up."""

import contextlib
import sys
import threading

import colld
from colld.pytorch import threads
from colld.pytorch.backlog import Backlog
from colld.pytorch.gpu import Gpu
from colld.pytorch.watchdog import warn

# For operations that the program has given up, but that are about to end anyway.
_GRACE_SECONDS = 0.5


def shut_down(host: colld.Communicator, backlog: Backlog, gpu: Gpu | None) -> None:
    """Peers need this rank's collectives and sends, but a receive posted ahead may never end."""
    clean = not _is_handling_an_exception()
    if gpu and clean:
        gpu.watchdog.finish()
    elif gpu:
        gpu.watchdog.dismiss()
        if not _flushes_soon(gpu.comm):
            _give_up(gpu.comm)
    if clean:
        backlog.drain(receives=False)
    if not backlog.drain(_GRACE_SECONDS, receives=True):
        _give_up(host)
    _leave(host, backlog, gpu, None if clean else _GRACE_SECONDS)


def abort(host: colld.Communicator, backlog: Backlog, gpu: Gpu | None) -> None:
    if gpu:
        gpu.watchdog.dismiss()
        gpu.comm.abort()
    host.abort()
    _leave(host, backlog, gpu, _GRACE_SECONDS)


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


def _give_up(comm: colld.Communicator) -> None:
    warn(f"rank {comm.rank} destroys its group: operations that have not ended have no result")
    comm.abort()


def _leave(
    host: colld.Communicator, backlog: Backlog, gpu: Gpu | None, timeout: float | None
) -> None:
    """Freeing GPU memory waits for every stream, and the next group to be aborted may hold one."""
    backlog.drain(receives=True)
    backlog.close()
    for comm in [host, gpu.comm] if gpu else [host]:
        if timeout is None:
            comm.leave()
        else:
            threads.start(comm.leave).join(timeout)
