"""A group: its communicators, and how an operation gets onto them.

The group joins a communicator on the host at once, for CPU tensors and barriers. A program may
choose its GPU later, so the first collective on a GPU splits off a second one there. A send or a
receive involves only two ranks, and so cannot do that: until then, the host drives those.
"""

import array
import collections
import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist

import colld
from colld.pytorch import shutdown
from colld.pytorch.batch import Batch
from colld.pytorch.epoch import Epoch
from colld.pytorch.gpu import Gpu
from colld.pytorch.host import Host
from colld.pytorch.monitored import monitored_barrier
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.operation import Operation
from colld.pytorch.options import Options, of_creator
from colld.pytorch.shortcut import Shortcut
from colld.pytorch.work import Work, backend_errors

Opts = Any  # one of PyTorch's AllreduceOptions and so on, or None

_Group = TypeVar("_Group", bound="Core")
_Parameters = ParamSpec("_Parameters")
_Method = Callable[Concatenate[_Group, _Parameters], Work]

_GPU_TAG = -(2**32)  # NCCL ignores tags, and programs' have 32 bits.
_NO_TIMEOUT = timedelta()
_NEW = 2  # a spare's answer, where the others say whether they have a GPU's communicator
_is_profiled = torch._C._autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack


def operation(
    label: str, *, is_collective: bool = True
) -> Callable[[_Method[_Group, _Parameters]], _Method[_Group, _Parameters]]:
    """Counts a call, refused or not, and shows it to PyTorch's instruments under this label."""

    def decorate(method: _Method[_Group, _Parameters]) -> _Method[_Group, _Parameters]:
        @functools.wraps(method)
        def call(self: _Group, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Work:
            places = self._host.comm._places, self._gpu.comm._places if self._gpu else 0
            self._sequence_number += is_collective
            try:
                if not _is_profiled() and not _dispatch_modes():
                    return method(self, *args, **kwargs)
                run = functools.partial(method, self, *args, **kwargs)
                return self._observe(label, method.__name__, run, [*args, *kwargs.values()])
            except BaseException as error:
                self._refuse(error, places if is_collective else ())
                raise

        return call

    return decorate


def _is_failure(error: BaseException) -> bool:
    cause = error.__cause__
    return isinstance(cause, colld.Error) and cause.status != colld.Status.INVALID


def _seconds(opts: Opts) -> float | None:
    own: timedelta = getattr(opts, "timeout", _NO_TIMEOUT)
    return own.total_seconds() if own > _NO_TIMEOUT else None


@never_compiled
class Core:
    supports_splitting = True
    supports_shrinking = _supports_time_estimate = False

    def __init__(self, store: dist.Store, rank: int, options: Options) -> None:
        self._options = options
        self._rank, self._size = rank, len(options.global_ranks_in_group)
        self._sequence_number = 0
        self._gpu: Gpu | None = None
        self._batch: Batch | None = None
        # By peer, and whether they send. Before the GPU's communicator exists, the transfers on the
        # GPU so far. Afterwards, how many of the peer's from that time this rank has yet to meet.
        self._host_driven: collections.Counter[tuple[int, bool]] = collections.Counter()
        with backend_errors():
            self._host = Host(store, rank, options, self._note_failure)
            if (epoch := options.epoch) and (options.place or options.key in epoch.vacant):
                epoch.vacant.discard(options.key)
                self._resume(epoch, is_new=True)

    # --- What PyTorch expects of a backend, under its C++ and its Python names ---

    def getBackendName(self) -> str:
        return "colld"

    @property
    def options(self) -> Options:
        return self._options

    @property
    def supports_coalescing(self) -> bool:
        """If so, batch_isend_irecv() returns one Work, as with NCCL, and not one for each call."""
        return self._gpu is not None

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def set_timeout(self, timeout: timedelta) -> None:
        self._host.set_timeout(timeout.total_seconds())
        self._options._timeout = timeout
        if self._gpu:
            self._gpu.set_timeout(timeout.total_seconds())

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """It starts from 0 on every rank."""

    def get_error(self) -> object:
        kinds = torch._C._distributed_c10d.ErrorType
        if not (error := self._error()):
            return kinds.SUCCESS
        return kinds.TIMEOUT if error.status == colld.Status.TIMEOUT else kinds.COMM_ERROR

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type == "cuda":
            with backend_errors():
                self._on_gpu(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group involves only its own ranks."""

    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._batch = self._batch or Batch()

    def end_coalescing(self, device: torch.device | None = None) -> Work:
        batch, self._batch = self._batch or Batch(), None
        with backend_errors():
            batch.end(lambda joint, is_async: self._on_gpu(joint.device).run(joint, is_async))
        return batch

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def abort(self) -> None:
        shutdown.abort(self._host, self._gpu)

    def shutdown(self) -> None:
        shutdown.shut_down(self._host, self._gpu)

    def _split(
        self,
        store: dist.Store,
        ranks: list[int],
        given: object,
        timeout: timedelta,
        name: str,
        description: str,
    ) -> Self | None:
        if self._rank not in ranks:
            return None
        global_ranks = self._options.global_ranks_in_group
        options = Options.of(given, timeout, [global_ranks[rank] for rank in ranks], description)
        options.group_name = name
        part = type(self)(store, ranks.index(self._rank), options)
        if self._gpu:
            part.eager_connect_single_device(self._gpu.device)
        return part

    # --- Repairs and shrinks ---

    def _halt(self) -> None:
        """Fails its operations on all ranks, and lets the streams go on."""
        if self._gpu:
            self._gpu.watchdog.dismiss()
        for comm in self._comms():
            comm.abort()
        self._host.backlog.drain(receives=True)

    def _resume(self, epoch: Epoch, timeout: float | None = None, *, is_new: bool = False) -> None:
        """A collective call, once the host's communicator has been repaired."""
        key, gpu = self._options.key, self._gpu
        self._options.epoch, self._options.place = epoch, None
        self._host.restart(epoch.identity_of(key))
        self._host_driven.clear()
        self._sequence_number, self._batch = 0, None
        # The failure may have come while the GPUs were connecting, and have reached only some.
        states = array.array("b", [0] * self._size)
        self._host.comm.allgather(array.array("b", [_NEW if is_new else gpu is not None]), states)
        spares = epoch.spares_of(f"{key}/gpu")
        if all(states) and gpu:
            replaced = [rank for rank, state in enumerate(states) if state == _NEW]
            gpu.comm.repair(spares, replaced, allow_minority=True, timeout=timeout)
            gpu.watchdog.start()
        elif all(states):
            index = getattr(of_creator("device_id"), "index", None)
            device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            self._gpu = Gpu(self._host, device, self._options, spares)
        elif gpu:
            self._gpu = None
            gpu.comm.leave()

    # --- Refusals, failures and instruments ---

    def _comms(self) -> list[colld.Communicator]:
        return [self._host.comm, self._gpu.comm] if self._gpu else [self._host.comm]

    def _refuse(self, error: BaseException, places: tuple[int, ...]) -> None:
        """A refused collective counts on both communicators, since its device may be wrong."""
        pairs = zip(self._comms(), places, strict=False)
        missed = [comm for comm, before in pairs if comm._places == before]
        if self._batch:  # PyTorch does not end it after an exception.
            with contextlib.suppress(Exception):
                self.end_coalescing()
        if _is_failure(error):  # That leaves the other communicator as it is.
            self._note_failure()
        elif isinstance(error, Exception) or missed == self._comms():  # not Ctrl-C in a wait
            for comm in missed:
                comm._count_refusal()

    def _error(self) -> colld.Error | None:
        try:
            for comm in self._comms():
                comm.check()
        except colld.Error as error:
            return error
        return None

    def _note_failure(self) -> None:
        """Any thread calls it, whenever it sees that an operation has failed."""

    def _observe(self, label: str, name: str, run: Callable[[], Work], given: list[Any]) -> Work:
        tensors = [one for one in torch.utils._pytree.tree_leaves(given) if torch.is_tensor(one)]
        with torch._C._profiler._RecordFunctionFast(f"colld:{label}", tensors):
            return self._show(name, run, given) if _dispatch_modes() else run()

    def _show(self, name: str, run: Callable[[], Work], given: list[Any]) -> Work:
        """Runs a call that the dispatch modes must see. They have, if the dispatcher made it."""
        return run()

    # --- Operations ---

    def _on_gpu(self, device: torch.device) -> Gpu:
        if not self._gpu:
            owed = self._count_host_driven()
            self._gpu = Gpu(self._host, device, self._options)
            self._host_driven = owed
        if self._gpu.device != device:
            raise ValueError(f"this rank of the group uses {self._gpu.device}, not {device}")
        return self._gpu

    def _count_host_driven(self) -> collections.Counter[tuple[int, bool]]:
        """A collective call. Returns the peers' transfers that this rank has yet to meet."""
        comm, timeout = self._host.comm, self._host.timeout
        most = array.array("q", [len(self._host_driven)])
        comm.allreduce(most, op="max", timeout=timeout)
        if not most[0]:
            return collections.Counter()
        keys = [(peer, sends) for peer in range(self._size) for sends in (False, True)]
        counts = array.array("q", [self._host_driven[peer, not sends] for peer, sends in keys])
        comm.alltoall(counts, counts, timeout=timeout)
        return collections.Counter(dict(zip(keys, counts, strict=True))) - self._host_driven

    def _run_shortcut(
        self, shortcut: Shortcut | None, output: torch.Tensor, tensor: torch.Tensor, opts: Opts
    ) -> Work | None:
        """None if the call must go the general way."""
        if not shortcut or self._batch or getattr(opts, "timeout", timedelta.max) > _NO_TIMEOUT:
            return None
        if tensor.is_cpu:
            if not self._host.backlog.staged:
                return self._host.run_shortcut(shortcut, output, tensor, opts.asyncOp)
        elif (gpu := self._gpu) and tensor.is_cuda and tensor.get_device() == gpu.index:
            return gpu.run_shortcut(shortcut, output, tensor, opts.asyncOp)
        return None

    def _run(self, operation: Operation, opts: Opts) -> Work:
        is_async = getattr(opts, "asyncOp", True)
        with backend_errors():
            if operation.device.type != "cuda":
                return self._add(self._host.run(operation, is_async, _seconds(opts)))
            gpu = self._on_gpu(operation.device)
            if self._batch:
                return self._batch.defer(operation, is_async=is_async)
            return gpu.run(operation, is_async, _seconds(opts))

    def _add(self, work: Work) -> Work:
        return self._batch.add(work) if self._batch else work

    def _transfer(self, tensors: list[torch.Tensor], peer: int, tag: int, *, sends: bool) -> Work:
        if not 0 <= peer < self._size:
            raise ValueError(f"peer {peer} is not a rank from 0 to {self._size - 1}")
        is_cuda = any(tensor.is_cuda for tensor in tensors)
        gpu = self._gpu if is_cuda and not self._host_driven[peer, sends] else None
        comm = gpu.comm if gpu else self._host.comm
        with backend_errors(), comm._transfer("send" if sends else "recv", peer):
            tensor = one(tensors)
            if gpu:
                return self._transfer_on_stream(tensor, peer, sends=sends)
            if is_cuda and torch.cuda.is_current_stream_capturing():
                raise ValueError(
                    "a group's sends and receives can be captured only after its first collective "
                    "on the GPU, or if init_process_group() was given a device_id"
                )
            work = self._host.transfer(tensor, peer, _GPU_TAG if is_cuda else tag, sends=sends)
        if is_cuda:
            self._host_driven[peer, sends] += -1 if self._gpu else 1
        return self._add(work)

    def _transfer_on_stream(self, tensor: torch.Tensor, peer: int, *, sends: bool) -> Work:
        gpu = self._on_gpu(tensor.device)
        operation = gpu.prepare_transfer(tensor, peer, sends=sends)
        if self._batch:
            return self._batch.defer(operation, is_async=True)
        return gpu.transfer(operation, peer, sends=sends)

    def _barrier(self, opts: Opts) -> Work:
        """As with NCCL, the GPU has arrived too."""
        gpu, seconds = self._gpu, _seconds(opts) or self._host.timeout
        with backend_errors():
            if gpu and getattr(opts, "asyncOp", True):
                return self._add(gpu.barrier(self._host, seconds))
            if gpu:
                gpu.synchronize()
            operation = Operation(torch.device("cpu"), [])
            operation.call(colld.Communicator.barrier)
            work = self._run(operation, opts)
            if gpu:  # Only now, so that the barrier has taken its place.
                gpu.comm.check()
        return work

    def _monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        monitored_barrier(self._host, timeout, wait_all_ranks)


def one(items: Any) -> Any:  # noqa: ANN401
    """Lists are left over from a time when one process drove several GPUs."""
    if type(items) is not list and isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"colld takes one tensor for each rank, not {len(items)}")
    return items[0]
