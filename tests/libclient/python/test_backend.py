"""The PyTorch backend's collectives and failures: colld-run -n 3 python3 test_backend.py"""

import contextlib
import copy
import functools
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ranks import LAST, RANK, SIZE, allow_death, await_clients, await_true, die, raises, run

allow_death()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as functional  # noqa: E402
import train  # noqa: E402
from torch.distributed import DistBackendError, ReduceOp  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch_job import (  # noqa: E402
    AFTER,
    BEFORE,
    DEVICE,
    data,
    everyone,
    needs_gpu,
    poison,
    same,
    settle,
    spread,
    store,
)


def test_types_and_ops() -> None:
    ops = {ReduceOp.SUM: torch.sum, ReduceOp.PRODUCT: torch.prod}
    ops |= {ReduceOp.MIN: torch.amin, ReduceOp.MAX: torch.amax}
    integers = (torch.int8, torch.int16, torch.int32, torch.int64, torch.bool)
    for dtype in (*integers, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for op, function in ops.items():
            dist.all_reduce(got := data(RANK).to(dtype), op)
            same(got, function(everyone().to(dtype).double(), 0).to(dtype))
    dist.all_reduce(got := data(RANK).to(torch.float8_e4m3fn))
    same(got.float(), everyone().sum(0))
    dist.all_reduce(got := data(RANK) * (1 + 2j))
    same(got, everyone().sum(0) * (1 + 2j))
    dist.all_reduce(got := data(RANK), ReduceOp.AVG)
    same(got, everyone().mean(0))
    dist.all_reduce(got := torch.tensor(1 << RANK, device=DEVICE), ReduceOp.BXOR)
    assert got == 2**SIZE - 1
    for factor in (0.5, torch.tensor([0.5], device=DEVICE)):
        dist.all_reduce(got := data(RANK), dist._make_nccl_premul_sum(factor))
        same(got, everyone().sum(0) / 2)


def check_collectives(lay: Any, async_op: bool) -> None:  # noqa: ANN401
    def call(function: Any, *args: object) -> None:  # noqa: ANN401
        if work := function(*args, async_op=async_op):
            work.wait()

    call(dist.all_reduce, got := lay(data(RANK)))
    same(got, everyone().sum(0))
    call(dist.reduce, got := lay(data(RANK)), LAST)
    same(got, everyone().sum(0) if RANK == LAST else data(RANK))
    call(dist.broadcast, got := lay(data(RANK)), LAST)
    same(got, data(LAST))
    call(dist.all_gather_into_tensor, got := lay(poison(6 * SIZE)), lay(data(RANK)))
    same(got, everyone().flatten(0, 1))
    call(dist.reduce_scatter_tensor, got := lay(poison(1)), lay(data(RANK, SIZE)))
    same(got[0], everyone(SIZE).sum(0)[RANK])
    call(dist.all_to_all_single, got := lay(poison(SIZE)), lay(data(RANK, SIZE)))
    same(got, everyone(SIZE)[:, RANK])
    parts = [lay(poison()) for _ in range(SIZE)]
    call(dist.gather, lay(data(RANK)), parts if RANK == LAST else None, LAST)
    same(parts, list(everyone()) if RANK == LAST else [poison()] * SIZE)
    call(dist.scatter, got := lay(poison()), parts if RANK == LAST else None, LAST)
    same(got, data(RANK))
    for rows in ([2] * SIZE, list(range(SIZE))):
        blocks = [data(rank, sum(rows)).split(rows) for rank in range(SIZE)]
        own, mine = [lay(block) for block in blocks[RANK]], [of[RANK] for of in blocks]
        call(dist.all_gather, parts := [lay(poison(count)) for count in rows], own[RANK])
        same(parts, [blocks[rank][rank] for rank in range(SIZE)])
        call(dist.reduce_scatter, got := lay(poison(rows[RANK])), own)
        same(got, sum(mine))
        call(dist.all_to_all, parts := [lay(poison(rows[RANK])) for _ in rows], own)
        same(parts, mine)
        got = lay(poison(SIZE * rows[RANK]))
        call(dist.all_to_all_single, got, lay(torch.cat(own)), [rows[RANK]] * SIZE, rows)
        same(got, torch.cat(mine))
    call(dist.barrier)


def test_collectives() -> None:
    for lay in (torch.clone, spread):
        for async_op in (False, True):
            check_collectives(lay, async_op)


def test_coalesced_and_functional() -> None:
    tensors = [data(RANK), spread(data(RANK, 2))]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    same(tensors, [everyone().sum(0), everyone(2).sum(0)])
    world = dist.group.WORLD
    same(functional.all_reduce(data(RANK), "max", world) + 0, everyone().amax(0))
    same(functional.all_gather_tensor(data(RANK), 0, world) + 0, everyone().flatten(0, 1))
    got = functional.reduce_scatter_tensor(data(RANK, SIZE), "sum", 0, world)
    same(got[0] + 0, everyone(SIZE).sum(0)[RANK])


def test_transfers() -> None:
    for lay in (torch.clone, spread):
        got = lay(poison(50_000))
        steps = [(dist.isend, lay(data(RANK, 50_000)), AFTER), (dist.irecv, got, BEFORE)]
        for work in dist.batch_isend_irecv([dist.P2POp(*step) for step in steps]):
            work.wait()
        same(got, data(BEFORE, 50_000))


def test_objects_and_subgroups() -> None:
    dist.all_gather_object(names := [""] * SIZE, "x" * RANK)
    assert names == ["x" * rank for rank in range(SIZE)]
    dist.broadcast_object_list(objects := [{"from": RANK}], LAST)
    assert objects == [{"from": LAST}]
    dist.gather_object(RANK, gathered := [-1] * SIZE if RANK == 0 else None)
    dist.scatter_object_list(own := [-1], gathered)
    assert own == [RANK]
    ends = dist.new_group([0, LAST])
    if RANK in (0, LAST):
        dist.broadcast(got := data(RANK), LAST, group=ends)
        same(got, data(LAST))
        assert dist.get_backend(ends) == "colld"
        dist.destroy_process_group(ends)


def test_futures() -> None:
    def again(future: torch.futures.Future) -> torch.Tensor:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if RANK == LAST:
        time.sleep(0.05)  # so that the others' futures are not ready at once
    work = dist.all_reduce(spread(data(RANK)), async_op=True)
    same(work.get_future().then(again).wait(), SIZE * everyone().sum(0))
    assert work.is_completed() and work.is_success()


def start_and_drop() -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Every collective that copies its output out. Returns the outputs and their right values."""
    got: list[torch.Tensor] = []
    expected: list[torch.Tensor] = []

    def out(value: torch.Tensor, first: torch.Tensor | None = None) -> torch.Tensor:
        got.append(spread(poison(len(value)) if first is None else first))
        expected.append(value)
        return got[-1]

    def start(function: Any, *args: object) -> None:  # noqa: ANN401
        function(*args, async_op=True)

    if RANK == LAST:
        time.sleep(0.05)  # so that the others' calls cannot end at once
    total, rows, is_root = everyone().sum(0), everyone(SIZE), RANK == LAST
    start(dist.all_reduce, out(total, data(RANK)))
    start(dist.all_reduce_coalesced, [out(total, data(RANK)) for _ in range(2)])
    start(dist.reduce, out(total if is_root else data(RANK), data(RANK)), LAST)
    start(dist.broadcast, out(data(LAST), data(RANK)), LAST)
    start(dist.all_gather, [out(part) for part in everyone()], data(RANK))
    start(dist.all_gather_into_tensor, out(everyone().flatten(0, 1)), data(RANK))
    start(dist.gather, data(RANK), [out(part) for part in everyone()] if is_root else None, LAST)
    start(dist.scatter, out(data(RANK)), list(everyone()) if is_root else None, LAST)
    start(dist.reduce_scatter, out(rows.sum(0)[RANK, None]), list(rows[RANK].split(1)))
    start(dist.reduce_scatter_tensor, out(rows.sum(0)[RANK, None]), rows[RANK])
    start(dist.all_to_all, [out(row) for row in rows[:, RANK].split(1)], list(rows[RANK].split(1)))
    start(dist.all_to_all_single, out(rows[:, RANK]), rows[RANK])
    return got, expected


def test_a_later_collective_brings_earlier_outputs() -> None:
    laters: list[Callable[[], object]] = [
        dist.barrier,
        lambda: dist.all_reduce(data(0)),
        lambda: dist.all_reduce(data(0), async_op=True).wait(),
        lambda: dist.all_reduce(data(0), async_op=True).get_future().wait(),
    ]
    for later in laters:
        got, expected = start_and_drop()
        later()
        same([tensor.clone() for tensor in got], expected)


def test_outputs_arrive_unasked() -> None:
    got, expected = start_and_drop()
    received = spread(poison())
    dist.irecv(received, BEFORE)
    dist.isend(data(RANK), AFTER)
    await_true(lambda: all(map(torch.equal, [received, *got], [data(BEFORE), *expected])))
    dist.barrier()


def test_a_collective_on_an_earlier_output() -> None:
    if RANK == LAST:
        time.sleep(0.05)
    parts, square = [poison() for _ in range(SIZE)], data(RANK, 5)
    dist.all_gather(parts, data(RANK), async_op=True)
    dist.all_reduce(parts[LAST])
    dist.all_reduce(square, async_op=True)
    dist.all_reduce(square.t(), async_op=True)
    dist.all_reduce(square)
    same([parts[LAST], square], [SIZE * data(LAST), SIZE**2 * everyone(5).sum(0)])


def test_a_dropped_work_keeps_its_tensors() -> None:
    dist.all_gather(
        [poison(50_000) for _ in range(SIZE)], poison(50_000)
    )  # A first call may block.
    dist.barrier()
    if RANK == LAST:
        dist.recv(torch.zeros(1), 0)
    parts, tensor = [poison(50_000) for _ in range(SIZE)], data(RANK, 50_000)
    storages = [StorageWeakRef(one.untyped_storage()) for one in (tensor, parts[0])]
    dist.all_gather(parts, tensor, async_op=True)
    kept = parts[1:]
    del parts, tensor
    litter = [poison(50_000) for _ in range(8)]  # in their memory, if that is free
    if RANK == 0:
        assert DEVICE.type == "cuda" or not any(storage.expired() for storage in storages)
        dist.send(torch.zeros(1), LAST)
    dist.barrier()
    same([kept, litter], [list(everyone(50_000)[1:]), [poison(50_000)] * 8])
    await_true(lambda: all(storage.expired() for storage in storages))


def test_compiled_functions() -> None:
    def function(x: torch.Tensor) -> list[torch.Tensor]:
        total, first, parts = x + 1, x + 2, [x * 0 for _ in range(SIZE)]
        dist.barrier()
        dist.all_reduce(total, async_op=True).wait()
        dist.broadcast(first, 0)
        dist.all_gather(parts, x, async_op=True).get_future().wait()
        received = x * 0
        for work in [dist.isend(x, AFTER), dist.irecv(received, BEFORE)]:
            work.wait()
        return [total - SIZE, first - 2, received * 1, torch.stack(parts)]

    compiled = torch.compile(function, backend="aot_eager")
    for _ in range(2):
        same(compiled(data(RANK)), [everyone().sum(0), data(0), data(BEFORE), everyone()])


def test_compiled_ddp() -> None:
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Linear(5, 1)).to(DEVICE)
    ddp = DistributedDataParallel(copy.deepcopy(alone))
    for model, batch in (
        (alone, everyone()),
        (torch.compile(ddp, backend="aot_eager"), data(RANK)),
    ):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(list(ddp.parameters()), list(alone.parameters()))


def test_order_on_streams() -> None:
    needs_gpu()
    expected, values = everyone().sum(0), data(RANK)
    for async_op in (False, True):
        tensor, received = poison(), poison()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            if work := dist.all_reduce(tensor.copy_(values), async_op=async_op):
                work.wait()
            doubled = 2 * tensor
            torch.cuda._sleep(20_000_000)
            for work in [dist.isend(3 * tensor, AFTER), dist.irecv(received, BEFORE)]:
                work.wait()
            same([doubled, received], [2 * expected, 3 * expected])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            if work := dist.all_reduce(tensor, async_op=async_op):
                work.wait()
        for scale in (1, 2):
            tensor.copy_(scale * values)
            graph.replay()
            same(tensor, scale * expected)


def test_gpu_arrays() -> None:
    needs_gpu()
    import colld  # not at the top, since PyTorch must find the backend without that

    with colld.join_env("arrays") as comm:
        for stream in (None, torch.cuda.Stream()):
            handle = stream and stream.cuda_stream
            comm.allreduce(got := data(RANK).bfloat16(), stream=handle)  # through DLPack
            other = data(RANK)
            torch.cuda.synchronize()
            interface = SimpleNamespace(__cuda_array_interface__=other.__cuda_array_interface__)
            comm.allreduce(interface, stream=handle)
            torch.cuda.synchronize()
            same([got.float(), other], [everyone().sum(0)] * 2)


def test_training() -> None:
    losses = train.verify("ddp", 12, DEVICE)
    train.verify("fsdp2", 12, DEVICE)
    gloo = train.verify("ddp", 12, DEVICE, dist.new_group(backend="gloo"))
    torch.testing.assert_close(losses, gloo, rtol=1e-5, atol=0)


def test_forked_workers() -> None:
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    for index, batch in enumerate(loader):
        dist.all_reduce(total := batch.to(DEVICE))
        assert total == SIZE * index
    dist.barrier()


def test_refusals() -> None:
    with raises(ValueError, "only op of sparse"):
        dist.all_reduce(data(0).to_sparse(), ReduceOp.MAX)
    with raises(TypeError, "float8_e4m3fnuz"):
        dist.all_reduce(torch.empty(1, dtype=torch.float8_e4m3fnuz, device=DEVICE))
    with raises(TypeError, "bool has no AVG"):
        dist.all_reduce(data(0).bool(), ReduceOp.AVG)
    with raises(ValueError, "recv has 30 elements"):
        dist.all_gather_into_tensor(poison(), data(0))
    settle(group := dist.new_group(), data(0))
    dist.barrier()  # or the mismatch could fail a peer that is still in the first call
    if RANK == LAST:
        with raises(TypeError, "bool has no AVG"):
            dist.all_reduce(data(0).bool(), ReduceOp.AVG, group)
    with raises(DistBackendError, f"rank {LAST}"):
        settle(group, data(0))


def backend_of(group: dist.ProcessGroup) -> Any:  # noqa: ANN401
    """The dispatcher would answer some bad calls itself."""
    return group._get_backend(DEVICE)


REFUSALS: dict[str, Callable[[Any], object]] = {
    "one tensor for each rank": lambda backend: backend.allreduce([data(0), data(0)]),
    "not 0": lambda backend: backend.broadcast([]),
    "is empty": lambda backend: backend.allreduce_coalesced([]),
    "on meta": lambda backend: backend.allreduce([data(0).to("meta")], dist.AllreduceOptions()),
    "no tensors on": lambda backend: backend.all_gather_single(data(0).to("meta"), data(0)),
    "sparse_coo": lambda backend: backend.broadcast([data(0).to_sparse()]),
    "expanded": lambda backend: backend.allreduce([data(0, 1).expand(6, 5)]),
    "recv has 30": lambda backend: backend.all_gather_single(poison(), data(0)),
    "overlap": lambda backend: backend.all_gather_single(
        whole := poison(6 * SIZE), whole[1:7], dist.distributed_c10d.AllgatherOptions()
    ),
    "root 9": lambda backend: backend.broadcast([data(0)], 9),
}


def test_every_refusal_takes_one_place() -> None:
    settle(group := dist.new_group(), data(0))
    for words, refusal in REFUSALS.items():
        with raises(Exception, words if RANK == LAST else "root 9"):
            (refusal if RANK == LAST else REFUSALS["root 9"])(backend_of(group))
        dist.all_reduce(got := data(RANK), group=group)
        same(got, everyone().sum(0))
        dist.barrier(group)


def test_a_refusal_counts_on_both_communicators() -> None:
    """A second communicator on the host stands in for the GPU's, so that no GPU is needed."""
    backend = backend_of(dist.new_group())
    second = backend._host.comm.split(0)
    backend._gpu = SimpleNamespace(comm=second)
    if RANK == LAST:
        with raises(TypeError, "meta"):
            backend.allreduce([data(0).to("meta")])
    for comm in (backend._host.comm, second):
        if RANK != LAST:
            with raises(RuntimeError, "root 9"):
                comm.broadcast(bytearray(1), root=9)
        comm.barrier()
    backend._gpu = None
    second.leave()


def test_mismatch() -> None:
    with raises(DistBackendError, f"rank {LAST}.* 35 float32"):
        settle(dist.new_group(), data(0, 7 if RANK == LAST else 6))


def test_timeout() -> None:
    settle(group := dist.new_group(), data(0))
    if 0 < RANK < LAST:  # They arrive before rank 0's time starts, so only the last is late.
        dist.all_reduce(data(0), group=group, async_op=True)
    dist.barrier()
    if RANK == 0:
        group.set_timeout(timedelta(seconds=0.2))
    if RANK != LAST:
        with raises(DistBackendError, f"rank {LAST}"):
            settle(group, data(0))
    dist.barrier()


def test_the_groups_timeout() -> None:
    dist.barrier()
    settle(group := dist.new_group(timeout=timedelta(seconds=2)), data(0))
    if RANK != LAST:
        with raises(DistBackendError, f"timed out.*rank {LAST}"):
            settle(group, data(0))
    dist.barrier()


def test_destroying_after_an_exception() -> None:
    """A wait for what is pending would last for the group's time-out of 30 minutes."""
    reduce = functools.partial(dist.all_reduce, async_op=True)
    cases: list[tuple[Any, Any, bool]] = [
        (lambda group: dist.irecv(poison(), 1, group), dist.barrier, False),
        (lambda group: dist.irecv(poison(), 1, group), dist.barrier, True),
        (lambda group: dist.isend(data(0).cpu(), 1, group), dist.barrier, False),
        (
            lambda group: reduce(data(0), group=group),
            lambda g: dist.recv(poison().cpu(), 0, g),
            False,
        ),
    ]
    for start, of_peers, is_caught in cases:
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            settle(group, data(0))
        dist.barrier()
        if RANK == 0:
            works = [start(group) for group in groups]
            with contextlib.suppress(ValueError):
                try:
                    raise ValueError("a bad batch")
                finally:
                    for group in [] if is_caught else groups:
                        dist.destroy_process_group(group)
            for group in groups if is_caught else []:
                dist.destroy_process_group(group)
            for work in works:
                with raises(DistBackendError, "aborted"):
                    work.wait()
            continue
        for group in groups:
            with raises(DistBackendError, "rank 0"):
                of_peers(group)
        for group in groups:
            dist.destroy_process_group(group)


def test_a_clean_destroy_lets_the_peers_finish() -> None:
    for exits in (False, True):
        settle(group := dist.new_group(), data(0))
        if RANK == LAST:
            time.sleep(1)  # longer than a group waits for what it has given up
        dist.all_gather(parts := [poison() for _ in range(SIZE)], data(RANK), group, async_op=True)
        if RANK == 0:
            dist.isend(data(0), LAST, group)
        if RANK == LAST:
            dist.recv(got := poison(), 0, group)
            same(got, data(0))
        with contextlib.suppress(SystemExit):
            try:
                if exits:
                    sys.exit(0)
            finally:
                dist.destroy_process_group(group)
        same(parts, list(everyone()))


def test_starting_again() -> None:
    for daemon_is_away in (True, False):
        dist.destroy_process_group()
        await_clients(0)
        if daemon_is_away:
            away = mock.patch.dict(os.environ, COLLD_SOCKET=f"{store.path}.none")
            with away, raises(DistBackendError, "rank 0: .*colld-run"):
                dist.init_process_group("colld", store=store, rank=RANK, world_size=SIZE)
        elif RANK == 0:
            time.sleep(0.05)  # so that the others would read what the failure has left
        dist.init_process_group("colld", store=store, rank=RANK, world_size=SIZE)
        assert {device.type for device in dist.group.WORLD._device_types} == {"cpu", "cuda"}
        dist.all_reduce(got := data(RANK))
        same(got, everyone().sum(0))


def test_death_under_ddp() -> None:
    model = DistributedDataParallel(torch.nn.Linear(5, 5).to(DEVICE))
    for _ in range(2):  # After the first step, DDP agrees on its buckets.
        model(data(RANK)).sum().backward()
    dist.barrier()
    store.set(f"rank {RANK} has passed", "yes")  # The death could fail a slow rank's barrier.
    if RANK == LAST:
        store.wait([f"rank {rank} has passed" for rank in range(SIZE)])
        time.sleep(0.05)  # so that the others are likely to be in a call
        die()
    start = time.monotonic()
    with raises(RuntimeError, f"rank {LAST}"):
        for _ in range(2):
            model(data(RANK)).sum().backward()
            model.module.weight.grad.cpu()
    print(f"the death was an exception after {time.monotonic() - start:.2f} s")


run(globals())
