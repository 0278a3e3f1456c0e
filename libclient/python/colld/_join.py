"""What is made through the connection to colld: communicators, ids and memory."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint32, c_void_p
from typing import TypedDict, Unpack

from colld import _library
from colld._client import Client, connected
from colld._communicator import Communicator
from colld._interrupt import interruptibly
from colld._library import CommOptions, check, encoded, fitted, library


class JoinOptions(TypedDict, total=False):
    device: int  # this rank's GPU, or HOST; the thread's current one by default
    timeout: float | None  # seconds, of the join and of calls
    join_timeout: float | None  # of the join alone
    token: str
    weight: int
    order_any: bool
    float32_partials: bool
    description: str  # These three are what errors and colld-ctl call it, its job and its ranks.
    job: str
    global_ranks: Sequence[int]


def comm_options(options: JoinOptions) -> CommOptions:
    if unknown := options.keys() - JoinOptions.__optional_keys__:
        raise TypeError(f"there is no option {unknown.pop()!r}")
    ranks = [fitted(c_int, rank) for rank in options.get("global_ranks", ())]
    return CommOptions(
        size=ctypes.sizeof(CommOptions),
        flags=_library.ORDER_ANY * options.get("order_any", False)
        | _library.FLOAT32_PARTIALS * options.get("float32_partials", False)
        | _library.ON_DEVICE * ("device" in options),
        device=fitted(c_int, options.get("device", 0)),
        timeout_ms=_library.milliseconds(options.get("timeout")),
        token=encoded(options.get("token")),
        weight=fitted(c_uint32, options.get("weight", 0)),
        join_timeout_ms=_library.milliseconds(options.get("join_timeout")),
        description=encoded(options.get("description")),
        job=encoded(options.get("job")),
        global_ranks=(c_int * len(ranks))(*ranks) if ranks else None,
    )


def _join(
    function: str, options: JoinOptions, size: int, *arguments: object, flags: int = 0
) -> Communicator:
    if "device" not in options:  # Another thread may join.
        options["device"] = library().colld_current_device()
    if (ranks := options.get("global_ranks")) and len(ranks) != size:
        raise ValueError(f"there are {len(ranks)} global ranks for {size} ranks")
    handle, given = c_void_p(), comm_options(options)
    given.flags |= flags

    def call() -> Communicator:
        with connected() as client:
            joins = getattr(library(), function)
            check(joins(client.handle, *arguments, byref(given), byref(handle)))
            return Communicator(handle, client)

    return interruptibly(call, Communicator._discard)


def join(name: str, rank: int, size: int, **options: Unpack[JoinOptions]) -> Communicator:
    """Returns once all ranks have joined "job", or "job@host[:port]" across nodes."""
    return _join("coll_comm_join", options, size, encoded(name), rank, size)


def join_env(name: str | None = None, **options: Unpack[JoinOptions]) -> Communicator:
    """Joins as the rank that colld-run, torchrun, mpirun or srun has made this process."""
    size = c_int()
    check(library().coll_env_place(None, byref(size), None))
    return _join("coll_comm_join_env", options, size.value, encoded(name))


def join_spare(name: str, **options: Unpack[JoinOptions]) -> Communicator:
    """Waits until a repair or a grow takes this rank.

    With `global_ranks`, which then has one element, it takes only the place of that rank.
    """
    return join_spare_with(0, name, options)


def join_spare_with(flags: int, name: str, options: JoinOptions) -> Communicator:
    flags |= _library.CLAIM_GLOBAL_RANK * bool(options.get("global_ranks"))
    return _join("coll_comm_join_spare", options, 1, encoded(name), flags=flags)


def create_id() -> bytes:
    """One rank creates it, and passes it to the others for join_id()."""
    identity = ctypes.create_string_buffer(_library.ID_BYTES)
    with connected() as client:
        check(library().coll_id_create(client.handle, identity))
    return identity.raw


def join_id(identity: bytes, rank: int, size: int, **options: Unpack[JoinOptions]) -> Communicator:
    if not isinstance(identity, bytes) or len(identity) != _library.ID_BYTES:
        raise ValueError("the id is not from create_id()")
    return _join("coll_comm_join_id", options, size, identity, rank, size)


def _free(client: Client, address: c_void_p) -> None:
    library().coll_mem_free(client.handle, address)
    client.release()


def allocate(size: int) -> memoryview:
    """Zeroed bytes on the host that operations use without copying, freed with their last view."""
    address = c_void_p()
    with connected() as client:
        check(library().coll_mem_alloc(client.handle, size, _library.HOST, byref(address)))
        client.hold()
    memory = (ctypes.c_ubyte * size).from_address(address.value or 0)
    weakref.finalize(memory, _free, client, address).atexit = False
    return memoryview(memory).cast("B")
