"""Finds the NCCL that is installed on this node."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..process import CompareError, run

NAME = "libnccl.so.2"
HEAD_BYTES = 1 << 20  # in which a library names those that it needs
ASK_VERSION = """import ctypes, sys
ctypes.CDLL(sys.argv[1]).ncclGetVersion(ctypes.byref(version := ctypes.c_int()))
print(version.value)"""
SHARES_GPUS_FROM = 23000


class Nccl(NamedTuple):
    path: str
    is_ours: bool
    version: int


def candidates() -> Iterator[Path]:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    yield from (Path(folder, NAME) for folder in folders if folder)
    with contextlib.suppress(CompareError):
        lines = run(["/sbin/ldconfig", "-p"], 60).splitlines()
        yield from (Path(line.split(" => ")[-1]) for line in lines if line.endswith(NAME))
    yield Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "lib64", NAME)
    yield from (Path(folder, "nvidia/nccl/lib", NAME) for folder in sys.path)


def read_version(path: str) -> int:
    """0 if it does not load. The race then fails, and says why."""
    try:
        return int(run([sys.executable, "-c", ASK_VERSION, path], 60).split()[-1])
    except (CompareError, ValueError, IndexError):
        return 0


def find_nccl(given: str | None) -> Nccl | None:
    """colld's own library counts only if it was given."""
    for path in [Path(given)] if given else candidates():
        with contextlib.suppress(OSError), (path / NAME if path.is_dir() else path).open("rb") as f:
            if b"libcollclient.so" not in f.read(HEAD_BYTES):
                return Nccl(f.name, is_ours=False, version=read_version(f.name))
            if given:
                return Nccl(f.name, is_ours=True, version=0)
    return None
