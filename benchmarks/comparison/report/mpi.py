"""The installed MPI: the peers' driver built with its compiler, and started by its launcher."""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from ..driver import Builder
from ..process import CompareError, Dialogue, Talk, assignments, run
from . import launchers
from .cluster import Cluster, forwarded_environment

NAMES = ("mpirun", "mpiexec")


def find_launcher(mpicc: str) -> list[str]:
    beside = (Path(mpicc).with_name(Path(mpicc).name.replace("mpicc", n)) for n in NAMES)
    found = [str(path) for path in beside if path.exists() and str(path) != mpicc]
    found += ["srun"] if launchers.in_slurm_job() else []
    if found := [*found, *filter(shutil.which, NAMES)]:
        return found[:1]
    raise CompareError(f"there is no mpirun beside {mpicc} or on PATH; give --mpirun")


def library_name(version: str, mpicc: str) -> str:
    if launchers.is_open_mpi(version) and (found := re.search(r"\d+\.[\d.]+", version)):
        return f"{'Spectrum' if 'Spectrum' in version else 'Open'} MPI {found[0]}"
    if found := re.search(r"Intel\(R\) MPI.*Version (\S+)", version):
        return f"Intel MPI {found[1]}"
    for program in ("mpiname", "mpichversion"):  # MVAPICH has both
        with contextlib.suppress(CompareError, IndexError):
            line = run([Path(mpicc).with_name(program)], 60).splitlines()[0]
            return " ".join(line.replace("Version:", "").split())
    return "MPI"


class Mpi:
    def __init__(self, cluster: Cluster, ranks_each: int) -> None:
        """Raises CompareError if there is none that can run."""
        self.cluster, self.ranks_each, options = cluster, ranks_each, cluster.options
        if not (mpicc := shutil.which(options.mpicc or "mpicc")):
            raise CompareError(f"there is no {options.mpicc or 'mpicc on PATH'}")
        self.launcher = options.mpirun or find_launcher(mpicc)
        self.version = launchers.mpirun_version(self.launcher[0])
        self.name = library_name(self.version, mpicc)
        with tempfile.TemporaryDirectory(prefix="colld-report.") as work:
            built = Builder(options.bin, Path(work)).build("mpi", mpicc, "mpi.c", ["-s", "-lm"])
            self.program = cluster.copy(Path(built))

    def placement(self) -> list[str]:
        """Each rank gets a core, if there are enough."""
        nodes, each = self.cluster.nodes, self.ranks_each
        total, names = each * len(nodes), [node.name for node in nodes]
        if self.version.startswith("slurm"):
            where = f"--nodes={len(nodes)} --ntasks-per-node={each} --nodelist={','.join(names)}"
            return f"--overlap --kill-on-bad-exit --ntasks={total} {where}".split()
        here = self.cluster.is_this_machine
        crowded = (total if here else each) > min(node.facts["cores"] for node in nodes)
        words = ["-n", str(total), "-bind-to", "none" if crowded else "core"]
        if not launchers.is_open_mpi(self.version):
            return words if here else [*words, "-hosts", ",".join(names), "-ppn", str(each)]
        words[2] = "--bind-to"
        # It would yield whenever a scheduler's slots are fewer than the ranks.
        words += ["--oversubscribe", "--mca", "mpi_yield_when_idle", str(int(crowded))]
        words += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        return words if here else [*words, "-H", ",".join(f"{name}:{each}" for name in names)]

    def start(self, before: list[str], arguments: list[str]) -> tuple[Talk, str]:
        """`before` is `env` and its variables."""
        variables = [] if self.cluster.is_this_machine else assignments(forwarded_environment())
        variables.append(f"PEER_RANKS={self.ranks_each * len(self.cluster.nodes)}")
        rank = [*before, *variables, str(self.program), str(self.cluster.folder), *arguments]
        command = [*self.launcher, *self.placement(), *rank]
        return Dialogue(command, {}), shlex.join(command)
