"""Tells a rank that receives from any source which peers have a message for it.

The library has no such receive, and cannot take back one that names a peer. But a send waits for
its receive. So a rank whose send has waited for a moment adds it to a count in the group's store,
and a rank that receives from any source polls its counts there. Other sends never use the store.

It has its own thread, since another user of the store may keep that busy for long.
"""

import collections
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

import colld
from colld.pytorch import threads

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.02


class Notices:
    """note_send() and listen() take one thread at a time."""

    def __init__(self, store: dist.Store, rank: int, size: int, wake: Callable[[], None]) -> None:
        self.sent: dict[int, int] = {}  # by each peer to this rank, as far as is known
        self.error: colld.Error | None = None  # the store's
        self._store, self._rank, self._size, self._wake = store, rank, size, wake
        self._sends: dict[int, tuple[int, colld.Request]] = {}  # their number, and the last
        self._announced: collections.Counter[int] = collections.Counter()
        self._listens = self._runs = self._closed = False
        self._busy = threading.Event()

    def note_send(self, peer: int, header: colld.Request) -> None:
        self._sends[peer] = self._sends.get(peer, (0,))[0] + 1, header
        self._start()

    def listen(self, listens: bool) -> None:
        begins, self._listens = listens and not self._listens, listens
        if begins:
            self._start()

    def close(self) -> None:
        self._closed = True
        self._busy.set()

    def _start(self) -> None:
        if not self._busy.is_set():
            self._busy.set()
        if not self._runs:
            self._runs = True
            threads.start(self._run, self.close)

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._closed and not self.error:
            is_new = self._busy.wait(pause if self._listens else None)
            self._busy.clear()
            pause = _SHORTEST_PAUSE if is_new else min(1.5 * pause, _LONGEST_PAUSE)
            try:
                if is_new:
                    self._announce()
                if self._listens and not self._closed:
                    self._poll()
            except RuntimeError as error:
                text = f"a receive from any source needs the group's store: {error}"
                self.error = colld.Error(text, colld.Status.NETWORK)

    def _announce(self) -> None:
        sends = self._sends.copy().items()
        new = [(peer, *send) for peer, send in sends if send[0] > self._announced[peer]]
        if any(not header.done() for _, _, header in new):
            time.sleep(_SHORTEST_PAUSE)
        for peer, count, header in new:
            if not self._closed and not header.done():
                self._store.add(f"{peer}/{self._rank}", count - self._announced[peer])
                self._announced[peer] = count

    def _poll(self) -> None:
        keys = [f"{self._rank}/{peer}" for peer in range(self._size)]
        for key in () if self.sent else keys:  # A key that does not exist would be waited for.
            self._store.add(key, 0)
        sent = dict(enumerate(map(int, self._store.multi_get(keys))))
        if sent != self.sent:
            self.sent = sent
            self._wake()
