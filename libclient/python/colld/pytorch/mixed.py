"""A group of "cpu:gloo,cuda:colld", for PyTorch before 2.16.

Those releases give a ProcessGroup in Python the whole group, and drop its other backends. So this
one passes the calls on CPU tensors to a second ProcessGroup, which holds only Gloo.
"""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colld.pytorch.collectives import Collectives
from colld.pytorch.legacy import ProcessGroup
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.options import Options, of_creator

_CPU = torch.device("cpu")
_Class = TypeVar("_Class", bound=type)


def _device(arguments: Iterable[object]) -> torch.device | None:
    """That of the first tensor, or of a barrier's options."""
    for argument in arguments:
        device = _device(argument) if type(argument) is list else getattr(argument, "device", None)
        if device is not None:
            return device
    return None


def _routed(name: str) -> Callable[..., object]:
    own = getattr(ProcessGroup, name)

    def call(self: "MixedGroup", /, *args: object, **kwargs: object) -> object:
        device = _device((*args, *kwargs.values()))
        if device is not None and device.type == "cpu":
            return getattr(self._on_cpu, name)(*args, **kwargs)
        return own(self, *args, **kwargs)

    return call


def _routes_operations(cls: _Class) -> _Class:
    for name, member in vars(Collectives).items():
        if hasattr(member, "__wrapped__"):  # by @operation
            setattr(cls, name, _routed(name))
    return cls


@never_compiled
@_routes_operations
class MixedGroup(ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, options: Options) -> None:
        ProcessGroup.__init__(self, store, rank, options)
        self._gloo = _gloo(store, rank, options)
        self._on_cpu = dist.ProcessGroup(store, rank, self._size)
        self._on_cpu._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self._on_cpu._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, self._gloo)

    def _get_backend(self, device: torch.device) -> Any:  # noqa: ANN401
        return self._gloo if device.type == "cpu" else self

    get_backend = _get_backend

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._on_cpu.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        ProcessGroup.set_timeout(self, timeout)
        self._on_cpu.set_timeout(timeout)

    def abort(self) -> None:
        ProcessGroup.abort(self)
        self._on_cpu.abort()

    def shutdown(self) -> None:
        ProcessGroup.shutdown(self)
        self._on_cpu.shutdown()


def _gloo(store: dist.Store, rank: int, options: Options) -> object:
    """PyTorch has made it already if the CPU comes first in the string."""
    if (begun := of_creator("pg")) and _CPU in begun._device_types:
        return begun._get_backend(_CPU)
    size = len(options.global_ranks_in_group)
    return dist.ProcessGroupGloo(dist.PrefixStore("gloo/", store), rank, size, options._timeout)


def group_class() -> type[ProcessGroup]:
    """For the backends that the program has named for the group that is being made."""
    config = of_creator("backend_config")
    named = config.get_device_backend_map() if config else {}
    others = {device: backend for device, backend in named.items() if backend != "colld"}
    if others and others != {"cpu": "gloo"}:
        raise ValueError(
            f'"{config}" needs PyTorch 2.16. Before that, colld can share a group only as in '
            '"cpu:gloo,cuda:colld", so make a group for each backend'
        )
    return MixedGroup if others else ProcessGroup
