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
from colld._join import comm_options
from colld.pytorch.staging import Staging
from colld.pytorch.work import RequestWork, StreamWork, Work, backend_errors

Options = Any  # one of PyTorch's AllreduceOptions and so on, or None

_Group = TypeVar("_Group", bound="Core")
_Parameters = ParamSpec("_Parameters")


def collective(
    method: Callable[Concatenate[_Group, _Parameters], Work],
) -> Callable[Concatenate[_Group, _Parameters], Work]:
    """A refused call takes one place on each communicator: its device may be what was wrong."""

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


class Operation(Staging):
    """Calls that end together."""

    work: Work

    def __init__(self, comm: colld.Communicator, device: torch.device, timeout: float) -> None:
        super().__init__(device)
        self.comm = comm
        self.how: colld.CallOptions = {"wait": False, "timeout": timeout}
        self.requests: list[colld.Request] = []

    def call(self, method: Callable[..., colld.Request], *args: object, **kwargs: object) -> None:
        self.requests.append(method(*args, **kwargs, **self.how))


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


class Core(dist.ProcessGroup):
    # PyTorch asks the group for its backend, and that for what it supports.
    supports_splitting = supports_coalescing = supports_shrinking = False
    _supports_time_estimate = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        self._name = self._description = ""
        self._timeout = timeout.total_seconds()
        self._gpu: tuple[colld.Communicator, torch.cuda.Stream] | None = None
        with backend_errors():
            self._host = _join(store, rank, size, self._timeout)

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

    def _comms(self) -> list[colld.Communicator]:
        return [self._gpu[0], self._host] if self._gpu else [self._host]

    def abort(self) -> None:
        for comm in self._comms():
            comm.abort()
        self.shutdown()

    def shutdown(self) -> None:
        for comm in self._comms():
            comm.leave()

    # --- Operations ---

    def _seconds(self, options: Options) -> float:
        own: float = getattr(options, "timeout", timedelta()).total_seconds()
        return own if own > 0 else self._timeout

    def _on_gpu(self, device: torch.device) -> tuple[colld.Communicator, torch.cuda.Stream]:
        if not self._gpu:
            options = comm_options({"device": device.index, "timeout": self._timeout})
            comm = self._host._split(0, 0, options)
            assert comm
            self._gpu = comm, torch.cuda.Stream(device)
        if self._gpu[1].device != device:
            raise ValueError(f"this rank of the group uses {self._gpu[1].device}, not {device}")
        return self._gpu

    @contextlib.contextmanager
    def _collective(
        self, device: torch.device, results: list[torch.Tensor], options: Options
    ) -> Iterator[Operation]:
        """The body makes the calls. Afterwards, the operation has its work."""
        with backend_errors():
            comm = self._on_gpu(device)[0] if device.type == "cuda" else self._host
            operation = Operation(comm, device, self._seconds(options))
            if device.type == "cuda":
                yield from self._on_stream(operation, results, options)
            else:
                yield operation
                operation.work = RequestWork(results, device, operation.requests, operation.finish)

    def _on_stream(
        self, operation: Operation, results: list[torch.Tensor], options: Options
    ) -> Iterator[Operation]:
        stream = current = torch.cuda.current_stream(operation.device)
        if getattr(options, "asyncOp", True):
            stream = self._on_gpu(operation.device)[1]
            stream.wait_stream(current)
        operation.how["stream"] = stream.cuda_stream
        try:
            with torch.cuda.device(operation.device), torch.cuda.stream(stream):
                yield operation
                operation.finish()
                operation.work = StreamWork(results, operation.comm)
        finally:  # A refusal may come after copies, or after some calls of a coalesced operation.
            if stream is not current:
                for tensor in operation.given:
                    tensor.record_stream(stream)

    def _transfer(self, tensor: torch.Tensor, peer: int, tag: int, *, sends: bool) -> Work:
        """A request even on a GPU: on a stream, a send would hold up the receive behind it."""
        operation = Operation(self._host, tensor.device, self._timeout)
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

        def finish() -> None:
            if tags[0] != tag and not tensor.is_cuda:  # NCCL ignores tags, but Gloo does not.
                raise colld.Error(
                    f"rank {peer} sent tag {tags[0]} where this rank expects tag {tag}: "
                    "receive in the order of the sends",
                    colld.Status.MISMATCH,
                )
            copies = bool(operation.copies)
            operation.finish()
            if copies and tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).synchronize()

        return RequestWork([tensor], tensor.device, operation.requests, finish)

    def _barrier(self, options: Options) -> Work:
        if self._gpu:  # As with NCCL, the GPU has arrived too.
            torch.cuda.current_stream(self._gpu[1].device).synchronize()
            self._gpu[1].synchronize()
        with self._collective(torch.device("cpu"), [], options) as operation:
            operation.call(operation.comm.barrier)
        if self._gpu:  # Only now, so that the barrier has taken its place.
            with backend_errors():
                self._gpu[0].check()
        return operation.work
