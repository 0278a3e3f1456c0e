"""What a failed GPU collective does to its process: colld-run -n 2 python3 test_watchdog.py

COLLD_TEST_STORE is the start of the names of new files. With COLLD_TEST_DEVICE=cuda the tests use
the backend. Otherwise they give its watchdog a stream of the CUDA driver, which may be simulated.
"""

import atexit
import ctypes
import itertools
import math
import os
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_uint, c_void_p
from datetime import timedelta
from pathlib import Path
from unittest import SkipTest, mock

import colld
from colld.pytorch.heartbeat import Heartbeat
from colld.pytorch.watchdog import Policy, Watchdog
from ranks import LAST, RANK, SIZE, await_true, raises, run

ON_GPU = os.getenv("COLLD_TEST_DEVICE") == "cuda"
if ON_GPU:
    import torch
    import torch.distributed as dist

MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
NO_DRIVER = 77
os.environ.pop(MODE, None)
jobs = itertools.count()


class DriverJob:
    """Each rank adds a 1 in GPU memory."""

    def __init__(self, path: Path, timeout: float) -> None:
        try:
            self.cuda = cuda = ctypes.CDLL("libcuda.so.1")
        except OSError:
            sys.exit(NO_DRIVER)
        context, self.stream, self.memory = c_void_p(), c_void_p(), c_void_p()
        assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
        assert not cuda.cuCtxPushCurrent_v2(context)
        assert not cuda.cuStreamCreate(byref(self.stream), 1)
        assert not cuda.cuMemAlloc_v2(byref(self.memory), c_size_t(4))
        self.host = colld.join_env(path.name, device=colld.HOST)
        self.watchdog = Watchdog(self.host, 0, timeout)
        self.comm = self.watchdog.comm
        self.watchdog.note_stream(0, lambda: not cuda.cuStreamQuery(self.stream), receives=False)

    def set_timeout(self, seconds: float) -> None:
        self.watchdog.timeout = seconds

    def call(self) -> None:
        self._copy(self.memory, byref(c_float(1)))
        self._add()

    def capture(self) -> Callable[[], object]:
        graph, replay = c_void_p(), c_void_p()
        assert not self.cuda.cuStreamBeginCapture_v2(self.stream, 0)
        self._add()
        assert not self.cuda.cuStreamEndCapture(self.stream, byref(graph))
        assert not self.cuda.cuGraphInstantiateWithFlags(byref(replay), graph, c_size_t(0))

        def step() -> None:
            self._copy(self.memory, byref(c_float(1)))
            assert not self.cuda.cuGraphLaunch(replay, self.stream)

        return step

    def result(self) -> float:
        self._copy(byref(value := c_float()), self.memory)
        return value.value

    def receive_ahead(self) -> None:
        stream = c_void_p()
        assert not self.cuda.cuStreamCreate(byref(stream), 1)
        self.watchdog.note_stream(1, lambda: not self.cuda.cuStreamQuery(stream), receives=True)
        self.comm.recv(
            colld.Buffer(self.memory.value or 0, 1, "float32"), LAST, stream=stream.value
        )

    def destroy(self) -> None:
        self.watchdog.finish()
        self.comm.leave()

    def _add(self) -> None:
        buffer = colld.Buffer(self.memory.value or 0, 1, "float32", True, None)
        self.comm.allreduce(buffer, stream=self.stream.value, timeout=self.watchdog.timeout)

    def _copy(self, to: object, source: object) -> None:
        assert not self.cuda.cuStreamSynchronize(self.stream)
        assert not self.cuda.cuMemcpyAsync(to, source, c_size_t(4), self.stream)
        assert not self.cuda.cuStreamSynchronize(self.stream)


class BackendJob:
    """The same through PyTorch."""

    def __init__(self, path: Path, timeout: float) -> None:
        torch.cuda.set_device(RANK % torch.cuda.device_count())
        store, limit = dist.FileStore(f"{path}-store", SIZE), timedelta(seconds=timeout)
        dist.init_process_group("colld", store=store, rank=RANK, world_size=SIZE, timeout=limit)
        self.tensor = torch.ones(1, device="cuda")

    def set_timeout(self, seconds: float) -> None:
        dist.group.WORLD.set_timeout(timedelta(seconds=seconds))

    def call(self) -> None:
        dist.all_reduce(self.tensor.fill_(1))

    def capture(self) -> Callable[[], object]:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.call()
        return lambda: graph.replay()

    def result(self) -> float:
        return float(self.tensor.item())

    def receive_ahead(self) -> None:
        dist.irecv(self.tensor, LAST)

    def destroy(self) -> None:
        dist.destroy_process_group()


Job = DriverJob | BackendJob
Scenario = Callable[[Job, Callable[[], object], Callable[[], None]], None]


def play(scenario: Scenario, path: Path, replays: bool) -> None:
    """After one good step, the last rank idles until another rank has it die."""
    job = BackendJob(path, 30) if ON_GPU else DriverJob(path, 30)
    job.call()
    assert job.result() == SIZE
    step = job.capture() if replays else job.call
    step()
    assert job.result() == SIZE
    ready, doomed = Path(f"{path}-ready"), Path(f"{path}-doomed")
    if RANK == LAST:
        ready.touch()
        await_true(doomed.exists)
        os._exit(0)
    await_true(ready.exists)
    scenario(job, step, doomed.touch)
    print("went on", file=sys.stderr)
    atexit._run_exitfuncs()


def check(
    scenario: Scenario, status: int, *words: str, replays: bool = False, **settings: str
) -> None:
    """Plays it in a child of each rank, and checks how rank 0's ends and what it prints."""
    path = Path(f"{os.environ['COLLD_TEST_STORE']}-{next(jobs)}")
    with tempfile.TemporaryFile("w+") as log:
        if not (child := os.fork()):
            code = 2
            try:
                os.dup2(log.fileno(), 2)
                os.environ.update(settings)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.alarm(50)
                play(scenario, path, replays)
                code = 0
            except SystemExit:
                code = NO_DRIVER
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(code)
        got = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        Path(f"{path}-doomed").touch()
        log.seek(0)
        output = log.read()
    if got == NO_DRIVER:
        raise SkipTest("it needs a CUDA driver, real or simulated")
    assert got == (0 if RANK == LAST else status), f"exit status {got}: {output}"
    if RANK != LAST:
        assert all(word in output for word in words), output
        assert ("went on" in output) == (status == 0), output


def reads_a_failed_sum(job: Job, step: Callable[[], object], kill: Callable[[], None]) -> None:
    step()
    kill()
    assert math.isnan(job.result())
    with raises(RuntimeError, f"rank {LAST}"):
        job.call()
    job.destroy()


def test_a_failure_ends_the_process() -> None:
    for settings in ({}, {MODE: "1"}):
        for replays in (False, True):
            words = f"rank {LAST} (node", "ending the process"
            check(reads_a_failed_sum, 1, *words, replays=replays, **settings)


def test_other_modes_release_the_stream() -> None:
    for mode, replays in (("0", False), ("2", False), ("2", True)):
        check(reads_a_failed_sum, 0, f"rank {LAST} (node", replays=replays, **{MODE: mode})


def test_a_time_out() -> None:
    def scenario(job: Job, step: Callable[[], object], _: object) -> None:
        job.set_timeout(0.2)
        step()
        job.result()

    check(scenario, 1, "timed out", f"rank {LAST} never arrived")


def test_a_failure_before_the_end_is_not_forgotten() -> None:
    def destroys(job: Job, step: Callable[[], object], kill: Callable[[], None]) -> None:
        step()
        kill()
        job.destroy()

    def exits(job: Job, step: Callable[[], object], kill: Callable[[], None]) -> None:
        step()
        kill()
        atexit._run_exitfuncs()

    for scenario in (destroys, exits):
        check(scenario, 1, "ending the process")


def test_a_rank_without_a_call_goes_on() -> None:
    def scenario(job: Job, step: Callable[[], object], kill: Callable[[], None]) -> None:
        kill()
        await_true(lambda: all(t.name != "colld watchdog" for t in threading.enumerate()))
        assert job.result() == SIZE
        with raises(RuntimeError, f"rank {LAST}"):
            step()

    check(scenario, 0, f"rank {LAST} (node")


def test_the_ends_of_calls_are_reported() -> None:
    """The Flight Recorder learns of them in this way."""
    if ON_GPU:
        raise SkipTest("it needs the watchdog alone")

    def scenario(job: Job, step: Callable[[], object], kill: Callable[[], None]) -> None:
        assert isinstance(job, DriverJob)
        reports: list[Exception | None] = []
        job.watchdog.when_passed(reports.append)
        step()
        job.watchdog.when_passed(reports.append)
        await_true(lambda: reports)
        time.sleep(0.2)  # two ticks
        assert reports == [None]
        kill()
        await_true(lambda: len(reports) == 2)
        assert f"rank {LAST}" in str(reports[1])

    check(scenario, 0, TORCH_NCCL_ASYNC_ERROR_HANDLING="2")


def test_a_receive_posted_ahead_is_given_up() -> None:
    def scenario(job: Job, *_: object) -> None:
        job.receive_ahead()
        job.destroy()

    check(scenario, 0, "have no result")


def test_a_thread_that_blocks_with_the_gil() -> None:
    def scenario(job: Job, *_: object) -> None:
        job.set_timeout(0.2)
        with mock.patch.object(Heartbeat, "beat", autospec=True, side_effect=Heartbeat.beat) as spy:
            await_true(lambda: spy.call_count > 1)  # One beat with the new time-out has returned.
        ctypes.PyDLL(None).sleep(c_uint(30))

    check(scenario, -signal.SIGABRT, TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC="1")


def test_blocking_wait() -> None:
    if not ON_GPU:
        raise SkipTest("it needs a GPU")

    def scenario(job: Job, step: Callable[[], object], _: object) -> None:
        job.set_timeout(0.2)
        with raises(dist.DistBackendError, f"rank {LAST} never arrived"):
            step()
        job.destroy()

    check(scenario, 0, TORCH_NCCL_BLOCKING_WAIT="1")


def test_bad_settings() -> None:
    for name, value in ((MODE, "4"), (MODE, "on"), ("TORCH_NCCL_BLOCKING_WAIT", "2")):
        with mock.patch.dict(os.environ, {name: value}), raises(ValueError, f"{name} is '{value}'"):
            Policy.from_environment()


def test_it_watches_again_after_a_repair() -> None:
    """The last rank takes its own place. This comes last, since later forks could use no GPU."""
    if ON_GPU:
        raise SkipTest("test_elastic.py has this for the backend")
    os.environ[MODE] = "2"
    try:
        job = DriverJob(Path("repaired"), 30)
    except SystemExit:
        raise SkipTest("it needs a CUDA driver, real or simulated") from None
    job.call()
    assert job.result() == SIZE
    replay = job.capture()
    job.host.barrier()
    job.watchdog.dismiss()
    failed = threading.Event()
    if RANK == LAST:
        job.comm.leave()
        job.watchdog = Watchdog(job.host, 0, 30, spares="spares")
        job.comm, replay = job.watchdog.comm, job.call
    else:
        job.comm.repair("spares")
        job.watchdog.start()
    job.watchdog._on_failure = failed.set
    replay()
    assert job.result() == SIZE
    job.host.barrier()
    job.comm.abort()
    assert failed.wait(30)
    job.watchdog.dismiss()


run(globals())
