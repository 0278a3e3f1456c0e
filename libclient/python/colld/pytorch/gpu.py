"""A group's collectives on a GPU: their communicator, their stream and their watchdog."""

from collections.abc import Iterator

import torch

import colld
from colld.pytorch.operation import Operation
from colld.pytorch.staging import copy_out
from colld.pytorch.watchdog import Watchdog
from colld.pytorch.work import StreamWork


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())


class Gpu:
    """Making it is a collective call on the host's communicator."""

    def __init__(self, host: colld.Communicator, device: torch.device, timeout: float) -> None:
        self.watchdog = Watchdog(host, device.index, timeout)
        self.comm = self.watchdog.comm
        self.comm._holds_arrays = False  # PyTorch reuses memory in stream order.
        self.device = device
        self._stream = torch.cuda.Stream(device)  # of the asynchronous collectives
        self._followers: set[int] | None = None  # the streams that are behind the last of those

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()
        self._stream.synchronize()

    def collective(
        self, results: list[torch.Tensor], timeout: float, *, is_async: bool
    ) -> Iterator[Operation]:
        """Yields the operation once, for its calls, with its stream as the current one."""
        operation = Operation(self.comm, self.device, timeout, None)
        with torch.cuda.device(self.device), self.watchdog.enqueuing():
            stream = self._choose_stream(is_async)
            operation.how["stream"] = stream.cuda_stream
            try:
                with torch.cuda.stream(stream):
                    yield operation
                    copy_out(operation.copies)
                    operation.work = self._record(results, stream)
            finally:  # A refusal may come after copies, or after some calls of a coalesced one.
                for tensor in operation.given if is_async else ():
                    tensor.record_stream(stream)

    def _choose_stream(self, is_async: bool) -> torch.cuda.Stream:
        """A plain call follows the asynchronous ones, so that their outputs are in place."""
        current = torch.cuda.current_stream()
        if is_async:
            self._stream.wait_stream(current)
            self._followers = set()
            return self._stream
        lags = self._followers is not None and current.cuda_stream not in self._followers
        # A graph cannot wait for work outside it, nor the other way round.
        if lags and _is_capturing(self._stream) == _is_capturing(current):
            current.wait_stream(self._stream)
            self._followers = {current.cuda_stream, *(self._followers or ())}
        return current

    def _record(self, results: list[torch.Tensor], stream: torch.cuda.Stream) -> StreamWork:
        captured = torch.cuda.is_current_stream_capturing()
        blocks = self.watchdog.policy.blocking_wait and not captured
        work = StreamWork(results, self.comm, blocks=blocks)
        if captured:
            self.watchdog.note_capture()
        else:
            self.watchdog.note_call(stream.cuda_stream, work.event.query)
        return work
