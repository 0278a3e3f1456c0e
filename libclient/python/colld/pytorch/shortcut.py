"""The calls whose latency matters, as bare calls of the library, where no copy is needed.

The general way, through Operation and Communicator, takes several times as long as the call itself.
Each function here returns None for anything unusual or wrong, and leaves that to the general way.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from colld._library import DTYPES, OPS, unchecked
from colld.pytorch.operation import SAME_DTYPES

# A function, and its arguments between the communicator and the coll_call.
Shortcut = tuple[Callable[..., int], tuple[int, ...]]

_TYPES = (torch.Tensor, torch.nn.Parameter)
_DTYPES = {dtype: DTYPES[name] for dtype, name in SAME_DTYPES.items()}
_OPS = {
    getattr(dist.ReduceOp, name.upper()).value: OPS.index(name)
    for name in ("sum", "avg", "min", "max")
}
_allreduce, _broadcast = unchecked("allreduce"), unchecked("broadcast")
_allgather, _reduce_scatter = unchecked("allgather"), unchecked("reduce_scatter")
_send, _recv = unchecked("send"), unchecked("recv")


def _address(tensor: torch.Tensor) -> int:
    """0 unless the library can take the tensor as it is."""
    if (
        type(tensor) in _TYPES
        and tensor.layout is torch.strided
        and tensor.dtype in _DTYPES
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_nested)
    ):
        address: int = tensor.data_ptr()
        return address
    return 0


def _op(opts: Any) -> int | None:  # noqa: ANN401
    try:
        return _OPS.get(opts.reduceOp.op.value)
    except AttributeError:
        return None


def _is_share(part: torch.Tensor, whole: torch.Tensor, size: int) -> bool:
    return bool(
        part.dtype is whole.dtype
        and part.numel() * size == whole.numel()
        and part.device == whole.device
    )


def allreduce(tensor: torch.Tensor, opts: object) -> Shortcut | None:
    if (address := _address(tensor)) and (op := _op(opts)) is not None:
        return _allreduce, (address, address, tensor.numel(), _DTYPES[tensor.dtype], op)
    return None


def broadcast(tensor: torch.Tensor, root: int, size: int) -> Shortcut | None:
    if (address := _address(tensor)) and 0 <= root < size:
        return _broadcast, (address, address, tensor.numel(), _DTYPES[tensor.dtype], root)
    return None


def allgather(whole: torch.Tensor, part: torch.Tensor, size: int) -> Shortcut | None:
    if (recv := _address(whole)) and (send := _address(part)) and _is_share(part, whole, size):
        return _allgather, (send, recv, part.numel(), _DTYPES[part.dtype])
    return None


def reduce_scatter(
    part: torch.Tensor, whole: torch.Tensor, size: int, opts: object
) -> Shortcut | None:
    send, recv, op = _address(whole), _address(part), _op(opts)
    if send and recv and op is not None and _is_share(part, whole, size):
        return _reduce_scatter, (send, recv, part.numel(), _DTYPES[part.dtype], op)
    return None


def transfer(tensor: torch.Tensor, peer: int, *, sends: bool) -> Shortcut | None:
    if address := _address(tensor):
        return _send if sends else _recv, (address, tensor.numel(), _DTYPES[tensor.dtype], peer)
    return None
