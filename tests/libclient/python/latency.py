"""Times a small allreduce on several backends in turn, in one job.

    torchrun --nproc-per-node 2 latency.py colld gloo
    torchrun --nproc-per-node 2 latency.py --device cuda colld nccl

On the CPU that is the whole call. On a GPU it is how long the call holds the calling thread.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist

CALLS, TURNS = 100, 31


def microseconds(group: dist.ProcessGroup, tensor: torch.Tensor, async_op: bool) -> float:
    dist.all_reduce(tensor, group=group)
    if tensor.is_cuda:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        if work := dist.all_reduce(tensor, group=group, async_op=async_op):
            work.wait()
    seconds = time.perf_counter() - start
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return 1e6 * seconds / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--bytes", type=int, default=1024)
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    groups = {backend: dist.new_group(backend=backend) for backend in options.backends}
    tensor = torch.zeros(options.bytes // 4, device=options.device)
    for async_op in (False, True):
        turns = [[microseconds(g, tensor, async_op) for g in groups.values()] for _ in range(TURNS)]
        for backend, times in zip(groups, zip(*turns, strict=True), strict=True):
            if dist.get_rank() == 0:
                median, least = statistics.median(times), min(times)
                print(f"{backend} async_op={async_op}: median {median:.1f} us, least {least:.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
