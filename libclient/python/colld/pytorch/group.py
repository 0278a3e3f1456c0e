"""torch.distributed's operations, under the names that its releases have called them by."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch

from colld.pytorch.core import Core, Options, collective
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.operation import Operation
from colld.pytorch.staging import length
from colld.pytorch.work import Work

Tensors = list[torch.Tensor]

_OPS = {"PRODUCT": "prod"}  # The others are colld's names in capitals.
_BOOL_OPS = {"sum": "max", "prod": "min"}


def _reduction(options: Options, tensor: torch.Tensor) -> dict[str, Any]:
    """The op and the factor. PyTorch takes an op in place of options too."""
    given: Any = getattr(options, "reduceOp", options)
    name = getattr(getattr(given, "op", given), "name", "SUM")
    op = _OPS.get(name, name.lower())
    if (tensor.dtype == torch.bool and op in ("avg", "premul_sum")) or (
        tensor.is_complex() and op not in ("sum", "avg", "premul_sum")
    ):
        raise TypeError(f"{tensor.dtype} has no {name}")
    if op != "premul_sum":
        return {"op": _BOOL_OPS.get(op, op) if tensor.dtype == torch.bool else op}
    factor = torch.as_tensor(given.__getstate__()[1], dtype=tensor.real.dtype)
    return {"op": op, "factor": factor.detach()}


def _root(options: Options) -> int:
    return int(getattr(options, "rootRank", options) or 0)


def _one(items: Any) -> Any:  # noqa: ANN401
    """Lists are left over from a time when one process drove several GPUs."""
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"colld takes one tensor for each rank, not {len(items)}")
    return items[0]


def _device(tensors: Tensors) -> torch.device:
    if not tensors:
        raise ValueError("the list of tensors is empty")
    return tensors[0].device


def _uneven(tensors: Sequence[torch.Tensor], size: int) -> list[int] | None:
    counts = [length(tensor) for tensor in tensors]
    return None if counts == counts[:1] * size else counts


def _row_counts(tensor: torch.Tensor, rows: Sequence[int], size: int) -> list[int]:
    if not rows and (not tensor.dim() or len(tensor) % size):
        raise ValueError(f"{size} ranks cannot share the rows of {tuple(tensor.shape)} evenly")
    row = length(tensor) // len(tensor) if length(tensor) else 0
    return [count * row for count in rows or [len(tensor) // size] * size]


def _allreduce(o: Operation, tensor: torch.Tensor, opts: Options) -> None:
    o.call(o.comm.allreduce, o.output(tensor, also_input=True), **_reduction(opts, tensor))


@never_compiled
class ProcessGroup(Core):
    @collective
    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        tensor = _one(tensors)
        with self._collective(tensor.device, [tensor], opts) as o:
            _allreduce(o, tensor, opts)
        return o.work

    @collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        with self._collective(_device(tensors), tensors, opts) as o, o.comm.group():
            for tensor in tensors:
                _allreduce(o, tensor, opts)
        return o.work

    @collective
    def reduce(self, tensors: Tensors, opts: Options = None) -> Work:
        tensor, root = _one(tensors), _root(opts)
        with self._collective(tensor.device, [tensor], opts) as o:
            buffer = o.output(tensor, also_input=True) if o.comm.rank == root else o.input(tensor)
            o.call(o.comm.reduce, buffer, root=root, **_reduction(opts, tensor))
        return o.work

    @collective
    def broadcast(self, tensors: Tensors, opts: Options = None) -> Work:
        tensor, root = _one(tensors), _root(opts)
        with self._collective(tensor.device, [tensor], opts) as o:
            buffer = o.input(tensor) if o.comm.rank == root else o.output(tensor)
            o.call(o.comm.broadcast, buffer, root=root)
        return o.work

    @collective
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        tensor = _one(inputs)
        parts = outputs if tensor is inputs else _one(outputs)
        with self._collective(tensor.device, parts, opts) as o:
            counts = _uneven(parts, o.comm.size)
            o.call(o.comm.allgather, o.input(tensor), o.outputs(parts), counts=counts)
        return o.work

    @collective
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Options = None
    ) -> Work:
        parts = [tensor for tensors in outputs for tensor in tensors]
        with self._collective(_device(inputs), parts, opts) as o:
            o.call(o.comm.allgather, o.inputs(inputs), o.outputs(parts))
        return o.work

    @collective
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        with self._collective(_device(inputs), outputs, opts) as o:
            for output, tensor in zip(outputs, inputs, strict=True):
                o.call(o.comm.allgather, o.input(tensor), o.output(output))
        return o.work

    @collective
    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Options = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @collective
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        output = _one(outputs)
        parts = inputs if output is outputs else _one(inputs)
        with self._collective(output.device, [output], opts) as o:
            buffers, counts = (o.inputs(parts), o.output(output)), _uneven(parts, o.comm.size)
            o.call(o.comm.reduce_scatter, *buffers, counts=counts, **_reduction(opts, output))
        return o.work

    @collective
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        with self._collective(_device(inputs), outputs, opts) as o:
            for output, tensor in zip(outputs, inputs, strict=True):
                buffers = o.input(tensor), o.output(output)
                o.call(o.comm.reduce_scatter, *buffers, **_reduction(opts, output))
        return o.work

    @collective
    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Options = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @collective
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        tensor, root = _one(inputs), _root(opts)
        parts = _one(outputs) if self.rank() == root else []
        with self._collective(tensor.device, parts, opts) as o:
            self._check_even(parts, root)
            o.call(o.comm.gather, o.input(tensor), o.outputs(parts) if parts else None, root=root)
        return o.work

    @collective
    def gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Options = None
    ) -> Work:
        root = _root(opts)
        results = [output] if self.rank() == root else []
        with self._collective(tensor.device, results, opts) as o:
            o.call(o.comm.gather, o.input(tensor), o.output(output) if results else None, root=root)
        return o.work

    @collective
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        output, root = _one(outputs), _root(opts)
        parts = _one(inputs) if self.rank() == root else []
        with self._collective(output.device, [output], opts) as o:
            self._check_even(parts, root)
            o.call(o.comm.scatter, o.inputs(parts) if parts else None, o.output(output), root=root)
        return o.work

    def _check_even(self, parts: Tensors, root: int) -> None:
        if self.rank() == root and (not parts or _uneven(parts, self.size())):
            raise ValueError(f"the root needs a list of {self.size()} tensors of one size")

    @collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        with self._collective(_device(inputs), outputs, opts) as o:
            o.call(
                o.comm.alltoall,
                o.inputs(inputs),
                o.outputs(outputs),
                send_counts=[length(tensor) for tensor in inputs],
                recv_counts=[length(tensor) for tensor in outputs],
            )
        return o.work

    @collective
    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Options = None,
    ) -> Work:
        # Always with counts, since one rank may spell them out and another not.
        with self._collective(tensor.device, [output], opts) as o:
            send, recv = o.input(tensor), o.output(output)
            o.call(
                o.comm.alltoall,
                o.inputs([tensor]) if send.address == recv.address else send,
                recv,
                send_counts=_row_counts(tensor, input_rows, o.comm.size),
                recv_counts=_row_counts(output, output_rows, o.comm.size),
            )
        return o.work

    @collective
    def barrier(self, opts: Options = None) -> Work:
        return self._barrier(opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Every time-out of colld's names the ranks that are late."""
        self.barrier(SimpleNamespace(timeout=timeout)).wait()

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        with self._host._transfer("send", peer):
            return self._transfer(_one(tensors), peer, tag, sends=True)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        with self._host._transfer("recv", peer):
            return self._transfer(_one(tensors), peer, tag, sends=False)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise ValueError("colld cannot receive from any source: name the rank with src")

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
