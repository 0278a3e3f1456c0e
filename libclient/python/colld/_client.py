"""The process's connection to colld.

Communicators and allocations hold it, and the last to let go disconnects, since a daemon neither
drains nor restarts itself while it has a client.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from ctypes import byref, c_void_p

from colld import _private_daemon
from colld._library import ID_BYTES, Status, check, library


class Client:
    """It counts its users itself, since a traceback can keep any object alive."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        if _private_daemon.is_wanted():
            _private_daemon.connect(self._connect)
        else:
            self._connect(None)
        self._owner = os.getpid()
        self._lock = threading.RLock()  # The garbage collector may free an allocation anywhere.
        self._users = 1

    def _connect(self, socket: bytes | None) -> None:
        check(library().coll_connect(socket, byref(self.handle)))

    def hold(self) -> bool:
        """Fails after the last release, and in a forked child."""
        if self._owner != os.getpid():
            return False
        with self._lock:
            self._users += self._users > 0
            return self._users > 0

    def release(self) -> None:
        if self._owner != os.getpid():
            return
        with self._lock:
            self._users -= 1
            last = not self._users
        if last:
            library().coll_disconnect(self.handle)

    def is_lost(self) -> bool:
        """Creating an id needs a reply from the daemon, and has no side effects."""
        status: int = library().coll_id_create(self.handle, ctypes.create_string_buffer(ID_BYTES))
        return status == Status.DAEMON


_newest: Client | None = None
_opening: dict[int, threading.Lock] = {}  # by process, since a fork may copy a held lock


@contextlib.contextmanager
def connected() -> Iterator[Client]:
    """Holds the process's client, or a new one if that has lost its daemon."""
    global _newest
    with contextlib.ExitStack() as held:
        with _opening.setdefault(os.getpid(), threading.Lock()):
            client = _newest if _newest and _newest.hold() else None
            if client:
                held.callback(client.release)
            if not client or client.is_lost():
                client = _newest = Client()
                held.callback(client.release)
        yield client
