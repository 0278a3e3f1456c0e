"""What else programs expect of Gloo and NCCL: colld-run -n 3 python3 test_contract.py"""

import os
import pickle
import signal
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import SkipTest, mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from colld.pytorch.batch import Batch
from colld.pytorch.join import join
from colld.pytorch.options import Options
from ranks import LAST, RANK, SIZE, await_true, raises, run, signal_when_blocked
from torch.distributed import DistBackendError
from torch.nn.parallel import DistributedDataParallel
from torch_job import (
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

c10d = torch._C._distributed_c10d
HAS_PYTHON_BACKENDS = torch.__version__ >= (2, 16)


def full(value: float, count: int = 3) -> torch.Tensor:
    return torch.full((count,), float(value))


def wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()


def test_tags_select_messages() -> None:
    counts = {tag: 50_000 * (tag % 2) + tag for tag in range(5)}
    sends = [dist.isend(full(tag + RANK, counts[tag]), AFTER, tag=tag) for tag in counts]
    sends += [dist.isend(full(value), AFTER, tag=7) for value in (1, 2)]
    for tag in (3, 0, 4):
        dist.recv(got := spread(full(-1, counts[tag])), BEFORE, tag=tag)
        same(got, full(tag + BEFORE, counts[tag]))
    rest = [(tag, full(-1, counts.get(tag, 3))) for tag in (7, 2, 7, 1)]
    wait([dist.irecv(got, BEFORE, tag=tag) for tag, got in rest] + sends)
    same([got[0].item() for _, got in rest], [1.0, 2.0 + BEFORE, 2.0, 1.0 + BEFORE])


def test_a_message_may_be_shorter_but_not_longer() -> None:
    sends = [dist.isend(full(value, count), AFTER) for value, count in ((1, 2), (2, 4), (3, 3))]
    dist.recv(got := spread(full(0)), BEFORE)
    same(got.tolist(), [1.0, 1.0, 0.0])
    with raises(DistBackendError, f"rank {BEFORE} sent 16 bytes to a tensor of 12"):
        dist.recv(got, BEFORE)
    dist.recv(got, BEFORE)
    same(got, full(3))
    wait(sends)


def test_more_sends_than_the_library_queues() -> None:
    values, got = torch.arange(2100.0), torch.zeros(2100)
    sends = [dist.isend(value, AFTER) for value in values]
    wait([dist.irecv(one, BEFORE) for one in got] + sends)
    same(got, values)


def test_any_source() -> None:
    group = dist.new_group()
    if RANK != 0:
        wait([dist.isend(full(10 * RANK + tag), 0, group, tag) for tag in (1, 2, 2)])
    else:
        for tag, expected in ((2, [*range(1, SIZE)] * 2), (1, [*range(1, SIZE)])):
            sources = []
            for _ in expected:
                sources.append(dist.recv(got := full(0), group=group, tag=tag))
                same(got, full(10 * sources[-1] + tag))
            assert sorted(sources) == sorted(expected)
    if RANK == 0:  # Of two receives that could take a message, the earlier does.
        works = [dist.irecv(got := full(0), group=group), dist.irecv(other := full(0), LAST, group)]
    dist.barrier(group)
    if RANK == LAST:
        wait([dist.isend(full(value), 0, group) for value in (1, 2)])
    if RANK == 0:
        wait(works)
        same([got, other, works[0]._source_rank()], [full(1), full(2), LAST])
    dist.destroy_process_group(group)


def test_any_source_outlasts_a_sender() -> None:
    group = dist.new_group()
    for turn in range(1, SIZE):
        if RANK == 0:
            assert dist.recv(full(0), group=group) == turn
        if turn == RANK:
            dist.send(full(0), 0, group)
            dist.destroy_process_group(group)
        dist.barrier()
    if RANK == 0:
        group.set_timeout(timedelta(seconds=0.1))
        with raises(DistBackendError, "no rank sent tag 3 within 0.1 s"):
            dist.recv(full(0), group=group, tag=3)
        dist.destroy_process_group(group)


def test_types_that_are_only_moved() -> None:
    for dtype in (torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.uint16):
        bits = [torch.full((4,), rank + 1, dtype=torch.uint8).to(DEVICE) for rank in range(SIZE)]
        got = torch.zeros(4 * SIZE, dtype=torch.uint8, device=DEVICE)
        dist.all_gather_into_tensor(got.view(dtype), bits[RANK].view(dtype))
        same(got, torch.cat(bits))


def test_sparse_allreduce() -> None:
    dense = [(data(rank) * (data(rank + 1)[:, :1] > 0) * rank) for rank in range(SIZE)]
    for dimensions in (1, 2):
        work = dist.all_reduce(got := dense[RANK].to_sparse(dimensions), async_op=True)
        same([work.get_future().wait()[0].to_dense(), got.to_dense()], [sum(dense)] * 2)
    with raises(ValueError, rf"rank {LAST}'s sparse tensor has the shape \[7, 5\]"):
        dist.all_reduce(data(0, 7 if RANK == LAST else 6).to_sparse())
    model = DistributedDataParallel(torch.nn.Embedding(SIZE + 1, 2, sparse=True, device=DEVICE))
    model(torch.tensor([RANK, SIZE], device=DEVICE)).sum().backward()
    same(model.module.weight.grad.to_dense()[:, 0].tolist(), [1 / SIZE] * SIZE + [1.0])


def test_monitored_barrier() -> None:
    """The words are Gloo's, which programs and their tests look for."""
    everybody = ", ".join(map(str, range(1, SIZE)))
    ms = 1000 if SIZE > 2 else 100  # The ranks before the last must be in time.
    cases = [
        ([LAST], ms / 1000, False, f"Rank {LAST} failed to pass monitoredBarrier in {ms} ms"),
        (range(1, SIZE), 0.1, True, f"Ranks {everybody} failed to pass monitoredBarrier"),
        ([], 0, False, "Rank 0 timed out in monitoredBarrier after 0 ms"),
    ]
    for late, seconds, wait_all_ranks, words in cases:
        group = dist.new_group()
        group.monitored_barrier(timedelta(seconds=30))
        dist.barrier()
        if RANK not in late:
            with raises(RuntimeError, f"Rank {RANK} successfully reached" if RANK else words):
                group.monitored_barrier(timedelta(seconds=seconds), wait_all_ranks=wait_all_ranks)
        dist.barrier()
        dist.destroy_process_group(group)
    if torch.__version__ >= (2, 14):
        dist.monitored_barrier()


def test_split_group() -> None:
    if (2, 12) <= torch.__version__ < (2, 15) and not torch.cuda.is_available():
        raise SkipTest("this release splits no group without a GPU")
    world = dist.group.WORLD
    world.bound_device_id = torch.device("cuda", DEVICE.index or 0)  # Older releases insist.
    try:
        part = dist.split_group(split_ranks=[[0, LAST]], group_desc="ends")
    finally:
        world.bound_device_id = None
    if RANK not in (0, LAST):
        assert part in (None, dist.GroupMember.NON_GROUP_MEMBER)
        return
    part.bound_device_id = None
    assert (part.group_desc, dist.get_process_group_ranks(part)) == ("ends", [0, LAST])
    same(functional.all_reduce(data(RANK), "sum", part) + 0, data(0) + data(LAST))
    with raises(DistBackendError, f'"ends.*rank {LAST}'):
        settle(part, data(0, 6 + RANK))
    dist.destroy_process_group(part)


def test_errors_use_the_jobs_names() -> None:
    group = dist.new_group([LAST - 1, LAST], group_desc="tensor_parallel")
    if RANK >= LAST - 1:
        settle(group, data(0))
        group.set_timeout(timedelta(seconds=0.1))
    dist.barrier()  # or the time-out could fail a peer that is still in the first call
    if RANK == LAST - 1:
        with raises(DistBackendError, f'"tensor_parallel.*rank {LAST} never arrived'):
            settle(group, data(0))
        assert group._get_backend(DEVICE).get_error() == c10d.ErrorType.TIMEOUT
    dist.barrier()


def test_the_backends_own_errors_use_global_ranks() -> None:
    group = dist.new_group([LAST - 1, LAST])
    first, last = (f"{'global ' * (SIZE > 2)}rank {rank}" for rank in (LAST - 1, LAST))
    if RANK >= LAST - 1:
        with raises(ValueError, f"^{last}'s sparse.* but {first}'s"):
            dist.all_reduce(data(0, 6 + RANK).to_sparse(), group=group)
    if RANK == LAST:
        dist.send(full(0, 4), LAST - 1, group)
    if RANK == LAST - 1:
        with raises(DistBackendError, f": {last} sent 16 bytes"):
            dist.recv(full(0), LAST, group)
    dist.barrier()  # The send must end before the monitored barrier aborts the group.
    if RANK == LAST - 1:
        with raises(RuntimeError, "Rank 1 failed.* 50 ms" + rf" \({last}\)" * (SIZE > 2)):
            group.monitored_barrier(timedelta(seconds=0.05))
    dist.barrier()


def test_coalescing_with_a_device() -> None:
    for async_ops in (False, True):
        sums, first, received = [data(RANK), spread(data(RANK))], data(RANK), spread(poison())
        with dist._coalescing_manager(device=DEVICE, async_ops=async_ops) as manager:
            dist.isend(data(RANK), AFTER)
            dist.irecv(received, BEFORE)
            work = dist.broadcast(first, 0, async_op=True)
            future = work.get_future()
            for tensor in sums:
                dist.all_reduce(tensor)
        manager.wait()
        same([*sums, first, received], [everyone().sum(0)] * 2 + [data(0), data(BEFORE)])
        assert any(result is first or torch.equal(result, first) for result in future.wait())


def test_a_batch_starts_together() -> None:
    if HAS_PYTHON_BACKENDS:
        raise SkipTest("PyTorch sees to that")
    world, got = dist.group.WORLD, [poison(), poison()]
    steps = [dist.P2POp(dist.irecv, one, BEFORE) for one in got]
    steps += [dist.P2POp(dist.isend, data(RANK), AFTER)] * 2
    settle(world, data(0))
    with mock.patch.object(Batch, "end", autospec=True, side_effect=Batch.end) as end:
        wait(dist.batch_isend_irecv(steps))
    assert [len(call.args[0].result()) for call in end.call_args_list] == [len(steps)]
    same(got, [data(BEFORE)] * 2)


def calls_on(group: dist.ProcessGroup, device: torch.device) -> None:
    """Some come from Python, and some from C++."""
    own, every = data(RANK).to(device), everyone().to(device)
    dist.all_reduce(total := own.clone(), group=group)
    dist.all_gather(parts := list(0 * every), own, group)
    dist.all_gather_into_tensor(whole := 0 * every.flatten(0, 1), own, group)
    same([total, parts, whole], [every.sum(0), list(every), every.flatten(0, 1)])
    same(functional.all_reduce(own, "max", group) + 0, every.amax(0))
    same(functional.all_gather_tensor(own, 0, group) + 0, whole)
    steps = [(dist.isend, own, AFTER), (dist.irecv, total, BEFORE)]
    wait(dist.batch_isend_irecv([dist.P2POp(*step, group) for step in steps]))
    same(total, every[BEFORE])
    model = DistributedDataParallel(torch.nn.Linear(5, 1, device=device), process_group=group)
    model(own).sum().backward()
    torch.testing.assert_close(model.module.weight.grad[0], every.sum(1).mean(0))
    dist.barrier(group)


def test_all_gather_into_a_given_tensor() -> None:
    """Only torch.compile makes this call."""
    gather = torch.ops._c10d_functional.all_gather_into_tensor_out
    for backend, device in (("colld", DEVICE), ("gloo", "cpu"), ("cpu:gloo,cuda:colld", "cpu")):
        group, got = dist.new_group(backend=backend), poison(6 * SIZE).to(device)
        functional.wait_tensor(gather(data(RANK).to(device), SIZE, group.group_name, out=got))
        same(got, everyone().flatten(0, 1).to(device))
        dist.destroy_process_group(group)


def test_beside_gloo() -> None:
    for backends in ("cpu:gloo,cuda:colld", "cuda:colld,cpu:gloo"):
        group = dist.new_group(backend=backends)
        group.set_timeout(timedelta(seconds=30))
        ours = group._get_backend(torch.device("cuda"))
        assert isinstance(group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
        for device in (torch.device("cpu"), DEVICE):
            calls_on(group, device)
            assert (ours._get_sequence_number_for_group() > 0) == (device.type == "cuda")
        group.monitored_barrier(timedelta(seconds=30))
        dist.destroy_process_group(group)
    if not HAS_PYTHON_BACKENDS:
        with raises(ValueError, '"cpu:colld,cuda:gloo" needs PyTorch 2.16'):
            dist.new_group(backend="cpu:colld,cuda:gloo")


def test_options_and_sequence_numbers() -> None:
    group = dist.new_group(timeout=timedelta(seconds=77), pg_options=Options(True))
    backend = group._get_backend(DEVICE)
    options = backend.options
    assert (options._timeout.seconds, options.global_ranks_in_group) == (77, [*range(SIZE)])
    assert options.is_high_priority_stream and options.group_name == group.group_name
    for number in range(3):
        assert group._get_sequence_number_for_group() == number
        work = dist.all_reduce(spread(data(0)) if number else data(0), group=group, async_op=True)
        assert work.get_future_result().wait() == c10d.WorkResult.SUCCESS.value
    assert DEVICE.type == "cpu" or backend._gpu._own.torch.priority < 0
    dist.destroy_process_group(group)


def calls_for_instruments() -> None:
    dist.all_reduce(data(RANK))
    dist.all_gather_into_tensor(got := poison(6 * SIZE), data(RANK), async_op=True).wait()
    same(got, everyone().flatten(0, 1))
    dist.all_to_all_single(got, got.clone())
    dist.broadcast(data(RANK), 0)
    functional.all_reduce(data(RANK), "sum", dist.group.WORLD).wait()
    wait([dist.isend(data(RANK), AFTER), dist.irecv(poison(), BEFORE)])
    dist.barrier()


def test_the_profiler() -> None:
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        calls_for_instruments()
    events = [event for event in profile.events() if event.name.startswith("colld:")]
    names = ["all_reduce", "all_gather", "all_to_all", "broadcast", "all_reduce"]
    names += ["send", "recv", "barrier"]
    assert [event.name.removesuffix("_coalesced")[6:] for event in events] == names, events
    assert events[1].input_shapes == [[6 * SIZE, 5], [6, 5]]


def test_comm_debug_mode() -> None:
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        calls_for_instruments()
    counts = {op.__name__: count for op, count in mode.get_comm_counts().items()}
    names = "allreduce_", "_allgather_base_", "alltoall_base_", "broadcast_", "all_reduce"
    assert {name: counts.get(name) for name in names} == dict.fromkeys(names, 1), counts


def test_the_flight_recorder() -> None:
    if not HAS_PYTHON_BACKENDS:
        raise SkipTest("before 2.16, only a backend in C++ can write to it")

    def states(dump: bytes) -> list[tuple[str, str]]:
        own = [e for e in pickle.loads(dump)["entries"] if e["process_group"][1] == "recorded"]
        return [(entry["profiling_name"], entry["state"]) for entry in own]

    def now() -> list[tuple[str, str]]:
        return states(c10d._dump_fr_trace(backend="colld"))

    group = dist.new_group(group_desc="recorded")
    dist.all_reduce(data(0), group=group)
    dist.broadcast(spread(data(0)), 0, group, async_op=True)
    ended = [("colld:all_reduce", "completed"), ("colld:broadcast", "completed")]
    await_true(lambda: now() == ended)
    dist.barrier()
    if RANK == 0:
        group.set_timeout(timedelta(seconds=0.1))
        dump = Path(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{RANK}")
        dump.unlink(missing_ok=True)
        with raises(DistBackendError, "timed out"):
            settle(group, data(0))
        await_true(lambda: dump.exists() and dump.read_bytes().endswith(pickle.STOP))
        dumped = states(dump.read_bytes())
        assert dumped == [*ended, ("colld:all_reduce", "scheduled")], dumped
    dist.barrier()


def test_ctrl_c_ends_any_wait() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    alone: Any = {"timeout": 20, "global_ranks": [0, 1]}
    waits: list[Callable[[Any], object]] = [
        lambda group: dist.all_reduce(full(0), group=group),
        lambda group: dist.all_reduce(data(0), group=group),  # a GPU's first
        lambda group: dist.barrier(group),
        lambda group: group.monitored_barrier(timedelta(minutes=5)),
        lambda group: dist.send(full(0), 1, group),
        lambda group: dist.recv(full(0), 1, group),
        lambda group: dist.recv(full(0), group=group),
        lambda group: (dist.barrier(group, async_op=True), group.shutdown()),
        lambda group: join(dist.PrefixStore("alone", store), 0, alone),
    ]
    for waits_for_good in waits:
        group = dist.new_group()
        if RANK == 0:
            with raises(KeyboardInterrupt, ""):
                signal_when_blocked(signal.SIGINT)
                waits_for_good(group)
        dist.barrier()
        group.abort()


def test_transfers_before_and_after_the_first_collective() -> None:
    """The host drives the early ones, and so must drive their other halves."""
    needs_gpu()
    group, got = dist.new_group(), [poison() for _ in range(3)]
    works = [dist.isend(data(index), AFTER, group) for index in range(2)]
    works.append(dist.irecv(got[0], BEFORE, group))
    dist.all_reduce(data(0), group=group)
    works += [dist.irecv(one, BEFORE, group) for one in got[1:]]
    wait([*works, dist.isend(data(2), AFTER, group)])
    same(got, [data(index) for index in range(3)])
    dist.destroy_process_group(group)


def test_transfers_and_barriers_do_not_block_the_thread() -> None:
    needs_gpu()
    settle(dist.group.WORLD, data(0))
    got, values = poison(), data(0)
    if RANK == 0:
        dist.irecv(got, 1).wait()
        barrier = dist.barrier(async_op=True)
        assert not barrier.is_completed()
        store.set("has returned", "yes")
    else:
        store.wait(["has returned"])
        if RANK == 1:
            dist.send(values, 0)
        barrier = dist.barrier(async_op=RANK == 1)
    assert not barrier or barrier.wait()
    same(got, poison() if RANK else values)


def test_captured_transfers() -> None:
    needs_gpu()
    settle(dist.group.WORLD, data(0))
    sent, got = data(RANK), poison()
    steps = [dist.P2POp(dist.isend, sent, AFTER), dist.P2POp(dist.irecv, got, BEFORE)]
    wait(dist.batch_isend_irecv(steps))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        wait(dist.batch_isend_irecv(steps))
    for scale in (2, 3):
        sent.copy_(scale * data(RANK))
        graph.replay()
        same(got, scale * data(BEFORE))


def test_a_late_future_does_not_wait_for_later_work() -> None:
    needs_gpu()
    settle(dist.group.WORLD, data(0))
    early, late, expected = data(RANK), data(RANK), everyone().sum(0).cpu()
    work = dist.all_reduce(early, async_op=True)
    if RANK == 0:
        dist.all_reduce(late, async_op=True)
        work.get_future().wait()
        await_true(torch.cuda.current_stream().query)
        store.set("has its future", "yes")
    else:
        store.wait(["has its future"])
        dist.all_reduce(late)
    dist.barrier()
    same([early.cpu(), late.cpu()], [expected] * 2)


def test_a_device_id_connects_groups_at_once() -> None:
    """The last test, since it replaces the default group."""
    needs_gpu()
    dist.destroy_process_group()
    own = dist.PrefixStore("device_id", store)
    dist.init_process_group("colld", store=own, rank=RANK, world_size=SIZE, device_id=DEVICE)
    mesh = dist.init_device_mesh("cuda", (1, SIZE))
    for number, group in enumerate((dist.group.WORLD, dist.new_group(), mesh.get_group(1))):
        got, values = poison(), data(0)
        if RANK == 0:
            dist.irecv(got, 1, group).wait()
            store.set(f"has returned {number}", "yes")
        if RANK == 1:
            store.wait([f"has returned {number}"])
            dist.send(values, 0, group)
        same(got, poison() if RANK else values)
    dist.destroy_process_group()


run(globals())
