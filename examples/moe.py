"""A mixture-of-experts layer over several ranks, compared with the same layer in one process.

torchrun --nproc-per-node 4 examples/moe.py
"""

import os

import torch
import torch.distributed as dist
from colld.pytorch.experts import Experts

EXPERTS_PER_RANK, TOP_K, HIDDEN, MAX_TOKENS = 4, 2, 32, 24


def expert(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(x @ matrices[0]) @ matrices[1]


def layer(x: torch.Tensor, gate: torch.Tensor, own: torch.Tensor, experts: Experts) -> torch.Tensor:
    """`own` has the matrices of this rank's experts."""
    weights, ids = (x @ gate).softmax(-1).topk(TOP_K)
    rows, counts, handle = experts.dispatch(x, ids)
    # A grouped matrix product would read the counts where they are, and keep the host out of it.
    sizes = counts.tolist()
    outputs = [expert(*pair) for pair in zip(rows[: sum(sizes)].split(sizes), own, strict=True)]
    return experts.combine(torch.cat(outputs), handle, weights)


def layer_alone(x: torch.Tensor, gate: torch.Tensor, everyones: torch.Tensor) -> torch.Tensor:
    weights, ids = (x @ gate).softmax(-1).topk(TOP_K)
    outputs = torch.stack([expert(x, matrices) for matrices in everyones], 1)
    return (outputs.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)


def compare(device: torch.device) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    count = size * EXPERTS_PER_RANK
    batches = [MAX_TOKENS * other // size for other in range(size - 1)] + [MAX_TOKENS]
    torch.manual_seed(0)  # Every rank makes the whole model and all tokens, to check its share.
    x, gate = torch.randn(sum(batches), HIDDEN), torch.randn(HIDDEN, count) / HIDDEN**0.5
    everyones = torch.randn(count, 2, HIDDEN, HIDDEN) / HIDDEN**0.5
    whole = [tensor.to(device).requires_grad_() for tensor in (x, gate, everyones)]
    expected = layer_alone(*whole)
    gradients = torch.autograd.grad(expected.square().sum(), whole)

    def share(x: torch.Tensor, gate: torch.Tensor, everyones: torch.Tensor) -> list[torch.Tensor]:
        return [x.split(batches)[rank], gate, everyones.chunk(size)[rank]]

    x, gate, own = (tensor.detach().requires_grad_() for tensor in share(*whole))
    with Experts(
        num_experts=count, top_k=TOP_K, hidden=HIDDEN, max_tokens=MAX_TOKENS, device=device
    ) as experts:
        output = layer(x, gate, own, experts)
        output.square().sum().backward()
    dist.all_reduce(gate.grad)  # All ranks have the gate, as in data parallelism.
    torch.testing.assert_close(output, expected.split(batches)[rank])
    torch.testing.assert_close(
        [x.grad, gate.grad, own.grad], share(*gradients), rtol=1e-4, atol=1e-4
    )


if __name__ == "__main__":
    chosen = torch.device("cpu")
    if torch.cuda.is_available():
        chosen = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(chosen)
    dist.init_process_group("colld")
    compare(chosen)
    if dist.get_rank() == 0:
        print("The outputs and the gradients match those of one process.")
    dist.destroy_process_group()
