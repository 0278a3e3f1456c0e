"""The arrays of calls on streams, which the GPU uses after the calls have returned."""

import contextlib
from collections import deque
from collections.abc import Iterator
from ctypes import c_uint64, c_void_p
from typing import NamedTuple

from colld._library import library


class _Launch(NamedTuple):
    after: int
    until: int
    arrays: list[object]


class HeldArrays:
    """The communicator's lock is held for all methods."""

    def __init__(self, handle: c_void_p) -> None:
        self._handle = handle
        self._starting: list[object] | None = None
        self._enqueued: deque[_Launch] = deque()
        self._captured: list[object] = []  # a graph may be replayed until the rank leaves

    @contextlib.contextmanager
    def launch(self, *arrays: object) -> Iterator[None]:
        """Surrounds a call or a group. A group's calls are enqueued only at its end."""
        if self._starting is not None:
            self._starting += arrays
            yield
            return
        before, after = (c_uint64 * 2)(), (c_uint64 * 2)()
        had_failed = library().colld_stream_marks(self._handle, before)
        starting = self._starting = list(arrays)
        try:
            yield
        finally:
            self._starting = None
            if starting and not had_failed:
                library().colld_stream_marks(self._handle, after)
                if after[1] != before[1]:
                    self._captured += starting
                else:  # Not during a capture, which freeing GPU memory would break.
                    self._enqueued.append(_Launch(before[0], after[0], starting))
                    self.release(most_unfinished=2)

    def release(self, most_unfinished: int | None = None) -> None:
        """Frees the arrays of finished calls. The others move to the back, to hide none."""
        for _ in range(len(self._enqueued)):
            if most_unfinished == 0 or not self._enqueued:
                return
            oldest = self._enqueued[0]
            if library().colld_streams_passed(self._handle, oldest.after, oldest.until):
                self._enqueued.popleft()
            else:
                self._enqueued.rotate(-1)
                most_unfinished = most_unfinished and most_unfinished - 1

    def release_enqueued(self) -> None:
        """For when the streams have passed all calls, failed ones too."""
        self._enqueued.clear()

    def clear(self) -> None:
        self._enqueued.clear()
        self._captured.clear()
