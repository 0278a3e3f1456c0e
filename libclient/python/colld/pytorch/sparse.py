"""The sum of sparse tensors: every rank gathers all entries, and adds those with equal indices."""

import torch

from colld import Communicator
from colld.pytorch.host import Host
from colld.pytorch.operation import Operation, length


def _concatenate(host: Host, own: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """All ranks' rows, of which each has its own number."""
    whole = own.new_empty((sum(rows), *own.shape[1:]))
    counts = [length(part) for part in whole.split(rows)]
    operation = Operation(whole.device, [whole])
    operation.call(
        Communicator.allgather, operation.input(own), operation.output(whole), counts=counts
    )
    host.run(operation, False)
    return whole


def allreduce(host: Host, tensor: torch.Tensor) -> None:
    """It blocks, since the sizes depend on the other ranks. GPU tensors go through the host."""
    own = tensor.detach().cpu().coalesce()
    header = torch.tensor([[own._nnz(), own.sparse_dim(), *own.shape]], device="cpu")
    headers = _concatenate(host, header, [1] * host.comm.size).tolist()
    for rank, (_, *shape) in enumerate(headers):
        if shape != headers[0][1:]:
            other, first = host.comm._rank_name(rank), host.comm._rank_name(0)
            raise ValueError(
                f"{other}'s sparse tensor has the shape {shape[1:]} with {shape[0]} sparse "
                f"dimensions, but {first}'s has {headers[0][2:]} with {headers[0][1]}"
            )
    rows = [header[0] for header in headers]
    indices = _concatenate(host, own.indices().t(), rows).t()
    values = _concatenate(host, own.values(), rows)
    total = torch.sparse_coo_tensor(indices, values, own.shape, device="cpu", check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce().to(tensor.device))
