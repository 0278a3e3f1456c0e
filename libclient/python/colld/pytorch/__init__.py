"""The torch.distributed backend "colld".

`import torch` calls register() through an entry point, in every program. So this module must be
quick, must not fail, and cannot import torch at its top.
"""

from datetime import timedelta


def _create(store: object, rank: int, size: int, timeout: timedelta) -> object:
    from colld.pytorch.group import ProcessGroup

    return ProcessGroup(store, rank, size, timeout)


def register() -> None:
    """Call it yourself only if TORCH_DEVICE_BACKEND_AUTOLOAD=0 has turned entry points off."""
    import torch.distributed as dist

    if dist.is_available() and "colld" not in dist.Backend.backend_list:
        dist.Backend.register_backend("colld", _create, devices=["cpu", "cuda"])
