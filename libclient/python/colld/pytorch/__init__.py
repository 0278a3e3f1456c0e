"""The torch.distributed backend "colld".

`import torch` calls register() through an entry point, in every program. So this module must be
quick, must not fail, and cannot import torch at its top.

The backend is Python alone, and so does not depend on PyTorch's C++ ABI. `collectives` has the
operations and `core` the group. `backend` makes a c10d Backend of them, and `legacy` a whole
ProcessGroup for earlier releases, which `mixed` shares with Gloo. Programs import `elastic` to
repair or shrink a job.
"""

from typing import Any


def _create(group: Any, given: object) -> object:  # noqa: ANN401
    import torch

    from colld.pytorch.options import Options

    arguments = group.store, group.group_rank, Options.of_new_group(group, given)
    if torch.__version__ >= (2, 16):
        from colld.pytorch.backend import Backend

        return Backend(*arguments)
    from colld.pytorch.mixed import group_class

    return group_class()(*arguments)


def register() -> None:
    """Call it yourself only if TORCH_DEVICE_BACKEND_AUTOLOAD=0 has turned entry points off."""
    import torch.distributed as dist

    if dist.is_available() and "colld" not in dist.Backend.backend_list:
        dist.Backend.register_backend("colld", _create, extended_api=True, devices=["cpu", "cuda"])
