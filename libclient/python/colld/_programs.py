"""The commands that pip installs. Each becomes the program of its name in the package's folder."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from colld._library import Error, Status


def locate(name: str) -> str:
    """The wheel's own program, or else the system's."""
    for folder in (Path(__file__).with_name("bin"), *map(Path, os.get_exec_path())):
        with contextlib.suppress(OSError), (folder / name).open("rb") as program:
            if program.read(4) == b"\x7fELF":  # and not one of these commands
                return str((folder / name).absolute())
    raise Error(
        f"this package was built without {name}, and none is on PATH: install the libraries "
        "that its documentation lists, and then the package again",
        Status.DAEMON,
    )


def _become(name: str) -> None:
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python
        signal.signal(ignored, signal.SIG_DFL)
    try:
        program = locate(name)
    except Error as error:
        sys.exit(f"{name}: {error}")
    os.execv(program, [program, *sys.argv[1:]])


def daemon() -> None:
    _become("colld")


def bench() -> None:
    _become("colld-bench")


def ctl() -> None:
    from colld import _private_daemon

    if socket := _private_daemon.find():
        os.environ["COLLD_SOCKET"] = str(socket)
    _become("colld-ctl")


def run() -> None:
    _become("colld-run")
