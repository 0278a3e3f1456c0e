"""The C API of dispatch and combine, for ctypes. colld.pytorch.experts is built on it."""

import ctypes
import mmap
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint32, c_void_p

from colld._communicator import Communicator
from colld._interrupt import interruptibly
from colld._library import ON_STREAM, Call, Error, check, fitted, library

ON_HOST = 1
SEND_ONLY, REUSE_ROUTING = 1, 2

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("madvise", ctypes.CDLL(None)))


def ask_for_huge_pages(address: int, size: int) -> None:
    """Faults on a new result's small pages would take longer than the call that fills it."""
    skipped = -address % _HUGE_PAGE
    if size - skipped >= _HUGE_PAGE:
        _madvise(address + skipped, (size - skipped) & -_HUGE_PAGE, mmap.MADV_HUGEPAGE)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *_fields(c_uint32, "flags reserved"),
        *_fields(c_size_t, "expert_count top_k hidden max_tokens row_multiple"),
    )


class DispatchArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *_fields(c_uint32, "flags reserved"),
        *_fields(c_int, "dtype id_dtype"),
        *_fields(c_size_t, "token_count row_capacity scale_count"),
        *_fields(c_void_p, "tokens scales ids handle rows row_scales counts origins"),
    )


class CombineArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("flags", c_uint32),
        ("dtype", c_int),
        *_fields(c_size_t, "token_count row_capacity"),
        *_fields(c_void_p, "rows weights handle tokens"),
    )


class RawExperts:
    """A coll_experts. A stream of None means host memory, where calls block."""

    def __init__(self, comm: Communicator, on_host: bool, *sizes: int) -> None:
        self.comm, self._handle = comm, c_void_p()
        fitting = (fitted(c_size_t, size) for size in sizes)
        options = _Options(ctypes.sizeof(_Options), ON_HOST * on_host, 0, *fitting)
        create = library().coll_experts_create
        self._block(lambda: check(create(comm._open(), byref(options), byref(self._handle))))
        self.handle_bytes: int = library().coll_experts_handle_bytes(self._handle)

    def run(self, args: DispatchArgs | CombineArgs, stream: int | None) -> None:
        args.size = ctypes.sizeof(args)
        name = "coll_dispatch" if isinstance(args, DispatchArgs) else "coll_combine"
        self._call(name, byref(args), stream)

    def receive(self, handle: int, stream: int | None) -> None:
        self._call("coll_experts_receive", handle, stream)

    def repair(self) -> None:
        self._block(lambda: check(library().coll_experts_repair(self._open())))

    def close(self) -> None:
        def destroy() -> None:
            handle, self._handle = self._handle, c_void_p()
            if self.comm._handle:  # Leaving has destroyed it otherwise.
                library().coll_experts_destroy(handle)

        self._block(destroy)

    def _open(self) -> c_void_p:
        self.comm._open()
        if not self._handle:
            raise Error("these Experts are closed")
        return self._handle

    def _call(self, name: str, argument: object, stream: int | None) -> None:
        def call() -> None:
            how = Call(ctypes.sizeof(Call), ON_STREAM * (stream is not None), stream=stream)
            handle = self._open()
            self.comm._places += name != "coll_experts_receive"
            check(getattr(library(), name)(handle, argument, byref(how)))

        if stream is None:
            return self._block(call)
        with self.comm._lock:
            return call()

    def _block(self, job: Callable[[], None]) -> None:
        """Runs it with the lock. Ctrl-C aborts the communicator."""

        def locked() -> None:
            with self.comm._lock:
                job()

        if self.comm._lock._is_owned():  # type: ignore[attr-defined]
            return job()
        try:
            return interruptibly(locked, lambda _: None)
        except KeyboardInterrupt:
            self.comm.abort()
            self.comm.flush()  # It waits for the call, which still uses its tensors.
            raise
