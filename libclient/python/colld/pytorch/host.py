"""A group's operations that the host drives: those on CPU tensors, barriers, and some transfers."""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from ctypes import c_int, c_void_p

import torch
import torch.distributed as dist

import colld
from colld._library import SPINS, Call, last_error, milliseconds, unchecked
from colld.pytorch.backlog import Backlog, Pending
from colld.pytorch.join import join, join_in_epoch
from colld.pytorch.matching import Matcher, Transfer
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.operation import Operation, copy
from colld.pytorch.options import Options
from colld.pytorch.shortcut import Shortcut
from colld.pytorch.work import RequestWork, Work, backend_error

_test = unchecked("request_test")


@never_compiled
class TransferWork(RequestWork):
    transfer: Transfer

    def source_rank(self) -> int:
        if self.transfer.peer is None:
            raise RuntimeError("the receive has no source before it has been waited for")
        return self.transfer.peer

    _source_rank = source_rank


class Host:
    """Making it is a collective call."""

    def __init__(
        self, store: dist.Store, rank: int, options: Options, on_failure: Callable[[], None]
    ) -> None:
        ranks, self.timeout = options.global_ranks_in_group, options._timeout.total_seconds()
        how: colld.JoinOptions = {"device": colld.HOST, "timeout": self.timeout}
        how |= {"description": options.description, "global_ranks": ranks}
        if epoch := options.epoch:
            self.comm = options.place or join_in_epoch(epoch, options.key, rank, how)
            identity = epoch.identity_of(options.key)
        else:
            self.comm, identity = join(store, rank, how)
        self.comm._global_ranks = ranks
        self.on_failure = on_failure
        self.backlog = Backlog(on_failure)
        self._store = store
        self._matcher = self._new_matcher(identity)
        # For shortcuts, under the communicator's lock.
        self._request, self._done = c_void_p(), c_int()
        self._call = Call(ctypes.sizeof(Call), request=ctypes.pointer(self._request))
        self._addresses = ctypes.addressof(self._call), ctypes.addressof(self._done)
        self.set_timeout(self.timeout)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self._call.timeout_ms = milliseconds(seconds)

    def close(self) -> None:
        self.backlog.close()
        self._matcher.close()

    def restart(self, identity: bytes) -> None:
        """After a repair. Messages that had been read ahead are dropped."""
        self._matcher.close()
        self._matcher = self._new_matcher(identity)

    def _new_matcher(self, identity: bytes) -> Matcher:
        prefix = f"colld-{hashlib.sha256(identity).hexdigest()[:16]}"
        return Matcher(self.comm, dist.PrefixStore(prefix, self._store))

    def run_shortcut(
        self, shortcut: Shortcut, output: torch.Tensor, tensor: torch.Tensor, is_async: bool
    ) -> Work:
        """No earlier operation may have copies to make."""
        comm, request = self.comm, None
        with comm._lock:
            self._call.flags = 0 if is_async else SPINS
            try:
                comm._places += 1
                status = shortcut[0](comm._handle, *shortcut[1], self._addresses[0])
                if not comm._handle:  # A signal's handler has left it, which frees requests.
                    self._request.value = None
                if not status:
                    status = _test(self._request, self._addresses[1])
                    if self._done.value:
                        self._request.value = None
            finally:  # After Ctrl-C too, the tensors must outlive the call.
                if self._request and comm._handle:
                    request = comm._adopt(self._request, (output, tensor))
        if request:
            return self._track([output], Pending([request], [output], _nothing), is_async)
        if status:
            error = last_error(status)
            raise backend_error(error) from error
        return Work([output])

    def run(self, operation: Operation, is_async: bool, timeout: float | None = None) -> Work:
        for tensor in operation.in_place:
            self.backlog.await_writers(tensor, False)
        for _, tensor in operation.copies_in:
            self.backlog.await_writers(tensor, True)
        requests = operation.start(self.comm, {"wait": False, "timeout": timeout or self.timeout})
        copies = operation.copies_out
        finish = functools.partial(copy, copies)
        pending = Pending(requests, operation.written, finish, staged=bool(copies))
        return self._track(operation.results, pending, is_async)

    def transfer(
        self, tensor: torch.Tensor, peer: int | None, tag: int, *, sends: bool
    ) -> TransferWork:
        operation = Operation(tensor.device, [tensor])
        # A message may be shorter than its tensor, whose rest must then stay as it is.
        buffer = operation.input(tensor) if sends else operation.output(tensor, also_input=True)
        copy(operation.copies_in)
        if tensor.is_cuda:  # A request follows the default stream.
            current = torch.cuda.current_stream(tensor.device)
            torch.cuda.default_stream(tensor.device).wait_stream(current)
        transfer = Transfer(self._matcher, buffer.owner, peer, tag, self.timeout)
        self._matcher.post(transfer, sends=sends)
        copies = operation.copies_out

        def finish() -> None:
            copy(copies)
            if copies and tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).synchronize()

        pending = Pending([transfer], [], finish, staged=bool(copies))
        self.backlog.add_transfer(pending, sends=sends)
        work = TransferWork([tensor], self.backlog, pending)
        work.transfer, work._devices = transfer, [tensor.device] if tensor.is_cuda else None
        return work

    def _track(self, results: list[torch.Tensor], pending: Pending, is_async: bool) -> Work:
        self.backlog.add_collective(pending)
        work = RequestWork(results, self.backlog, pending)
        if not is_async:
            work.wait()
        return work


def _nothing() -> None:
    pass
