"""One of PyTorch's operations while the backend turns it into calls of the library."""

from collections.abc import Callable

import torch

import colld
from colld.pytorch.staging import AwaitWriters, Staging
from colld.pytorch.work import Work


class Operation(Staging):
    """Calls that end together."""

    work: Work

    def __init__(
        self,
        comm: colld.Communicator,
        device: torch.device,
        timeout: float,
        await_writers: AwaitWriters | None,
    ) -> None:
        super().__init__(device, await_writers)
        self.comm = comm
        self.how: colld.CallOptions = {"wait": False, "timeout": timeout}
        self.requests: list[colld.Request] = []

    def call(self, method: Callable[..., colld.Request], *args: object, **kwargs: object) -> None:
        if getattr(kwargs.get("factor"), "is_cuda", False):  # It is read when the call runs.
            self.given.append(kwargs["factor"])
        self.requests.append(method(*args, **kwargs, **self.how))
