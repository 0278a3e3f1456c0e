"""Trains a small transformer as any PyTorch program would: it knows nothing of colld but a name.

    torchrun --nproc-per-node 2 train.py --backend colld --parallel ddp fsdp2

Each run must give the losses of one process that sees the whole batch. With --benchmark it times
DDP steps of a model with 100 M parameters instead, on each of the backends in turn.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Shape:
    words: int
    width: int
    layers: int
    length: int
    batch: int  # of each rank
    activation: str


# At ReLU's kink, one rounding can change a whole gradient, so the compared model has none.
SMALL = Shape(words=257, width=64, layers=2, length=16, batch=2, activation="gelu")
LARGE = Shape(words=10_000, width=768, layers=12, length=32, batch=1, activation="relu")


def build(shape: Shape, device: torch.device) -> nn.Sequential:
    torch.manual_seed(1)
    with device:
        blocks = [
            nn.TransformerEncoderLayer(
                shape.width,
                4,
                4 * shape.width,
                dropout=0.0,
                activation=shape.activation,
                batch_first=True,
                norm_first=True,
            )
            for _ in range(shape.layers)
        ]
        return nn.Sequential(
            nn.Embedding(shape.words, shape.width), *blocks, nn.Linear(shape.width, shape.words)
        )


def train(
    model: nn.Module, shape: Shape, steps: int, rows: slice, device: torch.device
) -> tuple[list[float], list[float]]:
    """Returns each step's loss on these rows of the batch, and its seconds."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3 if shape == SMALL else 0.001)
    generator = torch.Generator().manual_seed(2)
    size = (dist.get_world_size() * shape.batch, shape.length)
    losses, seconds = [], []
    for _ in range(steps):
        words = torch.randint(shape.words // 8, size, generator=generator)[rows].to(device)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(words).flatten(0, 1), (words * 7).flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def own_rows(shape: Shape) -> slice:
    return slice(dist.get_rank() * shape.batch, (dist.get_rank() + 1) * shape.batch)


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
    expected, _ = train(build(SMALL, device), SMALL, steps, slice(None), device)
    model = distribute(build(SMALL, device), parallel, device, group)
    own, _ = train(model, SMALL, steps, own_rows(SMALL), device)
    total = torch.tensor(own, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    losses: list[float] = (total / dist.get_world_size()).tolist()
    error = max(abs(got / wanted - 1) for got, wanted in zip(losses, expected, strict=True))
    report(parallel=parallel, first=losses[0], last=losses[-1], relative_error=error)
    assert error < 1e-4, f"{losses} are not one process's {expected}"
    assert losses[-1] < 0.8 * losses[0], "the model does not learn"
    return losses


def benchmark(backend: str, steps: int, device: torch.device) -> None:
    model = DistributedDataParallel(
        build(LARGE, device), process_group=dist.new_group(backend=backend)
    )
    losses, seconds = train(model, LARGE, 3 + steps, own_rows(LARGE), device)
    times = [round(1000 * value, 1) for value in sorted(seconds[3:])]
    report(
        backend=backend,
        device=device.type,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        step_ms={"median": statistics.median(times), "least": times[0], "most": times[-1]},
        last=losses[-1],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="colld")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--parallel", nargs="+", default=["ddp"], choices=["ddp", "fsdp2"])
    parser.add_argument("--benchmark", nargs="+", metavar="BACKEND")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(options.backend)
    for backend in options.benchmark or []:
        benchmark(backend, options.steps, device)
    for parallel in [] if options.benchmark else options.parallel:
        verify(parallel, options.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
