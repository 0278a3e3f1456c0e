"""torch.distributed's operations, under the names that its releases have called them by."""

from collections.abc import Sequence
from typing import Any

import torch

from colld import Communicator
from colld.pytorch import shortcut, sparse
from colld.pytorch.core import Core, Opts, one, operation
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.operation import SAME_DTYPES, Operation, length
from colld.pytorch.work import Work, backend_errors

Tensors = list[torch.Tensor]

_OPS = {"PRODUCT": "prod"}  # The others are colld's names in capitals.
_BOOL_OPS = {"sum": "max", "prod": "min"}


def _reduction(opts: Opts, tensor: torch.Tensor) -> dict[str, Any]:
    """The op and the factor. PyTorch takes an op in place of options too."""
    given: Any = getattr(opts, "reduceOp", opts)
    name = getattr(getattr(given, "op", given), "name", "SUM")
    op = _OPS.get(name, name.lower())
    if tensor.dtype == torch.bool:
        has_op = op not in ("avg", "premul_sum")
    elif tensor.is_complex():
        has_op = op in ("sum", "avg", "premul_sum")
    else:
        has_op = tensor.dtype in SAME_DTYPES
    if not has_op:
        raise TypeError(f"{tensor.dtype} has no {name}")
    if op != "premul_sum":
        return {"op": _BOOL_OPS.get(op, op) if tensor.dtype == torch.bool else op}
    factor = torch.as_tensor(given.__getstate__()[1], dtype=tensor.real.dtype)
    return {"op": op, "factor": factor.detach()}


def _root(opts: Opts) -> int:
    return int(getattr(opts, "rootRank", opts) or 0)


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


def _check_even(parts: Tensors, size: int) -> None:
    if not parts or _uneven(parts, size):
        raise ValueError(f"the root needs a list of {size} tensors of one size")


@never_compiled
class Collectives(Core):
    @operation("all_reduce")
    def allreduce(self, tensors: Tensors, opts: Opts = None) -> Work:
        tensor = one(tensors)
        if work := self._run_shortcut(shortcut.allreduce(tensor, opts), tensor, tensor, opts):
            return work
        if not tensor.is_sparse:
            return self._allreduce([tensor], opts)
        if _reduction(opts, tensor) != {"op": "sum"}:
            raise ValueError("the only op of sparse tensors is SUM")
        with backend_errors():
            sparse.allreduce(self._host, tensor)
        work = Work([tensor])
        work._devices = [tensor.device] if tensor.is_cuda else None
        return self._add(work)

    allreduce_sparse = allreduce

    @operation("all_reduce_coalesced")
    def allreduce_coalesced(self, tensors: Tensors, opts: Opts = None) -> Work:
        return self._allreduce(tensors, opts)

    def _allreduce(self, tensors: Tensors, opts: Opts) -> Work:
        o = Operation(_device(tensors), tensors)
        for tensor in tensors:
            buffer = o.output(tensor, also_input=True)
            o.call(Communicator.allreduce, buffer, **_reduction(opts, tensor))
        return self._run(o, opts)

    @operation("reduce")
    def reduce(self, tensors: Tensors, opts: Opts = None) -> Work:
        tensor, root = one(tensors), _root(opts)
        o = Operation(tensor.device, [tensor])
        buffer = o.output(tensor, also_input=True) if self._rank == root else o.input(tensor)
        o.call(Communicator.reduce, buffer, root=root, **_reduction(opts, tensor))
        return self._run(o, opts)

    @operation("broadcast")
    def broadcast(self, tensors: Tensors, opts: Opts = None) -> Work:
        tensor, root = one(tensors), _root(opts)
        bare = shortcut.broadcast(tensor, root, self._size)
        if work := self._run_shortcut(bare, tensor, tensor, opts):
            return work
        o = Operation(tensor.device, [tensor])
        buffer = o.input(tensor) if self._rank == root else o.output(tensor)
        o.call(Communicator.broadcast, buffer, root=root)
        return self._run(o, opts)

    @operation("all_gather")
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Opts = None) -> Work:
        tensor = one(inputs)
        parts = outputs if tensor is inputs else one(outputs)
        o = Operation(tensor.device, parts)
        counts = _uneven(parts, self._size)
        o.call(Communicator.allgather, o.input(tensor), o.outputs(parts), counts=counts)
        return self._run(o, opts)

    @operation("all_gather_coalesced")
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Opts = None
    ) -> Work:
        o = Operation(_device(inputs), [tensor for tensors in outputs for tensor in tensors])
        o.call(Communicator.allgather, o.inputs(inputs), o.outputs(o.results))
        return self._run(o, opts)

    @operation("all_gather")
    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> Work:
        return self._allgather([output], [tensor], opts)

    @operation("all_gather_coalesced")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Opts = None
    ) -> Work:
        return self._allgather(outputs, inputs, opts)

    def _allgather(self, outputs: Tensors, inputs: Tensors, opts: Opts) -> Work:
        if len(outputs) == len(inputs) == 1:
            bare = shortcut.allgather(outputs[0], inputs[0], self._size)
            if work := self._run_shortcut(bare, outputs[0], inputs[0], opts):
                return work
        o = Operation(_device(inputs), outputs)
        for output, tensor in zip(outputs, inputs, strict=True):
            o.call(Communicator.allgather, o.input(tensor), o.output(output))
        return self._run(o, opts)

    @operation("reduce_scatter")
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Opts = None) -> Work:
        output = one(outputs)
        parts = inputs if output is outputs else one(inputs)
        o = Operation(output.device, [output])
        buffers, counts = (o.inputs(parts), o.output(output)), _uneven(parts, self._size)
        o.call(Communicator.reduce_scatter, *buffers, counts=counts, **_reduction(opts, output))
        return self._run(o, opts)

    @operation("reduce_scatter")
    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> Work:
        return self._reduce_scatter([output], [tensor], opts)

    @operation("reduce_scatter_coalesced")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Opts = None
    ) -> Work:
        return self._reduce_scatter(outputs, inputs, opts)

    def _reduce_scatter(self, outputs: Tensors, inputs: Tensors, opts: Opts) -> Work:
        if len(outputs) == len(inputs) == 1:
            bare = shortcut.reduce_scatter(outputs[0], inputs[0], self._size, opts)
            if work := self._run_shortcut(bare, outputs[0], inputs[0], opts):
                return work
        o = Operation(_device(inputs), outputs)
        for output, tensor in zip(outputs, inputs, strict=True):
            buffers = o.input(tensor), o.output(output)
            o.call(Communicator.reduce_scatter, *buffers, **_reduction(opts, output))
        return self._run(o, opts)

    @operation("gather")
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Opts = None) -> Work:
        tensor, root = one(inputs), _root(opts)
        o = Operation(tensor.device, one(outputs) if self._rank == root else [])
        if self._rank == root:
            _check_even(o.results, self._size)
        whole = o.outputs(o.results) if o.results else None
        o.call(Communicator.gather, o.input(tensor), whole, root=root)
        return self._run(o, opts)

    @operation("gather")
    def gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None) -> Work:
        root = _root(opts)
        o = Operation(tensor.device, [output] if self._rank == root else [])
        whole = o.output(output) if o.results else None
        o.call(Communicator.gather, o.input(tensor), whole, root=root)
        return self._run(o, opts)

    @operation("scatter")
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Opts = None) -> Work:
        output, root = one(outputs), _root(opts)
        parts = one(inputs) if self._rank == root else []
        if self._rank == root:
            _check_even(parts, self._size)
        o = Operation(output.device, [output])
        whole = o.inputs(parts) if parts else None
        o.call(Communicator.scatter, whole, o.output(output), root=root)
        return self._run(o, opts)

    @operation("all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Opts = None) -> Work:
        o = Operation(_device(inputs), outputs)
        o.call(
            Communicator.alltoall,
            o.inputs(inputs),
            o.outputs(outputs),
            send_counts=[length(tensor) for tensor in inputs],
            recv_counts=[length(tensor) for tensor in outputs],
        )
        return self._run(o, opts)

    @operation("all_to_all")
    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Opts = None,
    ) -> Work:
        o = Operation(tensor.device, [output])
        send, recv = o.input(tensor), o.output(output)
        # Always with counts, since one rank may spell them out and another not.
        o.call(
            Communicator.alltoall,
            o.inputs([tensor]) if send.address == recv.address else send,
            recv,
            send_counts=_row_counts(tensor, input_rows, self._size),
            recv_counts=_row_counts(output, output_rows, self._size),
        )
        return self._run(o, opts)

    @operation("barrier")
    def barrier(self, opts: Opts = None) -> Work:
        return self._barrier(opts)

    @operation("send", is_collective=False)
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(tensors, peer, tag, sends=True)

    @operation("recv", is_collective=False)
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(tensors, peer, tag, sends=False)

    @operation("recv_any_source", is_collective=False)
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if (tensor := one(tensors)).is_cuda:
            raise ValueError("as with NCCL, a receive on a GPU must name its source")
        with backend_errors():
            return self._add(self._host.transfer(tensor, None, tag, sends=False))

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
