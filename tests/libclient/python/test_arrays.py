"""The package without PyTorch: colld-run -n 3 python3 test_arrays.py"""

import array
import contextlib
import ctypes
import gc
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import colld
import numpy as np
from ranks import LAST, RANK, SIZE, allow_death, die, raises, run, signal_when_blocked

allow_death()
comm = colld.join_env(device=colld.HOST, timeout=30)
UNEVEN = [3 * rank for rank in range(SIZE)]


def data(rank: int, length: int = 12, dtype: str = "int32") -> np.ndarray:
    return np.random.default_rng(rank).integers(1, 5, length).astype(dtype)


def everyone(length: int = 12, dtype: str = "int32") -> np.ndarray:
    return np.stack([data(rank, length, dtype) for rank in range(SIZE)])


def poison(length: int, dtype: str = "int32") -> np.ndarray:
    return np.full(length, 99, dtype)


def same(got: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_array_equal(got, expected)


def another() -> colld.Communicator:
    part = comm.split(0)
    assert part
    return part


def test_types_and_ops() -> None:
    ops = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
    for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"):
        for op, function in (ops if "f" in dtype else ops | bitwise).items():
            # Negative where the type allows it, so that its sign matters.
            inputs, got = everyone(12, dtype) - np.array(3, dtype), poison(12, dtype)
            comm.allreduce(inputs[RANK], got, op=op)
            same(got, function.reduce(inputs, dtype=dtype))
    got = data(RANK, dtype="f8")
    comm.allreduce(got, op="avg")
    np.testing.assert_allclose(got, everyone().mean(0))
    got = data(RANK)
    comm.allreduce(got, op="premul_sum", factor=np.int32(RANK))
    same(got, np.arange(SIZE) @ everyone())


def test_rooted() -> None:
    got = data(RANK)
    comm.reduce(got, root=LAST)
    same(got, everyone().sum(0) if RANK == LAST else data(RANK))
    comm.broadcast(got := data(RANK), root=LAST)
    same(got, data(LAST))
    for counts in (None, UNEVEN):
        parts = [data(rank, counts[rank] if counts else 12) for rank in range(SIZE)]
        whole = np.concatenate(parts)
        got = poison(len(whole))
        comm.gather(parts[RANK], got if RANK == LAST else None, root=LAST, counts=counts)
        same(got, whole if RANK == LAST else poison(len(whole)))
        got = poison(len(parts[RANK]))
        comm.scatter(whole if RANK == LAST else None, got, root=LAST, counts=counts)
        same(got, parts[RANK])


def test_blocks() -> None:
    for counts in (None, UNEVEN):
        sizes = counts or [4] * SIZE
        own = slice(sum(sizes[:RANK]), sum(sizes[: RANK + 1]))
        comm.allgather(data(0, sum(sizes))[own], got := poison(sum(sizes)), counts=counts)
        same(got, data(0, sum(sizes)))
        comm.reduce_scatter(data(RANK, sum(sizes)), got := poison(sizes[RANK]), counts=counts)
        same(got, everyone(sum(sizes)).sum(0)[own])
        got, received = poison(SIZE * sizes[RANK]), counts and [sizes[RANK]] * SIZE
        comm.alltoall(data(RANK, sum(sizes)), got, send_counts=counts, recv_counts=received)
        same(got, everyone(sum(sizes))[:, own].flatten())
    ones = np.ones(SIZE, "int64")
    comm.alltoall(data(RANK, SIZE), got := poison(SIZE), send_counts=ones, recv_counts=ones)
    same(got, everyone(SIZE)[:, RANK])


class OnlyDLPack:
    def __init__(self, values: np.ndarray) -> None:
        self.__dlpack_device__ = values.__dlpack_device__
        self.values = values

    def __dlpack__(self, **options: Any) -> object:  # noqa: ANN401
        return self.values.__dlpack__(**options)


class OnlyCudaInterface:
    def __init__(self, values: np.ndarray) -> None:
        self.__cuda_array_interface__ = values.__array_interface__


def test_protocols() -> None:
    for wrap in (OnlyDLPack, OnlyCudaInterface, memoryview):
        got = data(RANK, 14)[2:].reshape(3, 1, 4)
        comm.allreduce(wrap(got))
        same(got.flatten(), everyone(14).sum(0)[2:])
        with raises(ValueError, "not contiguous"):
            comm.allreduce(wrap(got.T))
        with raises(TypeError, "no type .*(complex64|Zf)"):
            comm.allreduce(wrap(got.astype("complex64")))
    comm.allgather(bytes([RANK]), gathered := bytearray(SIZE))
    assert gathered == bytes(range(SIZE))
    comm.allreduce(numbers := array.array("d", [1.5]))
    assert numbers[0] == 1.5 * SIZE
    comm.allreduce(shorts := (ctypes.c_int16 * 1)(-2))
    assert shorts[0] == -2 * SIZE
    shared = np.frombuffer(colld.allocate(48), "int32")
    gc.collect()
    shared += data(RANK)
    comm.allreduce(shared)
    same(shared, everyone().sum(0))


def test_requests_and_groups() -> None:
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    sent = data(RANK, 300_000)
    alive = weakref.ref(sent)
    comm.send(sent, after, wait=False)
    del sent
    assert alive() is not None, "the array must outlive a request that nobody keeps"
    comm.barrier()
    comm.recv(got := poison(300_000), before)
    same(got, data(before, 300_000))
    with comm.group():
        comm.send(data(RANK), after)
        comm.recv(got := poison(12), before)
    same(got, data(before))
    for _ in range(2):
        comm.barrier()
    assert alive() is None


def test_a_wait_lets_threads_and_signals_through() -> None:
    got = poison(12)
    request = comm.recv(got, RANK, wait=False)
    with raises(TimeoutError, "not ended"):
        request.wait(0.01)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with raises(KeyboardInterrupt, ""):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        request.wait()
    threading.Timer(0.01, comm.send, [data(7), RANK]).start()
    request.wait()
    same(got, data(7))


def test_leaving_in_a_signals_handler() -> None:
    """The handler may find the thread in a call, with the communicator's lock."""
    part = another()
    with part._lock:
        part.leave()
    with raises(colld.Error, "has left"):
        part.barrier()


def test_the_version() -> None:
    assert colld.__version__ == importlib.metadata.version("colld")


def test_refusals() -> None:
    with raises(ValueError, f"recv has 12 elements, but the call needs {12 * SIZE}"):
        comm.allgather(data(0), data(0))
    with raises(TypeError, "int32, float32"):
        comm.allreduce(data(0), data(0, dtype="f4"))
    with raises(ValueError, "read-only"):
        comm.allreduce(b"abcd")
    with raises(TypeError, ">i4"):
        comm.allreduce(data(0, dtype=">i4"))
    with raises(TypeError, "a list is not an array"):
        comm.allreduce([1])
    with raises(ValueError, "no op 'mean'"):
        comm.allreduce(data(0), op="mean")
    with raises(TypeError, "no option 'async_op'"):
        comm.barrier(async_op=True)  # type: ignore[call-arg]
    with raises(colld.Error, "root 9"):
        comm.broadcast(data(0), root=9)
    with raises(Exception, "4294967296 is out of range"):
        comm.broadcast(data(0), root=2**32)
    with raises(OverflowError, "4294967296"):
        comm.shrink([2**32])
    with raises(OverflowError, "4294967295"):
        colld.join("none", 0, 1, device=2**32 - 1)
    with raises(TypeError, "give both"):
        comm.alltoall(data(0), data(0), send_counts=UNEVEN)
    with another() as part:
        if RANK == LAST:
            with raises(TypeError, "bool"):
                part.allreduce(data(0, dtype="bool"))
        with raises(colld.Error, f"rank {LAST}"):
            part.allreduce(data(0))
        with raises(colld.Error, f"rank {LAST}"):
            part.check()
    with raises(colld.Error, "has left"):
        part.barrier()


class Raises:
    def __init__(self, error: BaseException) -> None:
        self.error = error

    @property
    def __array_interface__(self) -> object:
        raise self.error


def test_every_refusal_takes_one_place() -> None:
    refusals: list[Callable[[colld.Communicator], object]] = [
        lambda part: part.allreduce([1]),
        lambda part: part.broadcast(data(0), root=9),
        lambda part: part.broadcast(data(0), root=2**32),
        lambda part: part.allreduce(Raises(colld.Error("no stream", colld.Status.DEVICE))),
        lambda part: part.allreduce(Raises(KeyboardInterrupt())),
        lambda part: part.split(2**32),
        lambda part: part.split(-2),
    ]
    for refusal in refusals:
        with another() as part:
            with raises(BaseException, ""):
                refusal(part) if RANK == LAST else part.broadcast(data(0), root=9)
            part.barrier()
    with raises(colld.Error, "in the group was refused"), comm.group():
        with raises(TypeError, "not an array"):
            comm.allreduce([1])
        with raises(colld.Error, "inside its group"):
            comm.leave()
    comm.barrier()


def test_a_refused_transfer_takes_one_place() -> None:
    with another() as part:
        if RANK == 0:
            with raises(TypeError, "not an array"):
                part.send([1], 1)
            part.send(data(0), 1)
            with raises(TypeError, "not an array"):
                part.send([1], 1)
            with raises(colld.Error, "2 refused calls"):
                part.send(data(0), 1)
        elif RANK == 1:
            with raises(colld.Error, "buf is NULL"):
                part.recv(colld.Buffer(0, 12, "int32"), 0)
            part.recv(poison(12), 0)
            with raises(colld.Error, "2 refused calls"):
                part.recv(poison(12), 0)
        comm.barrier()


def test_an_interrupted_wait_takes_no_second_place() -> None:
    def interrupt(*_: object) -> None:
        raise RuntimeError("an alarm")

    with another() as part:
        if RANK == 0:
            signal.signal(signal.SIGALRM, interrupt)
            with raises(RuntimeError, "an alarm"):
                signal_when_blocked(signal.SIGALRM)
                part.barrier()
        comm.barrier()
        if RANK != 0:
            part.barrier()
        part.barrier()


def test_ids_and_forks() -> None:
    comm.broadcast(identity := bytearray(colld.create_id()), root=0)
    with colld.join_id(bytes(identity), LAST - RANK, SIZE, device=colld.HOST) as mirror:
        assert (mirror.rank, mirror.size) == (LAST - RANK, SIZE)
    if not (child := os.fork()):
        with raises(colld.Error, "fork"):
            comm.barrier()
        colld.join(f"child-{RANK}", 0, 1, device=colld.HOST).barrier()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    comm.barrier()


def test_no_daemon() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"COLLD_SOCKET": f"{folder}/none"}
        command = [sys.executable, "-c", "import colld; colld.create_id()"]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "colld-run" in ended.stderr, ended.stderr


class OnlyCopies(OnlyDLPack):
    def __dlpack__(self, **options: Any) -> object:  # noqa: ANN401
        return self.values.__dlpack__(copy=True, **options)


def new_stream() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """Its tests follow the forks, which cannot use a driver that their parent has started."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise SkipTest("it needs a CUDA driver, real or simulated") from None
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not cuda.cuCtxPushCurrent_v2(context)
    assert not cuda.cuStreamCreate(ctypes.byref(stream), 1)
    return cuda, stream


def test_a_stream_keeps_its_arrays() -> None:
    cuda, stream = new_stream()
    with another() as part:
        for grouped in (False, True):
            sent, got = data(RANK), poison(12)
            alive = weakref.ref(sent)
            if RANK == LAST:  # The others' streams stand still meanwhile.
                comm.barrier()
            with part.group() if grouped else contextlib.nullcontext():
                part.allreduce(sent, got, stream=stream.value)
                del sent
            part.barrier(stream=stream.value)
            if RANK != LAST:
                assert alive() is not None, "the stream has yet to read the array"
                comm.barrier()
            assert not cuda.cuStreamSynchronize(stream)
            same(got, everyone().sum(0))
            part.flush()
            assert alive() is None
        held = []
        for _ in range(50):
            held.append(weakref.ref(got := data(RANK)))
            part.allreduce(got, stream=stream.value)
            assert not cuda.cuStreamSynchronize(stream)
        assert not any(alive() is not None for alive in held[:25]), "they pile up without a flush"

        graph, alive = ctypes.c_void_p(), weakref.ref(got)
        assert not cuda.cuStreamBeginCapture_v2(stream, 0)
        part.allreduce(got, stream=stream.value)
        assert not cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
        del got
        part.flush()
        assert alive() is not None, "the graph may be replayed"
        assert not cuda.cuGraphDestroy(graph)
    assert alive() is None


def test_read_only_inputs_on_a_stream() -> None:
    cuda, stream = new_stream()
    with another() as part:
        part.barrier(stream=stream.value)
        for sent, length in ((bytes([RANK + 1]) * 600, 600), (np.uint8(RANK + 1), 1)):
            got = poison(length * SIZE, "u1")
            if RANK == LAST:  # The others' streams stand still until they have reused memory.
                comm.barrier()
            part.barrier(stream=stream.value)
            part.allgather(sent, got, stream=stream.value)
            litter = [(poison(length, "u1"), bytearray(b"x" * (length - 1))) for _ in range(100)]
            if RANK != LAST:
                comm.barrier()
            assert not cuda.cuStreamSynchronize(stream)
            del litter
            part.check()
            same(got, np.arange(1, SIZE + 1).repeat(length))
        with raises(ValueError, "only a copy"):
            part.allreduce(OnlyCopies(data(0)), poison(12), stream=stream.value)


def test_repair_and_grow() -> None:
    """The last rank is replaced by itself, and then joins once more."""
    with another() as part:
        stale = part.recv(poison(1), LAST, wait=False) if RANK == 0 else None
        comm.barrier()
        if RANK == LAST:
            mended = colld.join_spare("spares", global_ranks=[LAST], device=colld.HOST)
        else:
            (mended := part).repair("spares", [LAST])
        with mended:
            assert (mended.rank, mended.size) == (RANK, SIZE)
            mended.allreduce(got := data(RANK))
            same(got, everyone().sum(0))
        if stale:
            with raises(colld.Error, "began a repair"):
                stale.wait()
    first = comm.split(None if RANK == LAST else 0)
    with first.grow("more") if first else colld.join_spare("more", device=colld.HOST) as grown:
        grown.allreduce(got := data(grown.rank))
        same(got, everyone().sum(0))
    if first:
        first.leave()


def test_death_and_shrink() -> None:
    comm.barrier()
    if RANK == LAST:
        die()
    with raises(colld.Error, f"rank {LAST}"):
        comm.allreduce(data(RANK))
    survivors = comm.shrink()
    survivors.allreduce(got := data(RANK))
    same(got, everyone()[:LAST].sum(0))


run(globals())
