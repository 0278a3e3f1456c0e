"""A process group's communicators, and how an operation gets onto them.

The group joins a communicator on the host at once, for CPU tensors, barriers and transfers. A
program may choose its GPU later, so the first collective on a GPU splits off a second one there.
"""

import array
import contextlib
import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

import colld
from colld.pytorch import shutdown
from colld.pytorch.backlog import Backlog, Pending
from colld.pytorch.gpu import Gpu
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.operation import Operation
from colld.pytorch.staging import copy_out
from colld.pytorch.work import RequestWork, Work, backend_errors

Options = Any  # one of PyTorch's AllreduceOptions and so on, or None

_Group = TypeVar("_Group", bound="Core")
_Parameters = ParamSpec("_Parameters")


def collective(
    method: Callable[Concatenate[_Group, _Parameters], Work],
) -> Callable[Concatenate[_Group, _Parameters], Work]:
    """Counts a refused call on both communicators, since its device may be what was wrong."""

    @functools.wraps(method)
    def counted(self: _Group, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Work:
        before = {comm: comm._refusals for comm in self._comms()}
        try:
            return method(self, *args, **kwargs)
        except BaseException as error:
            for comm in () if _is_failure(error) else self._comms():
                if comm._refusals == before.get(comm, 0):
                    comm._count_refusal()
            raise

    return counted


def _is_failure(error: BaseException) -> bool:
    """One communicator's failure leaves the other as it is."""
    cause = error.__cause__
    return isinstance(cause, colld.Error) and cause.status != colld.Status.INVALID


def _exchange_id(store: dist.Store, rank: int, size: int) -> bytes:
    """The others hear of it if rank 0 has no daemon."""
    if rank == 0:
        try:
            store.set("colld", b"+" + colld.create_id())
        except colld.Error as error:
            store.set("colld", f"-rank 0: {error}")
    answer: bytes = store.get("colld")
    if answer.startswith(b"+"):
        return answer[1:]
    # The last to hear clears the key for a later group. The store may end with rank 0.
    with contextlib.suppress(dist.DistError):
        if store.add("colld-heard", 1) == size:
            store.delete_key("colld")
            store.delete_key("colld-heard")
    raise colld.Error(answer[1:].decode(), colld.Status.DAEMON)


def _join(store: dist.Store, rank: int, size: int, timeout: float) -> colld.Communicator:
    identity = _exchange_id(store, rank, size)
    with contextlib.ExitStack() as on_failure:
        try:
            comm = colld.join_id(identity, rank, size, device=colld.HOST, timeout=timeout)
            on_failure.enter_context(comm)
        finally:
            if rank == 0:  # A later group may use the same store and name, as after a restart.
                store.delete_key("colld")
        comm.barrier()
        on_failure.pop_all()
    return comm


@never_compiled
class Core(dist.ProcessGroup):
    # PyTorch asks the group for its backend, and that for what it supports.
    supports_splitting = supports_coalescing = supports_shrinking = False
    _supports_time_estimate = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        self._name = self._description = ""
        self._timeout = timeout.total_seconds()
        self._gpu: Gpu | None = None
        with backend_errors():
            self._host = _join(store, rank, size, self._timeout)
        self._backlog = Backlog()

    # --- What PyTorch expects of a group, under its C++ and its Python names ---

    def getBackendName(self) -> str:
        return "colld"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        # While it sets a group up, PyTorch takes one with devices for one with a C++ backend, and
        # attaches a flight recorder that cannot work without that.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> "Core":
        return self

    get_backend = _get_backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        if self._gpu:
            self._gpu.watchdog.timeout = self._timeout

    def _comms(self) -> list[colld.Communicator]:
        return [self._gpu.comm, self._host] if self._gpu else [self._host]

    def abort(self) -> None:
        shutdown.abort(self._host, self._backlog, self._gpu)

    def shutdown(self) -> None:
        shutdown.shut_down(self._host, self._backlog, self._gpu)

    # --- Operations ---

    def _seconds(self, options: Options) -> float:
        own: float = getattr(options, "timeout", timedelta()).total_seconds()
        return own if own > 0 else self._timeout

    def _on_gpu(self, device: torch.device) -> Gpu:
        if not self._gpu:
            self._gpu = Gpu(self._host, device, self._timeout)
        if self._gpu.device != device:
            raise ValueError(f"this rank of the group uses {self._gpu.device}, not {device}")
        return self._gpu

    @contextlib.contextmanager
    def _collective(
        self, device: torch.device, results: list[torch.Tensor], options: Options
    ) -> Iterator[Operation]:
        """The body makes the calls. Afterwards, the operation has its work."""
        seconds = self._seconds(options)
        with backend_errors():
            if device.type == "cuda":
                is_async = getattr(options, "asyncOp", True)
                yield from self._on_gpu(device).collective(results, seconds, is_async=is_async)
            else:
                yield from self._on_host(device, results, seconds)

    def _on_host(
        self, device: torch.device, results: list[torch.Tensor], timeout: float
    ) -> Iterator[Operation]:
        operation = Operation(self._host, device, timeout, self._backlog.await_writers)
        yield operation
        finish = functools.partial(copy_out, operation.copies)
        staged = bool(operation.copies)
        pending = Pending(operation.requests, operation.written, finish, staged=staged)
        self._backlog.add_collective(pending)
        operation.work = RequestWork(results, device, self._backlog, pending)

    def _transfer(self, tensor: torch.Tensor, peer: int, tag: int, *, sends: bool) -> Work:
        """A request even on a GPU: on a stream, a send would hold up the receive behind it."""
        operation = Operation(self._host, tensor.device, self._timeout, None)
        buffer = operation.input(tensor) if sends else operation.output(tensor)
        method = self._host.send if sends else self._host.recv
        if tensor.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                raise ValueError("colld cannot capture PyTorch's send and recv in a graph")
            # A request follows the default stream.
            current = torch.cuda.current_stream(tensor.device)
            torch.cuda.default_stream(tensor.device).wait_stream(current)
        tags = array.array("q", [tag])
        with backend_errors(), self._host.group():
            operation.call(method, tags, peer)
            operation.call(method, buffer, peer)

        copies = operation.copies

        def finish() -> None:
            if tags[0] != tag and not tensor.is_cuda:  # NCCL ignores tags, but Gloo does not.
                raise colld.Error(
                    f"rank {peer} sent tag {tags[0]} where this rank expects tag {tag}: "
                    "receive in the order of the sends",
                    colld.Status.MISMATCH,
                )
            copy_out(copies)
            if copies and tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).synchronize()

        pending = Pending(operation.requests, [], finish, staged=bool(copies))
        self._backlog.add_transfer(pending, sends=sends)
        return RequestWork([tensor], tensor.device, self._backlog, pending)

    def _barrier(self, options: Options) -> Work:
        if self._gpu:  # As with NCCL, the GPU has arrived too.
            self._gpu.synchronize()
        with self._collective(torch.device("cpu"), [], options) as operation:
            operation.call(operation.comm.barrier)
        if self._gpu:  # Only now, so that the barrier has taken its place.
            with backend_errors():
                self._gpu.comm.check()
        return operation.work
