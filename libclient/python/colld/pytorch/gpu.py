"""A group's operations on a GPU: their communicator, their streams and their watchdog.

A plain collective runs on the current stream, and an asynchronous one on the group's. Sends and
receives have a stream for each peer and direction, so that none waits for another.
"""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable
from datetime import timedelta

import torch
from torch.futures import Future

import colld
from colld._library import ON_STREAM, Call, check, last_error, milliseconds
from colld.pytorch import shortcut
from colld.pytorch.host import Host
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.operation import Operation, copy
from colld.pytorch.options import Options
from colld.pytorch.shortcut import Shortcut
from colld.pytorch.watchdog import Watchdog
from colld.pytorch.work import Report, Work, backend_error, backend_errors


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())


def _poll(
    has_ended: Callable[[], bool], check: Callable[[], None], limit: timedelta | None
) -> None:
    """The driver's own waits ignore Ctrl-C, and a failed call may hold its stream for good."""
    start = time.monotonic()
    while not has_ended():
        check()
        waited = time.monotonic() - start
        if limit and waited > limit.total_seconds():
            raise TimeoutError(f"the operation has not ended after {limit.total_seconds()} s")
        if waited > 1e-3:
            time.sleep(min(waited / 16, 1e-3))


class Stream:
    """PyTorch's stream, with what each call on it needs."""

    def __init__(self, stream: torch.cuda.Stream, timeout: float) -> None:
        self.torch = stream
        self.call = Call(ctypes.sizeof(Call), ON_STREAM, stream=stream.cuda_stream)
        self.call.timeout_ms = milliseconds(timeout)
        self.call_address = ctypes.addressof(self.call)
        self.fork = torch.cuda.Event()  # at which other streams follow it
        self.last: object = None  # stands for the last work on it

    def follow(self, other: "Stream") -> None:
        other.fork.record(other.torch)
        other.fork.wait(self.torch)


class Gpu:
    """Making it is a collective call on the host's communicator."""

    def __init__(
        self, host: Host, device: torch.device, options: Options, spares: str | None = None
    ) -> None:
        seconds, description = options._timeout.total_seconds(), options.description
        description = description and f"{description}/gpu"
        self.watchdog = Watchdog(
            host.comm, device.index, seconds, description, host.on_failure, spares
        )
        self.comm = self.watchdog.comm
        self.comm._holds_arrays = False  # PyTorch reuses memory in stream order.
        self.device = device
        self.index: int = device.index
        self.blocks = self.watchdog.policy.blocking_wait
        self._priority = -1 if options.is_high_priority_stream else 0
        self._streams: dict[int, Stream] = {}  # by their handles
        self._own = self._new_stream(receives=False)
        self._of_peers: dict[int, tuple[Stream, Stream]] = {}
        self._followers: set[Stream] | None = None  # those that are behind the last work on _own

    def set_timeout(self, seconds: float) -> None:
        self.watchdog.timeout = seconds
        for stream in list(self._streams.values()):
            stream.call.timeout_ms = milliseconds(seconds)

    def current(self) -> Stream:
        handle = torch._C._cuda_getCurrentRawStream(self.index)
        return self._streams.get(handle) or self._adopt(torch.cuda.current_stream(self.index))

    def synchronize(self) -> None:
        """Waits for the current stream and for the collectives."""
        streams = self.current().torch, self._own.torch
        with contextlib.suppress(colld.Error):
            _poll(lambda: all(stream.query() for stream in streams), self.comm.check, None)

    def run_shortcut(
        self, bare: Shortcut, output: torch.Tensor, tensor: torch.Tensor, is_async: bool
    ) -> Work:
        comm, stream = self.comm, self._collective_stream(is_async)
        with comm._lock:
            comm._places += 1
            if status := bare[0](comm._handle, *bare[1], stream.call_address):
                error = last_error(status)
                raise backend_error(error) from error
        if not is_async:
            return StreamWork([output], self, stream, None)
        output.record_stream(stream.torch)
        if tensor is not output:
            tensor.record_stream(stream.torch)
        return StreamWork([output], self, stream, stream.torch.record_event())

    def run(self, operation: Operation, is_async: bool, timeout: float | None = None) -> Work:
        return self._run_on(self._collective_stream(is_async), operation, timeout)

    def prepare_transfer(self, tensor: torch.Tensor, peer: int, *, sends: bool) -> Operation:
        operation = Operation(tensor.device, [tensor])
        if bare := shortcut.transfer(tensor, peer, sends=sends):
            operation.in_place.append(tensor)
            operation.call(self._start_bare_transfer, bare)
        elif sends:
            operation.call(colld.Communicator.send, operation.input(tensor), peer)
        else:
            operation.call(colld.Communicator.recv, operation.output(tensor), peer)
        return operation

    def transfer(self, operation: Operation, peer: int, *, sends: bool) -> Work:
        if peer not in self._of_peers:
            self._of_peers[peer] = self._new_stream(receives=True), self._new_stream(receives=False)
        stream = self._of_peers[peer][sends]
        stream.follow(self.current())
        return self._run_on(stream, operation, None)

    def barrier(self, host: Host, timeout: float) -> Work:
        """The host's barrier, on a stream so that it follows the GPU's work without blocking."""
        stream = self._collective_stream(True)
        host.comm.barrier(stream=stream.torch.cuda_stream, timeout=timeout)
        return BarrierWork(self, stream, host)

    def future_of(self, results: list[torch.Tensor], stream: Stream) -> Future:
        """A future waits for the current stream. torch.cuda.stream() takes longer than the rest."""
        future, current = Future(devices=[self.device]), self.current()
        device = torch._C._cuda_getDevice()
        torch.cuda.set_stream(stream.torch)
        try:
            future.set_result(results)
        finally:
            torch.cuda.set_stream(current.torch)
            if device != self.index:
                torch.cuda.set_device(device)
        return future

    def _start_bare_transfer(
        self, comm: colld.Communicator, bare: Shortcut, stream: int, timeout: float
    ) -> colld.Request:
        """A transfer has the group's time-out, which the stream's coll_call holds already."""
        with comm._lock:
            handle = comm._open()
            comm._take_places(1, is_transfer=True)
            check(bare[0](handle, *bare[1], self._streams[stream].call_address))
        return colld.Request(comm._lock, None)

    def _run_on(self, stream: Stream, operation: Operation, timeout: float | None) -> Work:
        is_aside = stream is not self.current()
        how: colld.CallOptions = {"stream": stream.torch.cuda_stream}
        how["timeout"] = timeout or self.watchdog.timeout
        copies = operation.copies_in or operation.copies_out
        try:
            with torch.cuda.stream(stream.torch) if copies else contextlib.nullcontext():
                operation.start(self.comm, how)
                copy(operation.copies_out)
        finally:  # A refusal may come after copies, or after some calls of a coalesced one.
            for tensor in operation.tensors() if is_aside else ():
                tensor.record_stream(stream.torch)
        event = stream.torch.record_event() if is_aside else None
        return StreamWork(operation.results, self, stream, event)

    def _collective_stream(self, is_async: bool) -> Stream:
        """A plain call follows the asynchronous ones, so that their outputs are in place."""
        current = self.current()
        if is_async:
            self._own.follow(current)
            self._followers = set()
            return self._own
        lags = self._followers is not None and current not in self._followers
        # A graph cannot wait for work outside it, nor the other way round.
        if lags and _is_capturing(self._own.torch) == _is_capturing(current.torch):
            current.follow(self._own)
            self._followers = {current, *(self._followers or ())}
        return current

    def note_follower(self, stream: Stream, of: Stream) -> None:
        """It has waited for the last work on the other."""
        if of is self._own and self._followers is not None:
            self._followers.add(stream)

    def _new_stream(self, *, receives: bool) -> Stream:
        stream = torch.cuda.Stream(self.device, self._priority)
        return self._streams.get(stream.cuda_stream) or self._adopt(stream, receives=receives)

    def _adopt(self, stream: torch.cuda.Stream, *, receives: bool = False) -> Stream:
        self.watchdog.note_stream(stream.cuda_stream, stream.query, receives=receives)
        return self._streams.setdefault(stream.cuda_stream, Stream(stream, self.watchdog.timeout))

    @functools.cached_property
    def spare_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


@never_compiled
class StreamWork(Work):
    """On a GPU stream. As with NCCL, waiting orders the current stream after it and returns.

    Few programs look at a plain call's, so that has an event only once it needs one.
    """

    def __init__(
        self, results: list[torch.Tensor], gpu: Gpu, stream: Stream, event: torch.cuda.Event | None
    ) -> None:
        Work.__init__(self, results)
        self._gpu = gpu
        self._stream = stream
        self._event = stream.last = event

    @property
    def _devices(self) -> list[torch.device]:  # type: ignore[override]
        return [self._gpu.device]

    def is_completed(self) -> bool:
        return bool(self._end().query())

    def wait(self, timeout: timedelta | None = None) -> bool:
        gpu, current = self._gpu, self._gpu.current()
        if current is not self._stream:
            self._end().wait(current.torch)
            if self._stream.last is self._event:
                gpu.note_follower(current, self._stream)
        if timeout or (gpu.blocks and not torch.cuda.is_current_stream_capturing()):
            with backend_errors():
                _poll(self._end().query, gpu.comm.check, timeout)
        elif self._event is None:  # The call has only just looked for an error.
            return True
        try:
            gpu.comm.check()
        except colld.Error as error:
            raise backend_error(error) from error
        return True

    def get_future(self) -> Future:
        """DDP asks for each bucket's. Unless it could fail, it needs no chain of two."""
        if self._future is None and not self._gpu.blocks and self._stream.last is self._event:
            with contextlib.suppress(colld.Error):
                self._gpu.comm.check()
                self._future = self._gpu.future_of(self._results, self._stream)
        return Work.get_future(self)

    def _end(self) -> torch.cuda.Event:
        if self._event is None:
            self._event = self._stream.torch.record_event()
        return self._event

    def _when_ended(self, report: Report) -> None:
        self._gpu.watchdog.when_passed(report)

    def _settle(self, trigger: Future) -> None:
        """A future waits for all that is on the current stream, so later work must not be there."""
        is_last = self._stream.last is self._event
        with torch.cuda.stream(self._stream.torch if is_last else self._gpu.spare_stream):
            self._deliver(trigger)


@never_compiled
class BarrierWork(Work):
    """Waiting blocks the thread, as with NCCL."""

    def __init__(self, gpu: Gpu, stream: Stream, host: Host) -> None:
        Work.__init__(self, [])
        self._gpu = gpu
        self._host = host
        self._event = stream.last = stream.torch.record_event()
        self._reports: list[Report] = []

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait(self, timeout: timedelta | None = None) -> bool:
        with backend_errors():
            _poll(self._event.query, self._gpu.comm.check, timeout)
            self._host.backlog.collect()
            self._gpu.comm.check()
            self._host.comm.check()
        while self._reports:
            self._reports.pop()(None)
        return True

    def _when_ended(self, report: Report) -> None:
        """No thread watches it, so only a wait can tell."""
        self._reports.append(report)
