"""Jobs that lose a rank: colld-run -n 1 --private python3 test_elastic.py

The ranks are forks of this process, since importing PyTorch is slow. COLLD_TEST_DEVICE may be cuda.
"""

import atexit
import contextlib
import importlib
import os
import runpy
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from unittest import SkipTest, mock

import colld
import torch
import torch.distributed as dist
from colld.pytorch import elastic
from colld.pytorch.core import Core
from colld.pytorch.epoch import Epoch
from ranks import await_true, die, raises, run

DEVICE = torch.device(os.getenv("COLLD_TEST_DEVICE", "cpu").replace("cuda", "cuda:0"))
EXAMPLE = str(Path(__file__).parents[3] / "examples/elastic_ddp.py")
SIZE, STEPS = 3, 30
TIMEOUT = timedelta(seconds=30)
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
os.environ["TORCH_FR_DUMP_ON_TIMEOUT"] = "0"
torch.set_num_threads(1)
importlib.import_module("torch._dynamo")  # which each optimizer would import


class Job:
    """Its store lives in rank 0."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self.children: list[int] = []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=str(SIZE))
        os.environ["COLL_TOKEN"] = str(log)

    def start(self, play: Callable[[], object], rank: int | None = None) -> None:
        if child := os.fork():
            return self.children.append(child)
        status = 1
        try:
            os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND), 1)
            os.environ.update({} if rank is None else {"RANK": str(rank)})
            play()
            atexit._run_exitfuncs()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def start_ranks(self, play: Callable[[], object]) -> None:
        for rank in range(SIZE):
            self.start(play, rank)

    def finish(self, killed: int) -> None:
        while self.children:
            child, status = os.wait()
            self.children.remove(child)
            killed -= status == signal.SIGKILL
            assert status in (0, signal.SIGKILL), self.log.read_text()[-2000:]
        assert not killed


@contextlib.contextmanager
def new_job() -> Iterator[Job]:
    with tempfile.NamedTemporaryFile() as log:
        job = Job(Path(log.name))
        try:
            yield job
        finally:
            for child in job.children:
                os.kill(child, signal.SIGKILL)


def example(*arguments: str, doom: dict[int, int]) -> Callable[[], None]:
    """Each rank in `doom` dies in its so-manyth barrier, when its peers may have passed that."""

    def play() -> None:
        barrier, calls = dist.barrier, iter(range(2 * STEPS))

        def barrier_or_death() -> None:
            count = next(calls)
            if count == doom.get(dist.get_rank()) and count % 2:
                die()
            barrier()
            if count == doom.get(dist.get_rank()):
                die()

        dist.barrier = barrier_or_death
        sys.argv = [EXAMPLE, f"--steps={STEPS}", f"--device={DEVICE}", *arguments]
        runpy.run_path(EXAMPLE, run_name="__main__")

    return play


def losses(doom: dict[int, int]) -> set[str]:
    with new_job() as job:
        job.start_ranks(example(doom=doom))
        for _ in doom:
            job.start(example("--spare", doom={}))
        job.finish(killed=len(doom))
        return {line for line in job.log.read_text().splitlines() if line.startswith("step ")}


def test_the_example_has_the_losses_of_an_undisturbed_run() -> None:
    expected, got = losses({}), losses({0: 7, 2: 18})
    assert len(expected) == SIZE * STEPS
    assert got <= expected, got - expected
    missed = {int(line.split()[1]) for line in expected - got}  # by ranks that caught up
    assert len(missed) <= 1, missed


def start(is_spare: bool = False) -> None:
    if is_spare:
        elastic.init_spare("spares", timeout=TIMEOUT)
    else:
        dist.init_process_group("colld", timeout=TIMEOUT)


def check_sum(ranks: list[int], group: dist.ProcessGroup | None = None) -> None:
    if dist.get_rank() in ranks:
        dist.all_reduce(total := torch.tensor([1 << dist.get_rank()], device=DEVICE), group=group)
        assert total.item() == sum(1 << rank for rank in ranks)


def lose(victim: int) -> None:
    dist.barrier()
    assert dist.get_rank() != victim or not elastic.has_failed()
    if dist.get_rank() == victim:
        die()
    await_true(elastic.has_failed)
    with raises(dist.DistBackendError, f"rank {victim}"):
        dist.barrier()


def test_a_repair_mends_all_groups_without_the_store() -> None:
    def play(is_spare: bool = False) -> None:
        start(is_spare)
        groups = [(ranks, dist.new_group(ranks)) for ranks in ([0, 2], [1, 2], [0])]
        if not is_spare:
            for ranks, group in [([0, 1, 2], None), *groups]:
                check_sum(ranks, group)
            stale = dist.irecv(torch.zeros(1), 2, tag=5) if dist.get_rank() == 1 else None
            lose(0)
            elastic.repair("spares")
            with raises(dist.DistBackendError, "") if stale else contextlib.nullcontext():
                assert not stale or stale.wait()
        assert not elastic.has_failed()
        for ranks, group in [([0, 1, 2], None), *groups, ([0, 1], dist.new_group([0, 1]))]:
            check_sum(ranks, group)
        rank, got = dist.get_rank(), torch.zeros(1)
        sending = dist.isend(torch.tensor([1.0 + rank]), (rank - 1) % SIZE, tag=5)
        dist.recv(got, (rank + 1) % SIZE, tag=5)
        assert sending.wait() and got.item() == 1 + (rank + 1) % SIZE
        dist.destroy_process_group()

    with new_job() as job:
        job.start_ranks(play)
        job.start(lambda: play(is_spare=True))
        job.finish(killed=1)


def test_a_stuck_rank_is_replaced_where_it_is_half_of_a_group() -> None:
    def play(is_spare: bool = False) -> None:
        start(is_spare)
        pair = dist.new_group([1, 2])
        if not is_spare:
            check_sum([1, 2], pair)
            check_sum([0, 1, 2])
            dist.broadcast(stuck := torch.tensor([os.getpid()]), 1)
            with contextlib.suppress(dist.DistBackendError):
                dist.barrier()
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            elastic.repair("spares", exclude=[1])
        check_sum([1, 2], pair)
        check_sum([0, 1, 2])
        if dist.get_rank() == 2:
            os.kill(int(stuck.item()), signal.SIGKILL)
        dist.destroy_process_group()

    with new_job() as job:
        job.start_ranks(play)
        job.start(lambda: play(is_spare=True))
        job.finish(killed=1)


def test_a_second_round_keeps_the_spare_of_an_excluded_rank() -> None:
    resume = Core._resume

    def resume_and_fail(core: Core, epoch: Epoch, timeout: float | None) -> None:
        resume(core, epoch, timeout)
        with contextlib.suppress(dist.DistBackendError):
            dist.barrier()
        raise colld.Error("as if another rank had died", colld.Status.PEER_LOST)

    def play(is_spare: bool = False) -> None:
        start(is_spare)
        if is_spare:
            with contextlib.suppress(dist.DistBackendError):
                dist.barrier()
            await_true(elastic.has_failed)
            elastic.repair("spares")
        else:
            lose(2)
            rounds: Iterator[Callable[..., None]] = iter([resume_and_fail, resume])
            with mock.patch.object(Core, "_resume", lambda *given: next(rounds)(*given)):
                elastic.repair("spares", exclude=[2])
        check_sum([0, 1, 2])
        dist.destroy_process_group()

    with new_job() as job:
        job.start_ranks(play)
        job.start(lambda: play(is_spare=True))
        job.finish(killed=1)


def test_a_job_without_a_spare_shrinks() -> None:
    def play() -> None:
        start()
        old_rank = dist.get_rank()
        dist.new_group([1, 2])
        check_sum([0, 1, 2])
        lose(0)
        with raises(dist.DistBackendError, "nobody took the place of rank 0"):
            elastic.repair("spares", timeout=timedelta(seconds=1))
        elastic.shrink()
        assert (dist.get_rank(), dist.get_world_size()) == (old_rank - 1, 2)
        check_sum([0, 1])
        check_sum([0, 1], dist.new_group([0, 1]))
        dist.destroy_process_group()

    with new_job() as job:
        job.start_ranks(play)
        job.finish(killed=1)


def test_shrink_group() -> None:
    if torch.__version__ < (2, 16):
        raise SkipTest("PyTorch needs a C++ backend for it before 2.16")

    def play() -> None:
        dist.init_process_group("colld", device_id=DEVICE if DEVICE.type == "cuda" else None)
        group = dist.new_group()
        if dist.get_rank() != 0:
            check_sum([1, 2], dist.shrink_group([0], group))
        lose(1)
        dist.shrink_group([1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        assert dist.get_world_size() == 2
        check_sum([0, 1])
        dist.destroy_process_group()

    with new_job() as job:
        job.start_ranks(play)
        job.finish(killed=1)


run(globals())
