"""Which nodes there are, and the command that runs a program on one of them."""

import os
import platform
import re

from ..process import CompareError, run
from .options import Options

SSH = "ssh -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=15 {host}"
SRUN = "srun --overlap --whole --mpi=none --cpu-bind=none --nodes=1 --ntasks=1 --nodelist={host}"
# These shape the user's own tasks, and srun would apply them to ours.
SLURM_TASK_VARIABLES = re.compile(
    r"SLURM_(NTASKS|NPROCS|[CG]PUS_PER_TASK|TRES_(PER_TASK|BIND)|(CPU|GPU|MEM)_BIND|DISTRIBUTION)"
)


def in_slurm_job() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def is_spare_copy() -> bool:
    """Under `srun colld-report`, the first task does all the work."""
    size = "PMI_SIZE" if "MPI_LOCALNRANKS" in os.environ else "OMPI_COMM_WORLD_SIZE"
    if os.environ.get(size, "1") != "1":
        raise CompareError("start it once, and not by mpirun: give --hosts and --launcher mpirun")
    return os.environ.get("SLURM_PROCID", "0") != "0"


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost|127(\.\d+){3}", host))


def is_here(host: str) -> bool:
    return is_loopback(host) or host in (platform.node(), platform.node().split(".")[0])


def list_hosts(options: Options) -> list[str]:
    if in_slurm_job():
        for name in list(filter(SLURM_TASK_VARIABLES.match, os.environ)):
            del os.environ[name]
        os.environ["SLURM_OVERLAP"] = "1"  # for the steps that mpirun starts
    if options.hosts or not in_slurm_job():
        return options.hosts or [platform.node()]
    return run(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], 60).split()


def mpirun_version(mpirun: str) -> str:
    return run([mpirun, "--version"], 60)


def is_open_mpi(version: str) -> bool:
    return bool(re.search(r"Open MPI|OpenRTE|Spectrum MPI", version))


def remote_shell(options: Options) -> list[str]:
    """With {host} in place of the node's name."""
    words = options.launcher or ["srun" if in_slurm_job() else "ssh"]
    match words:
        case ["ssh"]:
            return SSH.split()
        case ["srun"]:
            return SRUN.split()
        case ["mpirun"] if is_open_mpi(mpirun_version("mpirun")):
            return [*words, "--allow-run-as-root", "--bind-to", "none", "-n", "1", "-H", "{host}"]
        case ["mpirun"]:
            return [*words, "-genv", "I_MPI_PIN", "0", "-n", "1", "-hosts", "{host}"]
    return words if any("{host}" in word for word in words) else [*words, "{host}"]


def shells(options: Options, hosts: list[str]) -> list[list[str]]:
    """For each host, a command that reads shell commands from its input."""
    remote = remote_shell(options)
    # A batch script or a task may have only part of its node.
    direct = not options.launcher and not in_slurm_job()
    return [
        [*([] if direct and is_here(host) else [w.replace("{host}", host) for w in remote]), "sh"]
        for host in hosts
    ]
