"""A group's options, as PyTorch passes them to a backend and asks for them again."""

import sys
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

import colld
from colld.pytorch.epoch import Epoch
from colld.pytorch.groups import core_of
from colld.pytorch.watchdog import switch

_LONGEST = 240  # bytes of a description; the library takes a few more


def of_creator(name: str) -> Any:  # noqa: ANN401
    """A variable of the function that is making a group. Before 2.16, PyTorch passes few on."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "_new_process_group_helper":
            return frame.f_locals.get(name)
    return None


class Options(torch._C._distributed_c10d.Backend.Options):
    """Programs may pass this as `pg_options`, or ProcessGroupNCCL.Options in its place."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__("colld")
        self.is_high_priority_stream = is_high_priority_stream
        self.description = ""
        self.is_subgroup = dist.is_initialized()
        self.epoch: Epoch | None = None  # if the job has been repaired or shrunk
        self.place: colld.Communicator | None = None  # that a spare has got in the default group

    @property
    def key(self) -> str:
        """Tells a job's groups apart. Those without common ranks may have one name."""
        name = self.group_name if self.is_subgroup else ""
        return f"{name!r} of {self.global_ranks_in_group[0]}"

    @classmethod
    def of(cls, given: object, timeout: timedelta, ranks: list[int], description: str) -> Self:
        is_high = getattr(given, "is_high_priority_stream", False)
        options = cls(is_high or switch("TORCH_NCCL_HIGH_PRIORITY", False))
        options._timeout = timeout
        options.global_ranks_in_group = ranks
        default = core_of(dist.group.WORLD)
        options.epoch = default.options.epoch if default else getattr(given, "epoch", None)
        if description != "undefined":
            options.description = description.encode()[:_LONGEST].decode(errors="ignore")
        return options

    @classmethod
    def of_new_group(cls, group: Any, given: object) -> Self:  # noqa: ANN401
        ranks = group.global_ranks_in_group or list(range(group.group_size))
        description = getattr(group, "group_desc", None) or of_creator("group_desc") or ""
        options = cls.of(given, group.timeout, ranks, description)
        options.group_name = group.group_id
        options.place = getattr(given, "place", None)
        options.description = options.description or f"group {group.group_id}"
        return options

    def __copy__(self) -> Self:
        options = self.of(self, self._timeout, self.global_ranks_in_group, self.description)
        options.group_name = self.group_name
        return options

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()
