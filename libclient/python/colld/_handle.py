"""A communicator's life: its locks, its requests, its failure and its end."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_void_p
from typing import Concatenate, ParamSpec, Self, TypeVar

from colld import _library
from colld._client import Client
from colld._held import HeldArrays
from colld._interrupt import interruptibly
from colld._library import Call, Error, Status, check, encoded, fitted, library, milliseconds
from colld._request import Request

_EXIT_WAIT_SECONDS = 1.0

_Handle = TypeVar("_Handle", bound="Handle")
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def rank_name(global_ranks: Sequence[int], rank: int) -> str:
    """As in the library's messages."""
    return f"rank {rank}" if global_ranks[rank] == rank else f"global rank {global_ranks[rank]}"


def _blocking(
    method: Callable[Concatenate[_Handle, _Parameters], _Result],
) -> Callable[Concatenate[_Handle, _Parameters], _Result]:
    """Ctrl-C aborts the communicator, since the library cannot take such a call back."""

    @functools.wraps(method)
    def call(self: _Handle, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        # In a group, or in a signal's handler, no other thread could have the lock.
        if self._lock._is_owned():  # type: ignore[attr-defined]
            return method(self, *args, **kwargs)
        try:
            return interruptibly(lambda: method(self, *args, **kwargs), _discard_any)
        except KeyboardInterrupt:
            self.abort()
            raise

    return call


def _shrink_options(
    exclude: Sequence[int], allow_minority: bool, timeout: float | None
) -> _library.ShrinkOptions:
    return _library.ShrinkOptions(
        size=ctypes.sizeof(_library.ShrinkOptions),
        flags=_library.ALLOW_MINORITY * allow_minority,
        exclude=(c_int * len(exclude))(*(fitted(c_int, rank) for rank in exclude)),
        exclude_count=len(exclude),
        timeout_ms=milliseconds(timeout),
    )


def _discard_any(result: object) -> None:
    if isinstance(result, Handle):
        result._discard()


def collective(
    method: Callable[Concatenate[_Handle, _Parameters], _Result],
) -> Callable[Concatenate[_Handle, _Parameters], _Result]:
    """A call that ends before it reaches the library still takes its place in the order."""

    @functools.wraps(method)
    def counted(self: _Handle, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        places = self._places
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            if self._places == places:
                self._count_refusal()
            raise

    return counted


class Handle:
    """Threads may share it, but all ranks must make their collective calls in one order."""

    def __init__(self, handle: c_void_p, client: Client) -> None:
        client.hold()
        self._client = client
        self.rank: int = library().coll_comm_rank(handle)
        self.size: int = library().coll_comm_size(handle)
        self._global_ranks: Sequence[int] = range(self.size)  # for the backend's messages
        self._handle = handle
        self._lock = threading.RLock()  # the library takes one thread at a time
        self._handle_lock = threading.Lock()  # keeps the handle valid in abort() and check()
        self._requests: dict[Request, None] = {}  # oldest first
        self._held = HeldArrays(handle)
        self._holds_arrays = True  # False if their allocator already follows the streams
        self._deferred: list[Request] | None = None  # the waits of an open group
        self._last_error: Error | None = None  # what it had failed with when it was left
        self._places = self._refusals = 0  # collectives so far, and those that did not start
        self._transfers = threading.local()  # .count: this thread's that reached the library
        _joined.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and not all(request.done() for request in list(self._requests)):
            self.abort()
        self.leave()

    def check(self) -> None:
        """Raises the Error that the communicator has failed with, if it has."""
        with self._handle_lock:
            if self._handle:
                check(library().coll_comm_error(self._handle))
            elif self._last_error:
                raise self._last_error

    @_blocking
    def flush(self) -> None:
        """Waits for this rank's operations, on streams too. check() says how they ended."""
        with self._lock:
            if self._handle:
                library().coll_comm_flush(self._handle)
                self._held.release()

    def abort(self) -> None:
        """Fails the communicator on every rank, and waits for nobody."""
        with self._handle_lock:
            if self._handle:
                check(library().coll_comm_abort(self._handle))

    @_blocking
    def leave(self) -> None:
        """Waits for this rank's operations, and frees the communicator, failed or not."""
        with self._lock:
            if handle := self._detach():
                check(library().coll_comm_leave(handle))
                self._release()

    @collective
    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Ranks with one colour form a communicator, in the order of their keys."""
        return self._split(_library.NO_COLOR if color is None else color, key, None)

    @_blocking
    def shrink(
        self,
        exclude: Sequence[int] = (),
        *,
        allow_minority: bool = False,
        timeout: float | None = None,
    ) -> Self:
        """A communicator of the ranks that are alive and not excluded."""
        options, survivors = _shrink_options(exclude, allow_minority, timeout), c_void_p()
        with self._lock:
            check(library().coll_comm_shrink(self._open(), byref(options), byref(survivors)))
            return type(self)(survivors, self._client)

    @_blocking
    def repair(
        self,
        name: str | None = None,
        exclude: Sequence[int] = (),
        *,
        allow_minority: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Mends it in place. Spares that wait under `name` take the lost ranks' numbers."""
        options = _shrink_options(exclude, allow_minority, timeout)
        with self._lock:
            check(library().coll_comm_repair(self._open(), encoded(name), byref(options)))
            self._held.release_enqueued()

    @_blocking
    def grow(self, name: str, spares: int = 1) -> Self:
        """A communicator with so many more ranks, which wait under `name`."""
        grown = c_void_p()
        with self._lock:
            check(library().coll_comm_grow(self._open(), encoded(name), spares, None, byref(grown)))
            return type(self)(grown, self._client)

    @contextlib.contextmanager
    def group(self) -> Iterator[None]:
        """The calls inside start together at the end, which waits for those that would wait."""
        with self._lock, self._holding():
            outer = self._deferred
            waits = self._deferred = [] if outer is None else outer
            refusals = self._refusals
            library().coll_group_start()
            try:
                yield
            finally:
                self._deferred = outer
                status = library().coll_group_end()
            if status == Status.INVALID and self._refusals != refusals:
                raise Error("a call in the group was refused")
            check(status)
        for request in waits if outer is None else ():
            request.wait()

    @_blocking
    def _leave_first(self, run: Callable[[Callable[[], None]], None]) -> None:
        """Gives the freeing to `run`, since that waits for other communicators' GPU calls."""

        def free() -> None:
            library().colld_comm_discard(handle, None, None)
            self._release()

        if handle := self._detach():
            library().colld_comm_depart(handle, False)
            run(free)

    def _detach(self) -> c_void_p | None:
        """Waits for this rank's operations. The caller must then free the handle."""
        with self._lock:
            if not self._handle:
                return None
            if self._deferred is not None:
                raise Error("cannot leave a communicator inside its group()")
            if status := library().coll_comm_flush(self._handle):
                self._last_error = _library.last_error(status)
            for request in self._requests:
                request.done()
            self._requests.clear()
            _joined.discard(self)
            with self._handle_lock:
                handle, self._handle = self._handle, c_void_p()
            return handle

    def _release(self) -> None:
        self._held.clear()
        self._client.release()

    def _rank_name(self, rank: int) -> str:
        return rank_name(self._global_ranks, rank)

    def _discard(self) -> None:
        """For a rank that has given its join up: the others must not wait for it."""
        self.abort()
        self.leave()

    def _holding(self, *arrays: object) -> contextlib.AbstractContextManager[None]:
        holds = self._holds_arrays and self._handle
        return self._held.launch(*arrays) if holds else contextlib.nullcontext()

    def _open(self) -> c_void_p:
        if not self._handle:
            raise Error("this rank has left the communicator")
        return self._handle

    @_blocking
    def _split(self, color: int, key: int, options: _library.CommOptions | None) -> Self | None:
        part = c_void_p()
        with self._lock:
            given = byref(options) if options else None
            self._submit("coll_comm_split", color, key, given, byref(part))
            return type(self)(part, self._client) if part else None

    def _submit(self, name: str, *arguments: object) -> None:
        """The library gives a place to every call that reaches it, even one it refuses."""
        function, handle = getattr(library(), name), self._open()
        is_transfer = name in ("coll_send", "coll_recv")
        self._take_places(1, is_transfer=is_transfer)
        try:
            status = function(handle, *arguments)
        except ctypes.ArgumentError:
            self._take_places(-1, is_transfer=is_transfer)
            raise
        self._refusals += not is_transfer and status != 0
        check(status)

    def _take_places(self, count: int, *, is_transfer: bool) -> None:
        if is_transfer:
            self._transfers.count = self._transfer_places() + count
        else:
            self._places += count

    def _transfer_places(self) -> int:
        return getattr(self._transfers, "count", 0)

    @contextlib.contextmanager
    def _transfer(self, name: str, peer: int) -> Iterator[None]:
        """What @collective does, for a send or a receive. Without a valid peer it has no place."""
        places = self._transfer_places()
        try:
            yield
        except BaseException:
            if self._transfer_places() == places:
                refused = Call(ctypes.sizeof(Call), reserved=1)
                with self._lock, contextlib.suppress(Error, ctypes.ArgumentError):
                    self._submit(f"coll_{name}", None, 0, 0, peer, byref(refused))
            raise

    def _count_refusal(self) -> None:
        """Has the library refuse a call too, so that the peers' call cannot pair with our next."""
        with self._lock, contextlib.suppress(Error):
            self._submit("coll_barrier", byref(Call(ctypes.sizeof(Call), reserved=1)))

    def _start(
        self, name: str, arguments: Sequence[object], call: Call, arrays: object, wait: bool
    ) -> Request:
        if call.flags & _library.ON_STREAM:
            with self._lock, self._holding(arrays):
                if self._deferred is None:
                    self._forget_finished()
                self._submit(name, *arguments, byref(call))
            return Request(self._lock, None)
        request = Request(self._lock, arrays)
        call.flags |= _library.SPINS * wait
        call.request = ctypes.pointer(request._handle)
        with self._lock:
            if self._deferred is None:
                self._forget_finished()
            self._submit(name, *arguments, byref(call))
            if request._handle:
                self._requests[request] = None
            if wait and self._deferred is not None:
                self._deferred.append(request)
                return request
        if wait:
            request.wait()
        return request

    def _adopt(self, handle: c_void_p, arrays: object) -> Request:
        """Takes over a request that the caller has started. The lock is held."""
        request = Request(self._lock, arrays)
        request._handle.value, handle.value = handle.value, None
        self._forget_finished()
        self._requests[request] = None
        return request

    def _forget_finished(self) -> None:
        # Those that go on move to the back, so that one slow receive hides no others.
        while self._requests:
            oldest = next(iter(self._requests))
            del self._requests[oldest]
            if not oldest.done():
                self._requests[oldest] = None
                return


_joined: set[Handle] = set()
os.register_at_fork(after_in_child=_joined.clear)


@atexit.register
def _leave_all() -> None:
    """To its peers, a rank that ends without leaving has died. So has one with an exception."""
    if hasattr(sys, "last_value"):
        return
    with contextlib.suppress(Error, TimeoutError):
        for handle in list(_joined):
            for request in list(handle._requests):
                request.wait(_EXIT_WAIT_SECONDS)
            handle.leave()
