"""How a group's ranks meet: rank 0 creates an id, and the others read it from the store.

After a repair or a shrink, they get it from the epoch instead.
"""

import contextlib
from collections.abc import Sequence

import torch.distributed as dist

import colld
from colld._handle import rank_name
from colld._interrupt import interruptibly
from colld.pytorch.epoch import Epoch


def _exchange_id(store: dist.Store, rank: int, ranks: Sequence[int]) -> bytes:
    """The others hear of it if rank 0 has no daemon."""
    if rank == 0:
        try:
            store.set("colld", b"+" + colld.create_id())
        except colld.Error as error:
            store.set("colld", f"-{rank_name(ranks, 0)}: {error}")
    answer: bytes = store.get("colld")
    if answer.startswith(b"+"):
        return answer[1:]
    # The last to hear clears the key for a later group. The store may end with rank 0.
    with contextlib.suppress(dist.DistError):
        if store.add("colld-heard", 1) == len(ranks):
            store.delete_key("colld")
            store.delete_key("colld-heard")
    raise colld.Error(answer[1:].decode(), colld.Status.DAEMON)


def _join_id(
    store: dist.Store, identity: bytes, rank: int, options: colld.JoinOptions
) -> colld.Communicator:
    """A rank that cannot reach the others' daemons tells them by the store, or they would wait."""
    key, ranks = f"colld-unreachable-{identity.hex()}", options["global_ranks"]

    def join_or_tell() -> colld.Communicator:
        try:
            return colld.join_id(identity, rank, len(ranks), **options)
        except colld.Error as error:
            if error.status == colld.Status.NETWORK:
                with contextlib.suppress(dist.DistError):
                    store.set(key, f"{rank_name(ranks, rank)}: {error}")
            raise

    def listen() -> None:
        said = b""
        with contextlib.suppress(RuntimeError):  # A store may have ended, or lack check().
            said = store.get(key) if store.check([key]) else b""
        if said:
            raise colld.Error(said.decode(), colld.Status.NETWORK)

    return interruptibly(join_or_tell, colld.Communicator._discard, listen)


def join(
    store: dist.Store, rank: int, options: colld.JoinOptions
) -> tuple[colld.Communicator, bytes]:
    """The options must have the global ranks. Also returns the id, which no other group has had."""
    ranks = options["global_ranks"]
    identity = interruptibly(lambda: _exchange_id(store, rank, ranks), lambda _: None)
    with contextlib.ExitStack() as on_failure:
        try:
            comm = on_failure.enter_context(_join_id(store, identity, rank, options))
        finally:
            if rank == 0:  # A later group may use the same store and name, as after a restart.
                store.delete_key("colld")
        comm.barrier()
        on_failure.pop_all()
    return comm, identity


def join_in_epoch(
    epoch: Epoch, key: str, rank: int, options: colld.JoinOptions
) -> colld.Communicator:
    """A spare takes its place in a group that the others are repairing."""
    ranks = options["global_ranks"]
    if key in epoch.vacant:
        options["global_ranks"] = [ranks[rank]]
        return colld.join_spare(epoch.spares_of(key), **options)
    return colld.join_id(epoch.identity_of(key), rank, len(ranks), **options)
