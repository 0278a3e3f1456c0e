"""Turns tensors into contiguous buffers, through copies where it must."""

from collections.abc import Callable, Sequence

import torch

from colld import Buffer
from colld._library import DTYPE_BYTES

# Each with the number of colld's elements in one of PyTorch's.
_DTYPES = {
    **{getattr(torch, name): (name, 1) for name in DTYPE_BYTES if hasattr(torch, name)},
    torch.float8_e4m3fn: ("float8_e4m3", 1),
    torch.bool: ("uint8", 1),
    torch.complex32: ("float16", 2),
    torch.complex64: ("float32", 2),
    torch.complex128: ("float64", 2),
}


def length(tensor: torch.Tensor) -> int:
    return int(tensor.numel() * (2 if tensor.is_complex() else 1))


def _is_plain(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _check_distinct(tensor: torch.Tensor) -> None:
    """The copy back would refuse it, but only after the peers have succeeded."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and not stride for size, stride in steps):
        raise ValueError("an expanded tensor cannot take a result: its elements share memory")


Copies = list[tuple[torch.Tensor, torch.Tensor]]  # to, from
AwaitWriters = Callable[[torch.Tensor, bool], None]


def copy_out(copies: Copies) -> None:
    if copies:
        with torch.inference_mode():  # The tensors may be from that mode, and this thread not.
            for tensor, staged in copies:
                tensor.copy_(staged)


class Staging:
    """The buffers of one operation, on one device. Its copies go to the current stream.

    `await_writers` is told of each tensor before that is copied in (True) or given to the library.
    """

    def __init__(self, device: torch.device, await_writers: AwaitWriters | None) -> None:
        self.device = device
        self._await_writers = await_writers
        self.given: list[torch.Tensor] = []
        self.written: list[torch.Tensor] = []
        self.copies: Copies = []

    def input(self, tensor: torch.Tensor) -> Buffer:
        tensor = self._accept(tensor)
        if _is_plain(tensor):
            return self._in_place(tensor)
        return self._buffer(self._copy_in(self._new(tensor, tensor.shape), tensor))

    def output(self, tensor: torch.Tensor, *, also_input: bool = False) -> Buffer:
        tensor = self._accept(tensor)
        self.written.append(tensor)
        if _is_plain(tensor):
            return self._in_place(tensor)
        _check_distinct(tensor)
        staged = self._new(tensor, tensor.shape)
        self.copies.append((tensor, staged))
        return self._buffer(self._copy_in(staged, tensor) if also_input else staged)

    def inputs(self, tensors: Sequence[torch.Tensor]) -> Buffer:
        """The tensors, end to end."""
        whole, parts = self._join(tensors)
        for tensor, part in parts:
            self._copy_in(part, tensor)
        return whole

    def outputs(self, tensors: Sequence[torch.Tensor]) -> Buffer:
        whole, parts = self._join(tensors)
        for tensor, _ in parts:
            _check_distinct(tensor)
            self.written.append(tensor)
        self.copies += parts
        return whole

    def _in_place(self, tensor: torch.Tensor) -> Buffer:
        if self._await_writers:
            self._await_writers(tensor, False)
        return self._buffer(tensor)

    def _copy_in(self, staged: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        if self._await_writers:
            self._await_writers(tensor, True)
        return staged.copy_(tensor)

    def _accept(self, tensor: torch.Tensor) -> torch.Tensor:
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            tensor = tensor.trigger_wait()
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise TypeError(f"colld takes only dense tensors, not {kind} ones")
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"colld has no type {tensor.dtype}")
        if tensor.device.type not in ("cpu", "cuda"):
            raise TypeError(f"colld takes no tensors on {tensor.device}")
        if tensor.device != self.device:
            raise ValueError(f"one call has tensors on {self.device} and on {tensor.device}")
        if tensor.numel() and not tensor.data_ptr():
            raise TypeError(f"the {type(tensor).__name__} has no memory of its own")
        self.given.append(tensor)
        return tensor.detach() if tensor.requires_grad else tensor

    def _new(self, like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return torch.empty(shape, dtype=like.dtype, device=self.device)

    def _buffer(self, tensor: torch.Tensor) -> Buffer:
        name, parts = _DTYPES[tensor.dtype]
        return Buffer(tensor.data_ptr(), tensor.numel() * parts, name, True, tensor)

    def _join(self, tensors: Sequence[torch.Tensor]) -> tuple[Buffer, Copies]:
        tensors = [self._accept(tensor) for tensor in tensors]
        if len({tensor.dtype for tensor in tensors}) != 1:
            raise TypeError(f"a list needs one type, not {[tensor.dtype for tensor in tensors]}")
        sizes = [tensor.numel() for tensor in tensors]
        whole = self._new(tensors[0], [sum(sizes)])
        parts = zip(tensors, whole.split(sizes), strict=True)
        return self._buffer(whole), [(tensor, part.view(tensor.shape)) for tensor, part in parts]
