"""Trains a small transformer as any PyTorch program would: it knows nothing of colld but a name.

    torchrun --nproc-per-node 2 train.py --backend colld --parallel ddp fsdp2

Each run must give the losses of one process that sees the whole batch.
"""

from __future__ import annotations

import argparse
import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WORDS, WIDTH, LAYERS, LENGTH = 257, 64, 2, 16
BATCH = 2  # of each rank


def build(device: torch.device) -> nn.Sequential:
    torch.manual_seed(1)
    with device:
        # At ReLU's kink, one rounding can change a whole gradient, so the model has none.
        blocks = [
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        ]
        return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))


def train(model: nn.Module, steps: int, rows: slice, device: torch.device) -> list[float]:
    """Returns each step's loss on these rows of the batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    generator = torch.Generator().manual_seed(2)
    size = (dist.get_world_size() * BATCH, LENGTH)
    losses = []
    for _ in range(steps):
        words = torch.randint(WORDS // 8, size, generator=generator)[rows].to(device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(words).flatten(0, 1), (words * 7).flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def distribute(
    model: nn.Sequential, parallel: str, device: torch.device, group: dist.ProcessGroup | None
) -> nn.Module:
    if parallel == "ddp":
        return DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in list(model)[1:-1]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def report(**facts: object) -> None:
    if dist.get_rank() == 0:
        print(json.dumps({"ranks": dist.get_world_size(), **facts}), flush=True)


def verify(
    parallel: str, steps: int, device: torch.device, group: dist.ProcessGroup | None = None
) -> list[float]:
    expected = train(build(device), steps, slice(None), device)
    model = distribute(build(device), parallel, device, group)
    own_rows = slice(dist.get_rank() * BATCH, (dist.get_rank() + 1) * BATCH)
    own = train(model, steps, own_rows, device)
    total = torch.tensor(own, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    losses: list[float] = (total / dist.get_world_size()).tolist()
    error = max(abs(got / wanted - 1) for got, wanted in zip(losses, expected, strict=True))
    report(parallel=parallel, first=losses[0], last=losses[-1], relative_error=error)
    assert error < 1e-4, f"{losses} are not one process's {expected}"
    assert losses[-1] < 0.8 * losses[0], "the model does not learn"
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="colld")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--parallel", nargs="+", default=["ddp"], choices=["ddp", "fsdp2"])
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(options.backend)
    for parallel in options.parallel:
        verify(parallel, options.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
