"""How a group's ranks meet: rank 0 creates an id, and the others read it from the store."""

import contextlib

import torch.distributed as dist

import colld
from colld._interrupt import interruptibly


def _exchange_id(store: dist.Store, rank: int, size: int) -> bytes:
    """The others hear of it if rank 0 has no daemon."""
    if rank == 0:
        try:
            store.set("colld", b"+" + colld.create_id())
        except colld.Error as error:
            store.set("colld", f"-rank 0: {error}")
    answer: bytes = store.get("colld")
    if answer.startswith(b"+"):
        return answer[1:]
    # The last to hear clears the key for a later group. The store may end with rank 0.
    with contextlib.suppress(dist.DistError):
        if store.add("colld-heard", 1) == size:
            store.delete_key("colld")
            store.delete_key("colld-heard")
    raise colld.Error(answer[1:].decode(), colld.Status.DAEMON)


def _join_id(
    store: dist.Store, identity: bytes, rank: int, size: int, options: colld.JoinOptions
) -> colld.Communicator:
    """A rank that cannot reach the others' daemons tells them by the store, or they would wait."""
    key = f"colld-unreachable-{identity.hex()}"

    def join_or_tell() -> colld.Communicator:
        try:
            return colld.join_id(identity, rank, size, **options)
        except colld.Error as error:
            if error.status == colld.Status.NETWORK:
                with contextlib.suppress(dist.DistError):
                    store.set(key, f"rank {rank}: {error}")
            raise

    def listen() -> None:
        said = b""
        with contextlib.suppress(RuntimeError):  # A store may have ended, or lack check().
            said = store.get(key) if store.check([key]) else b""
        if said:
            raise colld.Error(said.decode(), colld.Status.NETWORK)

    return interruptibly(join_or_tell, colld.Communicator._discard, listen)


def join(
    store: dist.Store, rank: int, size: int, options: colld.JoinOptions
) -> tuple[colld.Communicator, bytes]:
    """Also returns the id, which no other group has had."""
    identity = interruptibly(lambda: _exchange_id(store, rank, size), lambda _: None)
    with contextlib.ExitStack() as on_failure:
        try:
            comm = on_failure.enter_context(_join_id(store, identity, rank, size, options))
        finally:
            if rank == 0:  # A later group may use the same store and name, as after a restart.
                store.delete_key("colld")
        comm.barrier()
        on_failure.pop_all()
    return comm, identity
