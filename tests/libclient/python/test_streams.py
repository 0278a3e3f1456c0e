"""The backend's use of streams, without a GPU: colld-run -n 2 python3 test_streams.py

It needs the simulated CUDA driver. PyTorch cannot run on that, so torch.cuda's streams and events
are replaced by the driver's own, and the tensors are on the host.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_void_p
from datetime import timedelta
from unittest import mock

import torch
from colld.pytorch import shortcut, shutdown, threads
from colld.pytorch.batch import Batch
from colld.pytorch.gpu import Gpu
from colld.pytorch.host import Host
from colld.pytorch.operation import Operation
from colld.pytorch.options import Options
from colld.pytorch.work import Work
from ranks import RANK, await_true, raises, run
from torch_job import same, store

cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
assert not cuda.cuCtxPushCurrent_v2(context)


class Event:
    def __init__(self) -> None:
        self.handle = c_void_p()
        assert not cuda.cuEventCreate(byref(self.handle), 2)

    def record(self, stream: "Stream") -> None:
        assert not cuda.cuEventRecord(self.handle, stream.handle)

    def wait(self, stream: "Stream") -> None:
        assert not cuda.cuStreamWaitEvent(stream.handle, self.handle, 0)

    def query(self) -> bool:
        return not cuda.cuEventQuery(self.handle)


class Stream:
    def __init__(self, *_: object) -> None:
        self.handle = c_void_p()
        assert not cuda.cuStreamCreate(byref(self.handle), 1)
        self.cuda_stream = self.handle.value

    def record_event(self) -> Event:
        (event := Event()).record(self)
        return event

    def query(self) -> bool:
        return not cuda.cuStreamQuery(self.handle)


current = [Stream()]


@contextlib.contextmanager
def on(stream: Stream) -> Iterator[None]:
    current.append(stream)
    try:
        yield
    finally:
        current.pop()


mock.patch.multiple(
    torch.cuda,
    Event=Event,
    Stream=Stream,
    stream=on,
    current_stream=lambda _: current[-1],
    is_current_stream_capturing=lambda: False,
).start()
torch._C._cuda_getCurrentRawStream = lambda _: current[-1].cuda_stream
torch.Tensor.record_stream = lambda tensor, stream: None

options = Options.of(None, timedelta(seconds=30), [0, 1], "streams")
host = Host(torch.distributed.PrefixStore("streams", store), RANK, options, lambda: None)
gpu = Gpu(host, torch.device("cuda", 0), options)
PEER = 1 - RANK


def allreduce(tensor: torch.Tensor, is_async: bool) -> Work:
    bare = shortcut.allreduce(tensor, torch.distributed.AllreduceOptions())
    assert bare
    return gpu.run_shortcut(bare, tensor, tensor, is_async)


def transfer(tensor: torch.Tensor, *, sends: bool) -> Operation:
    return gpu.prepare_transfer(tensor, PEER, sends=sends)


@contextlib.contextmanager
def rank_0_first() -> Iterator[None]:
    """Rank 0 gets through the body without its peer."""
    if RANK == 1:
        host.comm.recv(bytearray(1), 0)
    yield
    if RANK == 0:
        host.comm.send(bytearray(1), 1)


def test_a_wait_orders_the_stream_and_returns() -> None:
    for is_async in (False, True):
        tensor, other = torch.ones(8), Stream()
        with rank_0_first():
            work = allreduce(tensor, is_async)
            ended = work.get_future_result()
            assert not (is_async and RANK == 0) or current[-1].query()
            with on(other):
                work.wait()
            assert RANK == 1 or not (other.query() or work.is_completed() or ended.done())
        await_true(other.query)
        same(tensor, torch.full((8,), 2.0))
        await_true(ended.done)


def test_a_plain_call_follows_the_asynchronous_ones() -> None:
    tensor = torch.ones(8)
    allreduce(tensor, True)
    allreduce(tensor, False).wait(timedelta(seconds=30))
    same(tensor, torch.full((8,), 4.0))


def test_transfers_do_not_wait_for_each_other() -> None:
    sent, got = torch.full((1 << 20,), float(RANK)), torch.empty(1 << 20)
    with rank_0_first():
        works = [gpu.transfer(transfer(got, sends=False), PEER, sends=False)]
        works.append(gpu.transfer(transfer(sent, sends=True), PEER, sends=True))
        for work in works:
            work.wait()
    gpu.synchronize()
    same(got, torch.full_like(got, PEER))


def test_a_batch_starts_at_its_end() -> None:
    sent, got, batch = torch.full((1 << 20,), float(RANK)), torch.empty(1 << 20), Batch()
    work = batch.defer(transfer(got, sends=False), is_async=True)
    ended = batch.defer(transfer(sent, sends=True), is_async=True).get_future_result()
    with raises(RuntimeError, "only when coalescing has ended"):
        work.wait()
    batch.end(gpu.run)
    work.wait(timedelta(seconds=30))
    same(got, torch.full_like(got, PEER))
    await_true(ended.done)


def test_an_asynchronous_barrier_follows_the_stream() -> None:
    tensor = torch.ones(8)
    if RANK == 1:
        store.wait(["has returned"])
    allreduce(tensor, False)
    work = gpu.barrier(host, 30)
    assert RANK == 1 or not work.is_completed()
    store.set("has returned", "yes")
    work.wait()
    same(tensor, torch.full((8,), 2.0))


def test_destroying_a_group_waits_for_no_other() -> None:
    """Freeing GPU memory would wait for the receive."""
    running = len(threads._running)
    other_host = Host(torch.distributed.PrefixStore("other", store), RANK, options, lambda: None)
    other, tensor = Gpu(other_host, gpu.device, options), torch.full((8,), float(RANK))
    other.barrier(other_host, 30).wait()
    if RANK == 1:
        store.wait(["has destroyed"])
    work = gpu.transfer(transfer(tensor, sends=RANK == 1), PEER, sends=RANK == 1)
    shutdown.shut_down(other_host, other)
    other.comm.check()
    store.set("has destroyed", "yes")
    work.wait(timedelta(seconds=30))
    same(tensor, torch.ones(8))
    await_true(lambda: len(threads._running) <= running)


run(globals())
shutdown.shut_down(host, gpu)
