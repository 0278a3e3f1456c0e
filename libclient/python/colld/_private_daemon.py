"""A daemon for a user's one-node jobs under torchrun, where the node has none and none was named.

The first rank to need it starts it, under a lock. It outlives that rank, and ends once it is idle.
"""

import contextlib
import fcntl
import os
import socket
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from colld._library import Error, Status, library
from colld._programs import locate

_SERVICE_SOCKET = "/run/colld/colld.sock"
_IDLE_SECONDS = 10
_START_SECONDS = 60
_STARTS = 3  # The last daemon may still be ending.
_LONGEST_TEMPORARY_FOLDER = 40  # A socket's path has at most 107 bytes.
# They belong to one rank, or to its service manager.
_NOT_INHERITED = ("_VISIBLE_DEVICES", "LD_PRELOAD", "NOTIFY_SOCKET", "LISTEN_FDS", "WATCHDOG_USEC")


def _has_no_other() -> bool:
    if os.getenv("COLLD_SOCKET"):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(_SERVICE_SOCKET)
        except OSError as error:
            return isinstance(error, FileNotFoundError | ConnectionRefusedError)
    return False


def _socket() -> Path:
    """A scheduler ends all processes of a job, so each of its jobs has its own daemon."""
    parent = tempfile.gettempdir()
    parent = parent if len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    job = os.getenv("SLURM_JOB_ID") or os.getenv("PBS_JOBID") or os.getenv("LSB_JOBID") or ""
    job = "".join(letter for letter in job if letter.isascii() and letter.isalnum())[:24]
    name = "-".join(filter(None, (library().coll_version().decode(), job)))
    return Path(parent, f"colld-{os.geteuid()}", f"{name}.sock")


def _is_private(folder: Path) -> bool:
    """Anybody could have made it, and could then pose as the daemon."""
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o77


def is_wanted() -> bool:
    size = os.getenv("WORLD_SIZE")
    return bool(size) and size == os.getenv("LOCAL_WORLD_SIZE") and _has_no_other()


def find() -> Path | None:
    """Its socket, if it is the one that jobs here use."""
    path = _socket()
    return path if path.is_socket() and _is_private(path.parent) and _has_no_other() else None


def _start(path: Path) -> subprocess.Popen[bytes]:
    command = [locate("colld"), f"--socket={path}", f"--set=exit_when_idle={_IDLE_SECONDS}s"]
    variables = {
        name: text for name, text in os.environ.items() if not name.endswith(_NOT_INHERITED)
    }
    with path.with_suffix(".log").open("wb") as log:
        daemon = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=variables,
            start_new_session=True,  # torchrun signals each rank's process group.
        )
    threading.Thread(target=daemon.wait, name="colld", daemon=True).start()
    return daemon


def _connect_or_start(path: Path, attempt: Callable[[bytes], None]) -> None:
    daemon, starts, deadline = None, 0, time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        try:
            return attempt(bytes(path))
        except Error as error:
            if error.status != Status.DAEMON:
                raise
        if not daemon or daemon.returncode is not None:
            if (starts := starts + 1) > _STARTS:
                break
            daemon = _start(path)
        time.sleep(0.02 * starts**3)
    said = path.with_suffix(".log").read_text(errors="replace").strip()[-500:]
    raise Error(f"no colld runs here, and a private one did not start: {said}", Status.DAEMON)


def connect(attempt: Callable[[bytes], None]) -> None:
    """Calls `attempt` with the socket's path until that raises no error."""
    path = _socket()
    try:
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir(0o700)
        if not _is_private(path.parent):
            raise OSError(f"{path.parent} is not a folder of this user's alone; set TMPDIR")
        with path.with_suffix(".starting").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _connect_or_start(path, attempt)
    except OSError as error:
        raise Error(f"cannot start a private colld: {error}", Status.DAEMON) from error
