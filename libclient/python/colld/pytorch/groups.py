"""Finds the backend's own objects behind PyTorch's process groups."""

from typing import Any

import torch.distributed as dist


def core_of(group: dist.ProcessGroup | None) -> Any:  # noqa: ANN401
    """The group's Core, or None unless colld is its only backend."""
    if group is None or dist.get_backend(group) != "colld":
        return None
    return group if hasattr(group, "_host") else group._get_backend(group._device_types[0])


def cores() -> list[Any]:
    """In the order in which they were made, so the default group's comes first."""
    return [core for group in dist.distributed_c10d._world.pg_map if (core := core_of(group))]
