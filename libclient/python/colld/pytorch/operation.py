"""One of PyTorch's operations as calls on contiguous buffers, and the copies around them.

Making it only checks the tensors and allocates. `host` or `gpu` then carries it out.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

import colld
from colld import Buffer
from colld._library import DTYPE_BYTES

# PyTorch's types that colld has too.
SAME_DTYPES = {
    **{getattr(torch, name): name for name in DTYPE_BYTES if hasattr(torch, name)},
    torch.float8_e4m3fn: "float8_e4m3",
}

Copies = list[tuple[torch.Tensor, torch.Tensor]]  # to, from


def length(tensor: torch.Tensor) -> int:
    """In colld's elements."""
    return int(tensor.numel() * (2 if tensor.is_complex() else 1))


def _buffer(tensor: torch.Tensor) -> Buffer:
    """A type that colld lacks travels as integers of its size."""
    dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
    name = SAME_DTYPES.get(dtype) or f"uint{8 * dtype.itemsize}"
    return Buffer(tensor.data_ptr(), length(tensor), name, True, tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _check_distinct(tensor: torch.Tensor) -> None:
    """The copy back would refuse it, but only after the peers have succeeded."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and not stride for size, stride in steps):
        raise ValueError("an expanded tensor cannot take a result: its elements share memory")


def copy(copies: Copies) -> None:
    if copies:
        with torch.inference_mode():  # The tensors may be from that mode, and this thread not.
            for to, source in copies:
                to.copy_(source)


class Operation:
    def __init__(self, device: torch.device, results: list[torch.Tensor]) -> None:
        self.device = device
        self.results = results
        self.in_place: list[torch.Tensor] = []  # those that the library is given
        self.written: list[torch.Tensor] = []
        self.copies_in: Copies = []
        self.copies_out: Copies = []
        self._calls: list[tuple[Callable[..., colld.Request], Any, Any]] = []

    def call(self, method: Callable[..., colld.Request], *args: object, **kwargs: Any) -> None:  # noqa: ANN401
        """Adds a call of one of Communicator's methods, or of a function like them."""
        if getattr(kwargs.get("factor"), "is_cuda", False):  # It is read when the call runs.
            self.in_place.append(kwargs["factor"])
        self._calls.append((method, args, kwargs))

    def extend(self, other: "Operation") -> None:
        for name in ("results", "in_place", "written", "copies_in", "copies_out", "_calls"):
            getattr(self, name).extend(getattr(other, name))

    def start(self, comm: colld.Communicator, how: colld.CallOptions) -> list[colld.Request]:
        """Copies in, and starts the calls together."""
        copy(self.copies_in)
        with comm.group() if len(self._calls) > 1 else contextlib.nullcontext():
            return [method(comm, *args, **kwargs, **how) for method, args, kwargs in self._calls]

    def tensors(self) -> list[torch.Tensor]:
        return self.in_place + [one for pair in self.copies_in + self.copies_out for one in pair]

    def input(self, tensor: torch.Tensor) -> Buffer:
        tensor = self._accept(tensor)
        if not _is_plain(tensor):
            return self.inputs([tensor])
        self.in_place.append(tensor)
        return _buffer(tensor)

    def output(self, tensor: torch.Tensor, *, also_input: bool = False) -> Buffer:
        tensor = self._accept(tensor)
        if _is_plain(tensor):
            self.written.append(tensor)
            self.in_place.append(tensor)
            return _buffer(tensor)
        buffer = self.outputs([tensor])
        if also_input:
            self.copies_in.append((self.copies_out[-1][1], tensor))
        return buffer

    def inputs(self, tensors: Sequence[torch.Tensor]) -> Buffer:
        """The tensors, end to end."""
        whole, parts = self._join(tensors)
        self.copies_in += [(part, tensor) for tensor, part in parts]
        return whole

    def outputs(self, tensors: Sequence[torch.Tensor]) -> Buffer:
        whole, parts = self._join(tensors)
        for tensor, _ in parts:
            _check_distinct(tensor)
            self.written.append(tensor)
        self.copies_out += parts
        return whole

    def _accept(self, tensor: torch.Tensor) -> torch.Tensor:
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            tensor = tensor.trigger_wait()
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise TypeError(f"this call takes only dense tensors, not {kind} ones")
        if tensor.device.type not in ("cpu", "cuda"):
            raise TypeError(f"colld takes no tensors on {tensor.device}")
        if tensor.device != self.device:
            raise ValueError(f"one call has tensors on {self.device} and on {tensor.device}")
        if tensor.numel() and not tensor.data_ptr():
            raise TypeError(f"the {type(tensor).__name__} has no memory of its own")
        return tensor.detach() if tensor.requires_grad else tensor

    def _join(self, tensors: Sequence[torch.Tensor]) -> tuple[Buffer, Copies]:
        tensors = [self._accept(tensor) for tensor in tensors]
        if len({tensor.dtype for tensor in tensors}) != 1:
            raise TypeError(f"a list needs one type, not {[tensor.dtype for tensor in tensors]}")
        sizes = [tensor.numel() for tensor in tensors]
        whole = torch.empty(sum(sizes), dtype=tensors[0].dtype, device=self.device)
        parts = zip(tensors, whole.split(sizes), strict=True)
        return _buffer(whole), [(tensor, part.view(tensor.shape)) for tensor, part in parts]
