"""Collective communication through the node's colld.

    with colld.join_env() as comm:
        comm.allreduce(gradients)

Installing the package also gives PyTorch the backend "colld".
"""

from colld import _library
from colld._buffer import Buffer
from colld._communicator import CallOptions, Communicator
from colld._join import JoinOptions, allocate, create_id, join, join_env, join_id, join_spare
from colld._library import HOST, Error, Status
from colld._request import Request

__all__ = [
    "HOST",
    "Buffer",
    "CallOptions",
    "Communicator",
    "Error",
    "JoinOptions",
    "Request",
    "Status",
    "allocate",
    "create_id",
    "join",
    "join_env",
    "join_id",
    "join_spare",
]


def __getattr__(name: str) -> str:
    """Every `import torch` imports this module, so it does not load the library unasked."""
    if name != "__version__":
        raise AttributeError(f"module 'colld' has no attribute {name!r}")
    return str(_library.library().coll_version().decode())
