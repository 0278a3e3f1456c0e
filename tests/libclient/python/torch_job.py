"""Starts the default group for the backend's tests, and has what they share.

COLLD_TEST_STORE names a file that does not exist yet. COLLD_TEST_DEVICE may be cuda.
"""

import os
from unittest import SkipTest

import torch
import torch.distributed as dist
from ranks import RANK, SIZE

DEVICE = torch.device(os.getenv("COLLD_TEST_DEVICE", "cpu"))
if DEVICE.type == "cuda":
    DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = (
    "2"  # or the tests of failures would end the process
)
os.environ["TORCH_FR_DUMP_TEMP_FILE"] = f"{os.environ['COLLD_TEST_STORE']}-dump-"
torch.set_num_threads(1)
store = dist.FileStore(os.environ["COLLD_TEST_STORE"], SIZE)
dist.init_process_group("colld", store=store, rank=RANK, world_size=SIZE)
AFTER, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def needs_gpu() -> None:
    if DEVICE.type != "cuda":
        raise SkipTest("it needs a GPU")


def data(rank: int, rows: int = 6) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-3, 4, (rows, 5), generator=generator).float().to(DEVICE)


def everyone(rows: int = 6) -> torch.Tensor:
    return torch.stack([data(rank, rows) for rank in range(SIZE)])


def poison(rows: int = 6) -> torch.Tensor:
    return torch.full((rows, 5), 99.0, device=DEVICE)


def spread(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, with a stride of 2."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def same(got: object, expected: object) -> None:
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=0)


def settle(group: dist.ProcessGroup, tensor: torch.Tensor) -> None:
    """On a stream, an error shows at the wait after it has happened."""
    work = dist.all_reduce(tensor, group=group, async_op=True)
    if tensor.is_cuda:
        torch.cuda.synchronize()
    work.wait()
