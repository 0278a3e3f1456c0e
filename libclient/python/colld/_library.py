"""collclient.h for ctypes, which lets go of the GIL during every call."""

import ctypes
import enum
import functools
import math
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

HOST = -1
NO_COLOR = -1
ID_BYTES = 128
ORDER_ANY, FLOAT32_PARTIALS, ON_DEVICE = 1, 2, 4
HOLD_STREAMS, CLAIM_GLOBAL_RANK, BUFFERS_SENDS = 1 << 8, 1 << 9, 1 << 22
ON_STREAM, SPINS, UNBUFFERED = 1, 1 << 30, 1 << 29
ALLOW_MINORITY = 1

# In the order of their numbers, with their sizes.
DTYPE_BYTES = {
    **{f"{sign}int{8 * size}": size for size in (1, 2, 4, 8) for sign in ("", "u")},
    **{"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "float8_e4m3": 1, "float8_e5m2": 1},
}
DTYPES = {name: number for number, name in enumerate(DTYPE_BYTES)}
OPS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor", "premul_sum")


class Status(enum.IntEnum):
    """The C API's COLL_ERR_ values."""

    INVALID = 1
    MISMATCH = 2
    TIMEOUT = 3
    PEER_LOST = 4
    DAEMON = 5
    ABORTED = 6
    NO_MEMORY = 7
    LIMIT = 8
    DEVICE = 9
    NETWORK = 10
    UNSUPPORTED = 11
    NO_QUORUM = 12


class Error(RuntimeError):
    """A failure that the library or the daemon reports. `status` compares with Status."""

    def __init__(self, text: str, status: int = Status.INVALID) -> None:
        super().__init__(text)
        self.status = status


class CommOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("flags", c_uint32),
        ("device", c_int),
        ("timeout_ms", c_uint64),
        ("token", c_char_p),
        ("weight", c_uint32),
        ("reserved", c_uint32),
        ("join_timeout_ms", c_uint64),
        ("tuning", c_char_p),
        ("description", c_char_p),
        ("job", c_char_p),
        ("global_ranks", POINTER(c_int)),
    )


class ShrinkOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("flags", c_uint32),
        ("reserved", c_uint32),
        ("exclude", POINTER(c_int)),
        ("exclude_count", c_size_t),
        ("timeout_ms", c_uint64),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("flags", c_uint32),
        ("reserved", c_uint32),
        ("stream", c_void_p),
        ("request", POINTER(c_void_p)),
        ("timeout_ms", c_uint64),
        ("factor", c_void_p),
    )


def fitted(kind: Any, value: int) -> Any:  # noqa: ANN401
    """ctypes would cut an integer that does not fit down to one that does."""
    converted = kind(value)
    if converted.value != value:
        raise OverflowError(f"{value} is out of range for a {kind.__name__}")
    return converted


def encoded(text: str | None) -> bytes | None:
    if text and "\0" in text:
        raise ValueError(f"{text!r} has a null character")
    return None if text is None else text.encode()


def _checked(kind: type) -> type:
    from_param = functools.partial(fitted, kind)
    return type(kind.__name__, (), {"from_param": staticmethod(from_param)})


_ARGUMENTS = {"p": c_void_p, "i": _checked(c_int), "z": _checked(c_size_t)}
_FUNCTIONS = {
    "connect": "pp",
    "disconnect": "p",
    "mem_alloc": "pzip",
    "mem_free": "pp",
    "id_create": "pp",
    "comm_join": "ppiipp",
    "comm_join_env": "pppp",
    "comm_join_id": "ppiipp",
    "comm_split": "piipp",
    "comm_shrink": "ppp",
    "comm_repair": "ppp",
    "comm_grow": "ppipp",
    "comm_join_spare": "pppp",
    "comm_rank": "p",
    "comm_size": "p",
    "comm_error": "p",
    "comm_flush": "p",
    "comm_abort": "p",
    "comm_leave": "p",
    "request_test": "pp",
    "request_fd": "pp",
    "group_start": "",
    "group_end": "",
    "allreduce": "pppziip",
    "reduce": "pppziiip",
    "broadcast": "pppziip",
    "reduce_scatter": "pppziip",
    "scatter": "pppziip",
    "allgather": "pppzip",
    "gather": "pppziip",
    "alltoall": "pppzip",
    "allgatherv": "pppppip",
    "reduce_scatterv": "pppppiip",
    "gatherv": "ppzpppiip",
    "scatterv": "pppppziip",
    "alltoallv": "pppppppip",
    "send": "ppziip",
    "recv": "ppziip",
    "barrier": "pp",
    "experts_create": "ppp",
    "experts_repair": "p",
    "experts_destroy": "p",
    "experts_handle_bytes": "p",
    "experts_receive": "ppp",
    "dispatch": "ppp",
    "combine": "ppp",
}


@functools.cache
def library() -> ctypes.CDLL:
    """The wheel's own copy, or else the system's."""
    inside = Path(__file__).with_name("libcollclient.so.1")
    loaded = ctypes.CDLL(str(inside) if inside.exists() else inside.name)
    for name, letters in _FUNCTIONS.items():
        getattr(loaded, f"coll_{name}").argtypes = [_ARGUMENTS[letter] for letter in letters]
    loaded.colld_comm_depart.argtypes = [c_void_p, c_int]
    loaded.colld_comm_discard.argtypes = [c_void_p, c_void_p, c_void_p]
    loaded.colld_stream_marks.argtypes = [c_void_p, c_void_p]
    loaded.colld_streams_passed.argtypes = [c_void_p, c_uint64, c_uint64]
    loaded.coll_last_error.restype = loaded.coll_version.restype = c_char_p
    loaded.coll_experts_handle_bytes.restype = c_size_t
    return loaded


def unchecked(name: str) -> Callable[..., int]:
    """A function that takes less time to call, for arguments that are known to fit."""
    function = library()[f"coll_{name}"]
    kinds: dict[str, Any] = {"p": c_void_p, "i": c_int, "z": c_size_t}
    function.argtypes = [kinds[letter] for letter in _FUNCTIONS[name]]
    return function


def last_error(status: int) -> Error:
    return Error(library().coll_last_error().decode(errors="backslashreplace"), status)


def check(status: int) -> None:
    if status:
        raise last_error(status)


def milliseconds(timeout: float | None) -> int:
    """The library takes 0 for its default."""
    if timeout is None:
        return 0
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0 seconds, not {timeout}")
    return math.ceil(min(1000 * timeout, 2**63))
