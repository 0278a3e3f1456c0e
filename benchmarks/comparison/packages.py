"""Installs packages in folders of the cache, once. Nothing outside the cache changes."""

import fcntl
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from .process import CompareError, note, run

TIMEOUT = 1800


def install(prefix: Path, what: str, fill: Callable[[], object]) -> Path:
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            note(f"installing {what} in {prefix}")
            shutil.rmtree(prefix, ignore_errors=True)
            fill()
            complete.touch()
    return prefix


def from_conda(prefix: Path, requirement: str) -> Path:
    def fill() -> None:
        if not shutil.which("micromamba"):
            raise CompareError(f"there is no micromamba on PATH to install {requirement} with")
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
        run([*create, "--override-channels", "--channel", "conda-forge", requirement], TIMEOUT)

    return install(prefix, f"{requirement} from conda-forge", fill)


def from_pypi(prefix: Path, requirements: list[str]) -> Path:
    """Installs none of their dependencies."""

    def fill() -> None:
        run([sys.executable, "-m", "venv", prefix], TIMEOUT)
        pip = [str(prefix / "bin/pip"), "install", "--quiet", "--only-binary", ":all:"]
        run([*pip, "--no-deps", *requirements], TIMEOUT)

    return install(prefix, f"{', '.join(requirements)} from PyPI", fill)


def from_debian(prefix: Path, names: list[str]) -> Path:
    """Unpacks the packages, and the shared libraries that they name and this machine lacks."""

    def missing(name: str) -> bool:
        return "Installed: (none)" in run(["apt-cache", "policy", name], 60, {"LC_ALL": "C"})

    def fill() -> None:
        listing = run(["apt-cache", "depends", *names], 60, {"LC_ALL": "C"})
        libraries = set(re.findall(r"^ +Depends: (lib\S+\d)$", listing, re.MULTILINE))
        prefix.mkdir()
        wanted = {*names, *filter(missing, libraries)}
        run(["apt-get", "download", *sorted(wanted)], TIMEOUT, folder=prefix)
        for package in prefix.glob("*.deb"):
            run(["dpkg-deb", "--extract", package, prefix], TIMEOUT)

    return install(prefix, f"{', '.join(names)} from Debian", fill)
