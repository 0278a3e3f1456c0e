"""Builds benchmarks/peers/driver.c with one library's back end."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .process import ROOT, run

CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
FLAGS = ["-O2", "-D_GNU_SOURCE", f"-I{ROOT}", f"-I{ROOT}/include"]
SOURCES = [
    "benchmarks/peers/driver.c",
    "base/text.c",
    "base/program.c",
    *(f"cli/bench/method/{name}.c" for name in ("collective", "measure", "pattern")),
]
TIMEOUT = 600


def library_flags(*folders: Path) -> list[str]:
    """DT_RPATH, unlike DT_RUNPATH, also serves the libraries' own dependencies."""
    return [
        flag
        for folder in folders
        for flag in (f"-L{folder}", f"-Wl,--disable-new-dtags,-rpath,{folder}")
    ]


@dataclass
class Builder:
    programs: Path  # colld's
    work: Path

    @property
    def libraries(self) -> Path:
        prefix, name = self.programs.parent, "libcollclient.so.1"
        found = [*prefix.glob(f"lib*/{name}"), *prefix.glob(f"lib/*/{name}")]
        return found[0].parent if found else prefix / "lib"

    @functools.cached_property
    def objects(self) -> list[Path]:
        sources = [ROOT / source for source in SOURCES]
        run([CC, "-std=gnu11", *FLAGS, "-c", *sources], TIMEOUT, folder=self.work)
        return [self.work / f"{source.stem}.o" for source in sources]

    def build(self, name: str, compiler: str | Path, backend: str, flags: Sequence[str]) -> str:
        """Returns the program. It never calls colld, but colld-bench's table of shapes names it."""
        program = self.work / name
        if not program.exists():
            inputs = [ROOT / "benchmarks/peers" / backend, *self.objects]
            colld = [*library_flags(self.libraries), "-l:libcollclient.so.1"]
            # conda's MPI wrappers would look for conda's compiler.
            compilers = {"OMPI_CC": CC, "MPICH_CC": CC}
            run([compiler, *FLAGS, *inputs, *flags, *colld, "-o", program], TIMEOUT, compilers)
        return str(program)
