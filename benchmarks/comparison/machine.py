"""The processors, the network and the load that all contenders share."""

import contextlib
import ctypes
import fcntl
import os
import platform
import re
import socket
import struct
import sys
from pathlib import Path

from .process import CompareError, started

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1

# It ends by itself if this process is killed.
BUSY_LOOP = "import os\nwhile os.getppid() == {}: sum(range(1000000))"


def list_cores() -> list[list[int]]:
    """The hardware threads that this process may use, by core."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(path.read_text() if path.exists() else str(cpu), []).append(cpu)
    return list(cores.values())


def list_cpus() -> list[int]:
    """The same threads in the order to give them to ranks: one of every core comes first."""
    ranked = [(index, cpu) for core in list_cores() for index, cpu in enumerate(core)]
    return [cpu for _, cpu in sorted(ranked)]


def describe() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = model[1] if model else platform.machine()
    return f"{name}, {len(list_cores())} cores, {len(list_cpus())} threads"


def keep_to_loopback() -> None:
    """Moves this process and its later children to a network namespace that has only loopback.

    Flags alone cannot do it: launchers and transports listen on every address, whatever they are
    told to send on.
    """
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    user, group = os.geteuid(), os.getegid()
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    try:
        if unshare(CLONE_NEWNET) != 0:
            if unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    except OSError as error:
        raise CompareError(
            f"cannot make a network namespace to keep the peers on loopback: {error.strerror}; "
            "run as root, or give --host-network if they may listen on every interface"
        ) from None


def busy_process(wanted: bool) -> contextlib.AbstractContextManager[object]:
    """One unbound process that never sleeps, at the contenders' priority and in their session."""
    if not wanted:
        return contextlib.nullcontext()
    return started([sys.executable, "-c", BUSY_LOOP.format(os.getpid())], {})
